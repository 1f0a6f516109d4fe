from decimal import Decimal
from pathlib import Path

import pytest
from pydantic import BaseModel

from support.shop import LOOKUP, Shop
from support.system import python
from support.wire import calls
from toolpost import ConflictError


class Quote(BaseModel):
    total: Decimal
    days: int


def test_an_answer_is_corrected_validated_and_typed(provider, protocol):
    provider.script(
        calls(LOOKUP),
        '{"total": 0.1, "days": "2"}',
        'Here:\n```json\n{"total": 0.1, "days": 2}\n```',
    )
    agent = Shop(provider, "runs.db").agent(protocol=protocol, agent={"output": Quote})
    run = agent.sync.run("Go")
    assert run.output == agent.sync.get(run.id).output == Quote(total="0.1", days=2)
    assert "days: the value is not of type" in run.messages[-2].text
    assert all("tool_choice" not in seen.body and b"days" in seen.raw for seen in provider.requests)


@pytest.mark.parametrize(
    "answer", ["Two days.", '{"total": 1, "days": 1, "days": 2}', '{"total": 1, "days": 1, "x": 1}']
)
def test_corrections_are_bounded(provider, answer):
    provider.script(answer)
    run = Shop(provider, "runs.db").agent(agent={"output": Quote}).sync.run("Go")
    assert (run.status, len(provider.requests)) == ("stopped", 3)
    with pytest.raises(ConflictError, match="does not fit"):
        _ = run.output


def test_type_checkers_know_the_output():
    Path("typed.py").write_text(
        "from typing import assert_type\nfrom toolpost import Agent\n"
        "assert_type(Agent('a/b', output=int).sync.run('x').output, int)\n"
        "async def f() -> None:\n    assert_type((await Agent('a/b').run('x')).output, str)\n"
    )
    assert "Success" in python("-m", "mypy", "--strict", "typed.py").stdout
