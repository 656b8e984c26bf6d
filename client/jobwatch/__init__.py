"""Measures what single Slurm jobs use on their nodes, and brings the samples to the client.

On the node, `sampler` reads a `meter` and writes files into the shared `drop` folder. On the submit
host, `collector` moves them into the client's reports.
"""
