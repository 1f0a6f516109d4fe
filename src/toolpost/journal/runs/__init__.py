"""Storing and reading one run, and who may drive it."""
