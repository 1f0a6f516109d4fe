"""Advancing runs: the driver, its steps, and the agent that users hold."""
