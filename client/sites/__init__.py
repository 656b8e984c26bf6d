"""Runs the sites of one client: its own, and the gateway sites that its kinds name."""
