"""Keeps the records of all sites' glideins, and their totals."""
