"""Keeps the hours that glideins are charged within the budgets. See docs/site/budgets.md."""
