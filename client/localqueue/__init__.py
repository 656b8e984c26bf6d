"""A small batch system for this machine. `queue.LocalQueue` is its interface."""
