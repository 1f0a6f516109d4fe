from copy import deepcopy
from decimal import Decimal

import pytest

from toolpost.basics.json_text import loads_strict
from toolpost.tools.schema.coercion import decode_json_strings, without_nulls

INTEGER, TEXT, NULL = {"type": "integer"}, {"type": "string"}, {"type": "null"}


def record(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def taking(schema):
    return record(v=schema) | {"$defs": {"Box": record("id", id=INTEGER, size=INTEGER)}}


BOX = {"$ref": "#/$defs/Box"}


@pytest.mark.parametrize(
    ("schema", "given", "expected"),
    [
        (taking(INTEGER), {"v": None}, {}),
        (taking({"enum": ["a"]}), {"v": None}, {}),
        (taking(BOX), {"v": None}, {}),
        (taking(BOX), {"v": {"id": None, "size": None}}, {"v": {"id": None}}),
        (taking({"anyOf": [NULL, BOX]}), {"v": {"id": 1, "size": None}}, {"v": {"id": 1}}),
        (taking({"allOf": [BOX]}), {"v": {"id": 1, "size": None}}, {"v": {"id": 1}}),
        (taking({"items": BOX}), {"v": [{"id": 1, "size": None}]}, {"v": [{"id": 1}]}),
        (
            taking({"additionalProperties": BOX}),
            {"v": {"a": {"id": 1, "size": None}}},
            {"v": {"a": {"id": 1}}},
        ),
        ({"properties": {"a/b~ 茶%20": INTEGER}}, {"a/b~ 茶%20": None}, {}),
    ],
)
def test_a_null_for_an_optional_property_is_left_out(schema, given, expected):
    before = deepcopy(given)
    assert (without_nulls(schema, given), given) == (expected, before)


@pytest.mark.parametrize(
    ("schema", "given"),
    [
        (taking(INTEGER), {"v": "5"}),
        (taking(INTEGER), {"unknown": None}),
        (taking({}), {"v": None}),
        (taking({"anyOf": [INTEGER, NULL]}), {"v": None}),
        (record("v", v=INTEGER), {"v": None}),
        (record(v=INTEGER) | {"allOf": [{"required": ["v"]}]}, {"v": None}),
        (taking({"items": INTEGER}), {"v": [None]}),
        (taking({"additionalProperties": INTEGER}), {"v": {"a": None}}),
        (taking({"anyOf": [record(a=INTEGER), record(a=NULL)]}), {"v": {"a": None}}),
    ],
)
def test_any_other_null_stays(schema, given):
    assert without_nulls(schema, given) is given


@pytest.mark.parametrize(
    ("schema", "value", "expected"),
    [
        (INTEGER, "5", 5),
        ({"type": "number"}, "0.10000000000000000001", Decimal("0.10000000000000000001")),
        ({"type": "boolean"}, "true", True),
        ({"enum": [1, 2]}, "2", 2),
        ({"anyOf": [INTEGER, NULL]}, "null", None),
        ({"type": "array", "items": INTEGER}, '["1", 2]', [1, 2]),
        ({"prefixItems": [TEXT, INTEGER]}, ["1", "1"], ["1", 1]),
        ({"patternProperties": {"^n": INTEGER}}, {"n": "1", "s": "1"}, {"n": 1, "s": "1"}),
        ({"anyOf": [BOX, NULL]}, '{"id": "1", "size": null}', {"id": 1}),
    ],
)
def test_a_string_is_decoded_where_none_is_allowed(schema, value, expected):
    given = {"v": value}
    before = deepcopy(given)
    assert (repr(decode_json_strings(taking(schema), given)), given) == (
        repr({"v": expected}),
        before,
    )


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (TEXT, "5"),
        ({}, "5"),
        ({"type": ["string", "null"]}, "null"),
        ({"anyOf": [INTEGER, {"enum": ["all"]}]}, "5"),
        (INTEGER | {"maximum": 3}, "5"),
        *((INTEGER, text) for text in ("5.5", "05", "5 apples", "true", "null", '"5"', "1e999")),
        (BOX, '{"id": 1, "id": 2}'),
        (BOX, "{'id': 1}"),
    ],
)
def test_any_other_string_stays(schema, value):
    given = {"v": value}
    assert decode_json_strings(taking(schema), given) is given


def test_arguments_that_were_encoded_twice_are_decoded():
    assert decode_json_strings({"properties": {"v": INTEGER}}, '{"v": "1"}') == {"v": 1}
    assert [decode_json_strings({}, text) for text in ("[1]", "{")] == ["[1]", "{"]


def test_decoding_keeps_to_the_limit_of_depth():
    given = {"v": "[[1]]"}
    assert decode_json_strings(taking({"type": "array"}), given, depth=3) == {"v": [[1]]}
    assert decode_json_strings(taking({"type": "array"}), given, depth=2) is given


def test_a_recursive_union_is_walked_to_the_deepest_level_allowed():
    branches = [record(kind, next={"$ref": "#"}, size=INTEGER) for kind in ("a", "b")]
    given = loads_strict('{"b": 1, "next":' * 63 + '{"b": 1, "size": null}' + "}" * 63)
    assert "size" not in repr(without_nulls({"anyOf": branches}, given))
