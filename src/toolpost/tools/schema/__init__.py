"""A tool's JSON Schema: making it from a function, and checking arguments against it."""
