"""Converts a pyglidein site file to Glideway's settings. docs/site/pyglidein.md has the rules.

`source` reads the old file, `convert` builds the settings with help from `dialects`, and `render`
prints them.
"""
