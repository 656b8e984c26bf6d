"""Turns a pyglidein site file into our settings. docs/pyglidein.md has the rules."""
