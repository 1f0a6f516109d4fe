"""Every member of an event says whether it holds words, and erasure goes by that."""

from typing import get_args

import msgspec
import pytest

from toolpost import Call
from toolpost.machine import events as ev
from toolpost.machine.privacy import Holds, members_of

RECORDS = [*get_args(ev.Event), ev.Values, ev.QuotaCharge, ev.ApprovalRequest, Call]


@pytest.mark.parametrize("record", RECORDS, ids=lambda record: record.__name__)
def test_every_member_says_what_it_holds(record):
    assert all(isinstance(holds, Holds) for holds in members_of(record).values())


def test_a_member_that_does_not_say_is_an_error():
    class Chatty(ev.CallEvent, frozen=True):
        remark: str

    with pytest.raises(TypeError, match=r"Chatty\.remark"):
        members_of(Chatty)


def test_a_record_inside_an_event_is_not_declared_as_mere_structure():
    for kind in get_args(ev.Event):
        for field in msgspec.structs.fields(kind):
            if any(name in str(field.type) for name in ("Values", "Draw", "Request", "Message")):
                assert members_of(kind)[field.name] in (Holds.MEMBERS, Holds.MESSAGES)
