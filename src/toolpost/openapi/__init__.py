"""Tools from a Swagger 2.0 or OpenAPI 3 description."""

from toolpost.system.extras import needs

with needs("openapi"):
    from toolpost.openapi.tools import load

__all__ = ["load"]
