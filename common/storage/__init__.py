"""State on disk: SQLite files with migrations, and the lock on a state folder."""
