"""Turns a pyglidein site file into our settings. docs/site/pyglidein.md has the rules."""
