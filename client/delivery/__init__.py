"""Brings reports to the server: the spool, the sender, and the ways to connect."""
