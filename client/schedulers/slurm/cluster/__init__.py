"""Slurm's nodes, partitions and reservations, and the rules for using them."""
