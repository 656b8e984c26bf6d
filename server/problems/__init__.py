"""Decides what is wrong with each site and with the server, for all that shows it."""
