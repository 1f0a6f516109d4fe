"""Seeded properties and a bounded fuzz of the readers."""

import json
import random
from contextlib import suppress
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import wire
from toolpost.basics.json_text import StrictError, loads_strict, nests_deeper
from toolpost.machine import events
from toolpost.protocols import sse
from toolpost.protocols.client_side import PROTOCOLS
from toolpost.protocols.encode_request import Dialect
from toolpost.protocols.errors import ProviderError
from toolpost.protocols.history_repair import RequestError
from toolpost.protocols.server_side import accept

values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-99, 99)
    | st.text(max_size=8)
    | st.sampled_from(['"', "\\", "{[", "]}"]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3)
    ),
    max_leaves=8,
)
made = st.tuples(
    st.sampled_from(["get", "put"]), st.dictionaries(st.text(max_size=4), values, max_size=3)
)
turns = st.builds(
    wire.Turn,
    text=st.text(max_size=20),
    calls=st.lists(made, max_size=3),
    thought=st.text(max_size=9),
)
SAMPLE = wire.Turn("你好 😀", [("get", {"id": "订单"}), ("put", {})], thought="Hmm")
JUNK = [
    None,
    True,
    0,
    -1,
    1.5,
    10**30,
    "",
    "x",
    "\ud800",
    [],
    [None],
    [[]],
    [{}],
    {},
    {"type": "x"},
    {"a": {}},
]


def read(protocol, *chunks):
    reader = PROTOCOLS[protocol].reader("here")
    pieces = [piece for chunk in chunks for piece in reader.feed(chunk)]
    rest, reply = reader.finish()
    return "".join(text for kind, text in pieces + rest if kind == "text"), reply


def outcome(protocol, *chunks):
    try:
        return read(protocol, *chunks)
    except ProviderError as error:
        return error.message


def split(data, cuts):
    cuts = sorted({0, len(data), *(cut % (len(data) + 1) for cut in cuts)})
    return [data[start:end] for start, end in pairwise(cuts)]


@given(
    turn=turns,
    cuts=st.lists(st.integers(0, 5000), max_size=30),
    newline=st.sampled_from([b"\n", b"\r\n", b"\r"]),
)
def test_any_splitting_gives_the_same_reply(protocol, turn, cuts, newline):
    body = wire.WRITE[protocol](turn, stream=True)
    assert read(protocol, *split(body.replace(b"\n", newline), cuts)) == read(protocol, body)


@pytest.mark.parametrize("row", wire.rows("recorded", "faults"))
def test_a_recording_reads_the_same_in_pieces(row):
    body, dice = row["body"].encode(), random.Random(row["name"])
    cuts = [dice.randrange(len(body) + 1) for _ in range(300)]
    assert outcome(row["protocol"], *split(body, cuts)) == outcome(row["protocol"], body)


@given(turn=turns)
def test_a_folded_stream_equals_the_whole_reply(protocol, turn):
    def meaning(stream):
        text, reply = read(protocol, wire.WRITE[protocol](turn, stream))
        made = [(call.name, json.loads(call.arguments)) for call in reply.message.calls]
        return (
            text,
            made,
            reply.stop,
            reply.usage,
            [part for part in reply.message.parts if part not in reply.message.calls],
        )

    assert meaning(stream=True) == meaning(stream=False)
    assert meaning(stream=True)[:2] == (turn.text, turn.calls)


def test_no_cut_before_the_stop_signal_gives_a_reply(protocol, stream):
    body = wire.WRITE[protocol](SAMPLE, stream)
    signal = {
        "chat": b'"tool_calls"}',
        "messages": b'"tool_use"}',
        "responses": b'"response.completed",',
    }[protocol]
    end = body.index(b"\n", body.index(signal)) if stream else len(body)
    for cut in range(end):
        with pytest.raises(ProviderError):
            read(protocol, body[:cut])
    assert read(protocol, body[:end])[1].stop == "calls"


def mutated(value, dice):
    if dice.random() < 0.03:
        return dice.choice(JUNK)
    if isinstance(value, dict):
        return {key: mutated(item, dice) for key, item in value.items() if dice.random() > 0.02}
    return [mutated(item, dice) for item in value] if isinstance(value, list) else value


def test_fuzzed_replies_give_a_usable_reply_or_a_protocol_error(protocol, stream):
    body, dice, usable = wire.WRITE[protocol](SAMPLE, stream), random.Random(1), 0
    documents = [
        json.loads(line[6:]) for line in body.split(b"\n") if line.startswith(b"data: {")
    ] or [json.loads(body)]
    for number in range(3000):
        if number % 3:
            changed = [
                json.dumps(mutated(d, dice) if dice.random() < 4 / len(documents) else d)
                for d in documents
            ]
            data = "".join(f"data: {text}\n\n" if stream else text for text in changed).encode()
        else:
            start = dice.randrange(len(body))
            data = (
                body[:start] + dice.randbytes(dice.randrange(3)) + body[start + dice.randrange(9) :]
            )
        with suppress(ProviderError):
            reply = read(protocol, data)[1]
            usable += 1
            stored = events.decode(
                events.encode(events.Replied(0, reply.message, reply.stop, reply.usage))
            )
            PROTOCOLS[protocol].encoder(Dialect(origin="here")).add(stored.message)
    assert 0 < usable < 3000


@given(
    chunks=st.lists(
        st.sampled_from([b"data:", b"event:", b":", b" ", b"x", b"\r", b"\n", b"\xff"]), max_size=40
    )
)
def test_the_event_parser_ignores_how_bytes_are_split(chunks):
    whole, split_up = sse.Parser(), sse.Parser()
    assert [e for chunk in chunks for e in split_up.feed(chunk)] + split_up.close() == whole.feed(
        b"".join(chunks)
    ) + whole.close()


def test_an_endless_event_is_refused():
    parser = sse.Parser()
    with pytest.raises(ProviderError, match="larger than"):
        for _ in range(70):
            parser.feed(b"x" * 2**20)


@pytest.mark.parametrize("row", wire.rows("requests"))
def test_fuzzed_requests_are_read_or_refused_cleanly(row):
    dice, outcomes = random.Random(row["name"]), set()
    for _ in range(100):
        body = mutated(row["body"], dice)
        try:
            outcomes.add(
                bool(accept(row["protocol"], body if isinstance(body, dict) else {}).messages)
            )
        except RequestError:
            outcomes.add("refused")
    assert outcomes <= {True, "refused"}


def depth_of(value):
    inner = (
        value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
    )
    return 0 if inner is None else 1 + max(map(depth_of, inner), default=0)


@given(value=values, limit=st.integers(0, 4))
def test_nesting_is_measured_without_counting_brackets_in_strings(value, limit):
    assert nests_deeper(json.dumps(value).encode(), limit) == (depth_of(value) > limit)


@pytest.mark.parametrize(
    "text",
    [
        '{"a":1,"a":1}',
        '{"a":1,"\\u0061":2}',
        "NaN",
        "-Infinity",
        "1e999",
        "1e-999",
        "9" * 5000,
        '"\\ud800"',
        "{}{}",
    ],
)
def test_strict_json_refuses(text):
    with pytest.raises(StrictError) as refusal:
        loads_strict(text)
    assert refusal.value.__context__ is None
