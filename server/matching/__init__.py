"""Matches the pool's idle jobs with free slots and with the sites' kinds of glidein."""
