import dataclasses
import json
import sqlite3
import tracemalloc
import types
from collections import ChainMap, namedtuple
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import numpy
import pytest
import sqlalchemy
import typing_extensions
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, ConfigDict
from typing_extensions import TypedDict

from toolpost.basics.json_text import dumps
from toolpost.basics.messages import File
from toolpost.basics.redact import Masker
from toolpost.tools.results.render import render
from toolpost.tools.results.return_types import result_adapter
from toolpost.tools.results.to_json import Converter

QUERY = "select 1 as id, 9 as salary"


class Model(BaseModel):
    model_config = ConfigDict(extra="allow")
    id: int = 0


@dataclass
class Record:
    id: int


class Typed(TypedDict):
    id: int


def sqlite_row(query=QUERY):
    database = sqlite3.connect(":memory:")
    database.row_factory = sqlite3.Row
    return database.execute(query).fetchone()


def rows():
    with sqlalchemy.create_engine("sqlite://").connect() as connection:
        row = connection.execute(sqlalchemy.text(QUERY)).one()
        mapping = connection.execute(sqlalchemy.text(QUERY)).mappings().one()
    named = namedtuple("Named", "id salary")(1, 9)
    return [sqlite_row(), row, mapping, named, MappingProxyType(mapping), ChainMap(dict(mapping))]


def text(value, hint=Any, **options):
    return render(value, result_adapter(hint), **options)[0]


@pytest.mark.parametrize("row", rows(), ids=type)
def test_a_row_is_sent_by_its_columns_and_limited_to_declared_fields(row):
    assert json.loads(text({"rows": [row]})) == {"rows": [{"id": 1, "salary": 9}]}
    for kind in (Model, Record, Typed):
        assert text([row], list[kind]) == '[{"id":1}]'


def test_columns_with_one_name_are_both_sent():
    assert text(sqlite_row("select 1 as id, 2 as id")) == '{"id":1,"id_2":2}'


def test_a_named_tuple_still_fits_a_declared_tuple():
    page = namedtuple("Page", "first total")({"id": 1, "salary": 9}, 5)
    assert text(page, tuple[Typed, int]) == '[{"id":1},5]'


@pytest.mark.parametrize(
    ("data", "shown"),
    [
        ("茶".encode(), "茶"),
        (b"\xff\x00", "0xff00"),
        (memoryview(b"\xff"), "0xff"),
        (b"\xff" * 65, "[65 bytes of binary data]"),
    ],
)
def test_bytes_never_lose_the_rest_of_a_result(data, shown):
    @dataclass(frozen=True)
    class Stored:
        data: bytes

    assert json.loads(text({"data": data})) == {"data": shown}
    assert json.loads(text([Stored(data)])) == [{"data": shown}]
    assert json.loads(text({"data": data, "owner": "x"}, Stored)) == {"data": shown}


def test_a_class_that_pydantic_does_not_know_leaves_the_filter_on():
    class Linked(TypedDict):
        id: int
        link: sqlite3.Connection | None

    assert text({"id": 1, "link": None, "salary": 9}, Linked) == '{"id":1,"link":null}'
    assert result_adapter(list[sqlite3.Row]) is None


def test_undeclared_fields_are_dropped_inside_a_dataclass_and_the_original_keeps_them():
    @dataclass
    class Holder:
        inner: Model

    holder = Holder(Model(id=1, salary=9))
    assert (text(holder, Holder), holder.inner.salary) == ('{"inner":{"id":1}}', 9)


def test_a_file_travels_beside_declared_fields():
    file = File(b"%PDF", "application/pdf")
    returns = result_adapter(tuple[Typed, File])
    assert render(({"id": 1, "salary": 9}, file), returns) == ('{"id":1}', (file,))
    huge = File(bytes(16 * 2**20), "application/pdf")
    assert render(huge) == ("[files left out: they are larger than 20 MiB]", ())


WORDS = st.text('ab茶"', max_size=4)
VALUES = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | WORDS,
    lambda inner: st.lists(inner) | st.dictionaries(WORDS, inner),
)


@given(VALUES, st.integers(0, 30))
def test_a_value_that_is_cut_starts_as_the_whole_does(value, room):
    converter, whole = Converter(room), dumps(value).decode()
    part = dumps(converter.convert(value)).decode()
    assert part[:room] == whole[:room]
    assert len(whole) > room if converter.is_full else part == whole


@pytest.mark.parametrize(
    ("make", "hint", "size"),
    [
        (lambda: "茶" * 20_000_000, Any, "60000000"),
        (lambda: {"log": "x" * 20_000_000}, Any, "more than"),
        (lambda: b"x" * 20_000_000, Any, "more than"),
        (lambda: [{"id": 1, "salary": 9}] * 500_000, Any, "more than"),
        (lambda: [{"id": 1, "salary": 9}] * 500_000, list[Model], "more than"),
    ],
)
@pytest.mark.slow
def test_a_huge_result_is_cut_without_being_copied(make, hint, size):
    value = make()
    tracemalloc.start()
    try:
        shown = text(value, hint, limit=1000, mask=Masker())
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 10_000_000
    assert 997 < len(shown.encode()) <= 1000 and f"the whole result is {size}" in shown


@pytest.mark.parametrize("shift", range(0, 5000, 999))
def test_no_half_of_a_secret_is_left_where_masking_shrinks_the_text(shift):
    secret = "Z" * 4999 + "!"
    shown = text("." * (shift % 7) + secret * 100, limit=1000 + shift, mask=Masker([secret]))
    assert "Z" not in shown and "[masked]" in shown and "truncated" in shown


def test_a_result_that_is_cut_still_reveals_its_fields():
    value = {"api_key": "shown", "password": "hidden", "log": "x" * 200_000}
    shown = text(value, limit=200, mask=Masker(), reveal={"api_key"})
    assert shown.startswith('{"api_key":"shown","password":"[masked]","log":"xxx')


class Session:
    def __repr__(self):
        return "password=hunter2"


def test_one_odd_member_is_left_out_and_the_others_are_sent():
    text, _ = render({"reference": "B-7", "session": Session()})
    assert text == '{"reference":"B-7","session":"[left out: a value of the type Session]"}'


def test_arrays_and_their_scalars_are_ordinary_results():
    array = numpy.arange(4).reshape(2, 2)
    assert render({"grid": array, "sum": array.sum()})[0] == '{"grid":[[0,1],[2,3]],"sum":6}'


def test_a_dataclass_or_a_typed_dict_picks_the_fields_of_any_object():
    class Line(typing_extensions.TypedDict):
        sku: str

    @dataclasses.dataclass
    class Order:
        lines: list[Line]
        gift: Line | None = None

    line = types.SimpleNamespace(sku="X", cost_price=3)
    order = types.SimpleNamespace(lines=[line], gift=line, cost_price=12)
    text, _ = render([order], result_adapter(list[Order]))
    assert text == '[{"lines":[{"sku":"X"}],"gift":{"sku":"X"}}]'
