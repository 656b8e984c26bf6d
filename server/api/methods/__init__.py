"""The JSON-RPC methods. all_methods.py is their table, and the other modules hold handlers."""
