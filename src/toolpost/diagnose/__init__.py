"""Reviews made before a model meets real tools: of an endpoint, and of a tool set."""
