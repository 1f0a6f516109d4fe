"""Turning what a tool returns into what a model reads."""
