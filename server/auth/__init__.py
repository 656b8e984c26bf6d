"""Tokens, what each role may call, and rate limits."""
