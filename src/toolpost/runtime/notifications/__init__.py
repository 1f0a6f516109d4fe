"""Telling people and systems outside what has happened."""
