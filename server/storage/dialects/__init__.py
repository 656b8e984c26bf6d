"""What differs between SQLite and PostgreSQL. `base.py` is the interface that both have."""
