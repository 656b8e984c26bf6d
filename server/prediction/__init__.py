"""Predicts how long a job will wait, from what one site or partition has reported."""
