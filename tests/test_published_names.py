"""Names that stores and clients hold. One may be added, and none may go or change.

python tests/test_published_names.py > tests/fixtures/published_names.json
"""

import json
from pathlib import Path
from typing import get_args

from toolpost import Agent
from toolpost.journal.database.postgres_transaction import ADVANCE, queue_of
from toolpost.machine import events as ev
from toolpost.service import create_app


def published_names():
    stored = {kind.__struct_config__.tag: kind for kind in get_args(ev.Event)}
    stored |= {"values": ev.Values, "draws": ev.QuotaCharge, "request": ev.ApprovalRequest}
    api = create_app(Agent(None, store=":memory:"), token="x" * 32).openapi()
    return {
        "jobs": [ADVANCE, queue_of("agent")],
        "routes": [f"{method} {path}" for path, item in api["paths"].items() for method in item],
        **{f"event {tag}": list(kind.__struct_fields__) for tag, kind in stored.items()},
        **{
            f"schema {name}": list(schema.get("properties", ()))
            for name, schema in api["components"]["schemas"].items()
        },
    }


def test_no_stored_or_published_name_has_changed():
    pinned = json.loads((Path(__file__).parent / "fixtures/published_names.json").read_text())
    today = published_names()
    gone = {name: set(members) - set(today.get(name, ())) for name, members in pinned.items()}
    assert {name: members for name, members in gone.items() if members} == {}


if __name__ == "__main__":
    lines = [f"{json.dumps(name)}: {json.dumps(each)}" for name, each in published_names().items()]
    print("{\n" + ",\n".join(lines) + "\n}")
