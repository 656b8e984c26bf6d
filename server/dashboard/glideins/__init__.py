"""The pages about glideins: the demand for them, and their hours and budgets."""
