"""Reading settings: TOML files and flags, units, and the tables that both sides have."""
