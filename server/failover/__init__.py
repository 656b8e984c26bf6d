"""Several servers on one PostgreSQL: which is active, and what the others answer meanwhile."""
