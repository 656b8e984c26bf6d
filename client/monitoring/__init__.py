"""Reads the queue, and computes the numbers of a report."""
