"""The site daemon: reads a batch queue and reports on it."""
