"""The server's own pages: HTML and SVG made here, and one small script for live updates."""
