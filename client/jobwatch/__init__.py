"""Samples single Slurm jobs on their nodes, and brings the samples to the client."""
