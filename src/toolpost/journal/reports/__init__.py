"""Reading many runs at once: lists, costs and the audit."""
