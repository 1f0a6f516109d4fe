"""The store: one contract, on SQLite and PostgreSQL.

The events are the journal. Every other table is written in the same transaction as the events that
it follows from. A function that takes a `Transaction` is part of one transaction's work.
"""
