"""Reads the demand for glideins from the HTCondor pool."""
