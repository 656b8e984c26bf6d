"""Computes the numbers of a report from a snapshot of the queue. Only pure functions."""
