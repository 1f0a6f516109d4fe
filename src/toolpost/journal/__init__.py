"""The store: one contract, on SQLite and PostgreSQL."""
