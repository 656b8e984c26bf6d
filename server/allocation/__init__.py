"""Tells each site how many glideins to start."""
