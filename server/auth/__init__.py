"""Tokens, and who may call what, how fast."""
