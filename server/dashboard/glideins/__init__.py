"""The pages about glideins: the demand for them, their kinds, their hours and budgets."""
