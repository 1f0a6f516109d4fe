from decimal import Decimal

import pytest

from support.machine import CALL, NOW, opened, way_to
from toolpost.basics.json_text import loads
from toolpost.machine import events as ev


def test_an_event_is_stored_as_its_type_and_what_differs_from_the_defaults():
    text = '{"type":"charged","call":"call_a_1_1","amount":"0.10","at":1000.0}'
    assert loads(ev.encode(ev.with_time(ev.Charged(CALL, Decimal("0.10")), NOW))) == loads(text)


def test_events_read_back_as_they_were_written():
    for event in (opened(), *way_to("denied"), *way_to("deferred"), ev.Ended("done")):
        assert ev.decode(ev.encode(event)) == event


def test_a_number_keeps_its_digits():
    text = ev.encode(opened(attributes=loads('{"price":1.10}')))
    assert '"price":1.10' in ev.encode(ev.decode(text))


def test_half_a_character_is_mended_and_does_not_lose_the_event():
    assert ev.decode(ev.encode(ev.Noted("a\ud800"))) == ev.Noted("a\ufffd")


def test_an_event_cannot_be_changed():
    with pytest.raises(AttributeError):
        ev.Noted("text").text = "other"
