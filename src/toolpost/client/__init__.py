"""Asking a model over HTTP."""
