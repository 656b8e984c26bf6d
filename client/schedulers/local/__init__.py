"""Glideway's own small batch system, for one machine. `queue.LocalQueue` is its interface."""
