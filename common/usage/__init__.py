"""Accounting: turns glideins' records into hours, and keeps their daily sums."""
