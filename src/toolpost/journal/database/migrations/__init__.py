"""Bringing an older store up to date. Nothing else knows an older format."""
