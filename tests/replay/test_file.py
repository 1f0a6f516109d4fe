import json
import re
from pathlib import Path
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel, Field

from support.replaying import ANA, amount, desk, export, refund
from toolpost import Agent, Image, Principal, Quota, UsageError, tool
from toolpost.testing import ScriptedModel, call, replay

STORE = "runs.db"
CARD = "4111-1111-1111-1111"


def luhn(card):
    digits = [int(char) for char in reversed(card) if char.isdigit()]
    if sum(sum(divmod(digit * (1 + n % 2), 10)) for n, digit in enumerate(digits)) % 10:
        raise ValueError("no such card")
    return card


def till(model=None, card_type=str, **policy):
    @tool(effect="write", **{"confirm": False, "sensitive": ["card", "code"]} | policy)
    def pay(card: card_type, code: int, amount: int) -> str:
        return f"Charged {card}."

    return Agent(model, [pay], store=STORE)


def paid(agent, card=CARD, code=737, principal=ANA):
    made = agent.sync.call("pay", {"card": card, "code": code, "amount": 80}, principal)
    assert made.status == "done"
    return export(agent, made.run_id)


def calls_in(path):
    events = [event for run in json.loads(path.read_text())["runs"] for event in run["events"]]
    messages = [
        m for e in events for m in e.get("messages", [e["message"]] if "message" in e else [])
    ]
    return [
        json.loads(p["arguments"]) for m in messages for p in m["parts"] if p["type"] == "tool_call"
    ]


def test_a_failure_reads_as_a_sentence():
    path = export(desk(STORE), (made := refund(desk(STORE), "A1", 80)).run_id)
    assert replay(desk(":memory:"), path) == []
    (found,) = replay(desk(":memory:", check=lambda ctx: amount(ctx) < 50), str(path))
    assert repr(found) == (
        'refund {"order":"A1","amount":80} was run, and would be refused (check). '
        f"Its check hook gave False. [{made.id}]"
    )


def test_a_sensitive_value_has_one_stand_in_in_every_turn_and_every_export():
    pay = call("pay", card=CARD, code=737, amount=80)
    agent = till(
        ScriptedModel("Noted.", pay, f"I charged {CARD}.", pay, "Asked."),
        summary=lambda ctx: str(ctx.arguments["card"]),
    )
    person = Principal("ana", attributes={"card": CARD})
    first = agent.sync.run(
        [f"My card is {CARD}", Image.from_bytes(b"x", "image/png")],
        principal=person,
        conversation="c",
    )
    agent.sync.run("Pay", principal=person, conversation="c")
    early = export(agent, first.id, "early.json")
    last = agent.sync.run("Again", principal=person, conversation="c")
    late = export(agent, last.id)

    one, two = calls_in(late)
    assert one == two == calls_in(early)[0]
    assert re.fullmatch(r"(\d{4}-){3}\d{4}", one["card"]) and one["card"] != CARD
    assert one["code"] in range(100, 1000) and one["code"] != 737
    text = late.read_text()
    assert CARD not in text
    assert f"My card is {one['card']}" in text and f"Charged {one['card']}." in text
    assert text == export(agent, first.id).read_text()
    assert replay(agent, late) == []


def test_no_digest_of_a_sensitive_value_is_exported():
    def card(ctx):
        return ctx.arguments["card"]

    agent = till(key=card, quotas=[Quota("cards", 9, per=card)])
    text = paid(agent).read_text()
    stored = Path(STORE + "-wal").read_bytes().decode(errors="replace")
    digests = set(re.findall(r'(?:key|fingerprints|subject)":\[?"([\w-]{32,36})"', stored))
    assert len(digests) == 5
    assert [digest for digest in digests if digest in text] == []


@pytest.mark.parametrize(
    "secret", ["done", "user", "tool_call", "pay", 'a"b\\c\n', "密码是秘密", "----", "2026"]
)
def test_a_sensitive_value_of_any_spelling_leaves_the_file_whole(secret):
    agent = till()
    path = paid(agent, secret)
    assert calls_in(path)[0]["card"] != secret
    assert replay(agent, path) == []


def test_an_edit_and_a_misspelt_name_are_replaced_too():
    agent = till(
        ScriptedModel(
            [call("pay", crad="91", amount=1), call("pay", card=CARD, code=737, amount=1)], "Ok."
        ),
        confirm=True,
        editable=["code"],
    )
    run = agent.sync.run("Pay")
    agent.sync.resume(agent.sync.approve(run.pending[0].id, by="boss", arguments={"code": 848}).id)
    path = export(agent, run.id)
    assert not re.search(r'code\\":(737|848)|crad\\":\\"91', path.read_text())
    assert replay(agent, path) == []


@pytest.mark.parametrize(
    "options",
    [
        {"check": lambda ctx: ctx.arguments["card"] == CARD},
        {"check": lambda ctx: (lambda code, **rest: code == 737)(**ctx.arguments)},
        {"confirm": lambda ctx: ctx.arguments.get("code") != 737},
        {"check": lambda ctx: ctx.principal.id == CARD},
        {"card_type": Annotated[str, AfterValidator(luhn), Field(pattern="^4111")]},
    ],
)
def test_a_rule_that_needs_the_real_value_is_a_warning_and_no_difference(options):
    agent = till(**options)
    path = paid(agent, principal=Principal(CARD))
    with pytest.warns(UserWarning, match="depends on a sensitive value"):
        assert replay(agent, path) == []


def test_other_rules_of_a_tool_with_stand_ins_are_still_judged():
    path = paid(till())
    assert [each.rule for each in replay(till(check=lambda ctx: amount(ctx) < 50), path)] == [
        "check"
    ]

    @tool(effect="write", confirm=False)
    def pay(card: str, code: int, amount: Annotated[int, Field(le=50)]) -> str: ...

    assert [each.rule for each in replay(Agent(None, [pay]), path)] == ["schema"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_windows_saved_gives_the_same_result(encoding):
    path = export(desk(STORE), refund(desk(STORE), "订单1", 80).run_id)
    path.write_text(path.read_text(encoding="utf-8"), encoding=encoding, newline="\r\n")
    (found,) = replay(desk(STORE, confirm=True), path)
    assert found.arguments["order"] == "订单1"


def without_event(number):
    def change(text):
        content = json.loads(text)
        del content["runs"][0]["events"][number]
        return json.dumps(content)

    return change


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda text: text.replace('"version": 2', '"version": 3'),
            "version 3 .* Upgrade toolpost",
        ),
        (lambda text: text[: len(text) // 2], "damaged: .*truncated"),
        (lambda text: "", "damaged: it is empty"),
        (lambda text: f"```json\n{text}```", r"damaged: JSON is malformed.*byte 0"),
        (lambda text: text.replace('"version": 2', '"version": "2"'), r"damaged: .*\$.version"),
        (lambda text: '{"name": "package"}', "not a conversation"),
        (lambda text: text.replace('"started"', '"begun"'), r"damaged: .*\$.runs\[0\].events\[2\]"),
        (without_event(0), "damaged: .* lost its first event"),
        (without_event(2), "damaged: an event is missing"),
        (lambda text: text.replace('{\\"order', '[\\"order'), "damaged: the arguments"),
        (lambda text: '{"a":' * 100_000 + text, "damaged"),
    ],
)
def test_a_damaged_or_newer_file_gets_a_clear_error(change, message):
    path = export(desk(STORE), refund(desk(STORE), "A1", 80).run_id)
    path.write_text(change(path.read_text()))
    with pytest.raises(UsageError, match=f"{path} .*{message}"):
        replay(desk(STORE), path)


def test_the_keys_of_a_sensitive_mapping_are_replaced_and_a_records_fields_are_not():
    class Cards(BaseModel):
        limits: dict[str, int]

    @tool(effect="write", confirm=False, sensitive=["cards"])
    def cap(cards: Cards) -> str:
        return "Capped."

    agent = Agent(None, [cap], store=STORE)
    made = agent.sync.call("cap", {"cards": {"limits": {CARD: 50}}}, ANA)
    path = export(agent, made.run_id)
    assert CARD not in path.read_text()
    assert list(calls_in(path)[0]["cards"]) == ["limits"]
