"""Writes the JSON Schema of toolpost.toml, for editors."""

import json
from pathlib import Path

from toolpost.appfile.tables import json_schema

path = Path(__file__).parents[1] / "docs" / "toolpost.schema.json"
path.write_text(json.dumps(json_schema(), indent=1) + "\n")
