"""The console's search index and daily totals, which follow the journal from behind."""
