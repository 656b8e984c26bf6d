"""Starts and withdraws the glideins of one site.

A *kind* is one `[glideins.partitions.NAME]`, and a *shape* is a glidein's size. Each submission
has a *tag*, which its jobs carry in the queue. In a cycle (`loop`, `factory`), `tracking` brings
the `ledger` in line with the queue, `supply` describes the site to the allocator, and `planner`
cuts the answer down to what `caps` and `backoff` allow.
"""
