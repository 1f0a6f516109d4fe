import pytest

from toolpost import Limits, Message
from toolpost.basics.messages import Reply, Text, ToolCall
from toolpost.machine.replies import examine_reply
from toolpost.protocols.decode_reply import CALL_AS_PROSE
from toolpost.protocols.responses.decode_reply import UNOFFERED_CALL

LIMITS = Limits(argument_bytes=20, argument_depth=2)
TOO_LARGE = '{"a":"北京北京北"}'


def examined(*parts, stop="calls", seed="seed", options=(), **members):
    reply = Reply(Message("assistant", parts), stop, **members)
    return examine_reply(reply, LIMITS, ["pay"], seed, *options)


def pay(arguments="{}", id="id", name="pay"):
    return ToolCall(id, name, arguments)


@pytest.mark.parametrize(
    ("text", "members", "ending", "detail"),
    [
        ("Hi", {"stop": "end"}, "end", ""),
        ("Hi", {"stop": "length"}, "length", ""),
        ("", {"stop": "refusal", "refusal": "No."}, "refusal", "No."),
        ("Hi", {"stop": "unknown", "raw_stop": "odd"}, "unknown", "its stop reason is 'odd'"),
        (" \n", {"stop": "end"}, "empty", ""),
        ("pay(1)", {"stop": "end", "quirks": {CALL_AS_PROSE}}, "prose", ""),
        ("other(1)", {"stop": "end", "quirks": {CALL_AS_PROSE}}, "end", ""),
        ("I will pay", {"stop": "end"}, "end", ""),
        (
            "",
            {"stop": "end", "quirks": {UNOFFERED_CALL}},
            "end",
            f"The reply held {UNOFFERED_CALL}. It was not run.",
        ),
    ],
)
def test_how_a_reply_ended(text, members, ending, detail):
    assert examined(Text(text), **members) == (Message("assistant", (Text(text),)), ending, detail)


@pytest.mark.parametrize(
    ("arguments", "ending", "detail"),
    [
        (TOO_LARGE, "oversized", "are larger than 20 bytes"),
        ('{"a":[[1]]}', "oversized", "nest deeper than 2 levels"),
        ('{"a":1,}', "broken", "are not strict JSON, since"),
        ("[]", "broken", "are not a JSON object"),
        ('"{}"', "broken", "are not a JSON object"),
    ],
)
def test_unusable_arguments_are_never_repaired_and_never_sent_back(arguments, ending, detail):
    message, found, why = examined(pay(arguments, name="x" * 99))
    assert (message.calls[0].arguments, found) == ("{}", ending)
    assert f"of {'x' * 64} {detail}" in why


def test_arguments_may_reach_the_limits():
    assert examined(pay('{"a":["1234567890"]}'))[1] == "calls"


def test_the_gravest_flaw_names_the_ending():
    assert examined(pay("{"), pay(TOO_LARGE), pay("{"))[1] == "oversized"
    assert "not a JSON object" in examined(pay("[]"), pay("{"))[2]
    assert examined(pay(TOO_LARGE), stop="length")[1] == "length"


def test_every_call_gets_an_id_of_its_own_and_the_same_one_each_time():
    def ids(seed):
        made = [pay(id=id) for id in ("a", "a", "", "")]
        return [call.id for call in examined(*made, seed=seed)[0].calls]

    first, *made_up = ids("seed")
    assert (first, [len(id) for id in set(made_up)]) == ("a", [29] * 3)
    assert ids("seed") == [first, *made_up] != ids("other")


def test_spaces_around_a_name_are_dropped():
    message, *_ = examined(pay(name=" pay\n"), pay(name=" "))
    assert [call.name for call in message.calls] == ["pay", " "]


def test_with_coerce_arguments_may_come_as_a_string_of_json():
    message, ending, _ = examined(pay(' "{\\"a\\":1}"'), pay('{"b":2}'), options=[True])
    assert ([call.arguments for call in message.calls], ending) == (['{"a":1}', '{"b":2}'], "calls")
    assert examined(pay('"{'), options=[True])[1] == "broken"
