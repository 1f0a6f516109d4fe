"""The rules for one call, from the model's request to its outcome."""
