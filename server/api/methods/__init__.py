"""The JSON-RPC methods. table.py lists them all, and the other modules hold their handlers."""
