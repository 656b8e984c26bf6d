"""The `glideway` command."""
