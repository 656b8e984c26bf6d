"""Decides what the sites should do."""
