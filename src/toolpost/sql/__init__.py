"""Tools that are fixed SQL statements, and Django as a tool's `transaction`."""

from toolpost.sql.tools import change, query
from toolpost.tools.transactions.databases import Django

__all__ = ["Django", "change", "query"]
