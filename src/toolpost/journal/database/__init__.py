"""Running work in a transaction, and the tables that it runs on."""
