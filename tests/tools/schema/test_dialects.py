import json
import shutil
import subprocess
from copy import deepcopy

import jsonschema_rs
import pytest

from support.system import lacking
from toolpost.tools.schema.dialects import to_standard_schema
from toolpost.tools.schema.regex_patterns import strict_pattern

TEXT = {"type": "string"}


@pytest.mark.parametrize("draft", [{}, {"$schema": "http://json-schema.org/draft-04/schema#"}])
@pytest.mark.parametrize(
    ("part", "allowed", "refused"),
    [
        ({"minimum": 0, "exclusiveMinimum": True}, [1], [0]),
        ({"maximum": 5, "exclusiveMaximum": False}, [5], [6]),
        ({"items": [TEXT], "additionalItems": False}, [["a"]], [[1], ["a", "b"]]),
        ({"properties": {"a": TEXT | {"required": True}}}, [{"a": ""}], [{}]),
        ({"required": ["a", "a"], "description": None, "properties": []}, [{"a": 1}], [{}]),
        (TEXT | {"nullable": True}, [None, "a"], [1]),
        (TEXT | {"nullable": False}, ["a"], [None]),
        (TEXT | {"nullable": True, "enum": ["a"]}, [None, "a"], ["b"]),
        ({"nullable": True, "allOf": [{"$ref": "#/definitions/Text"}]}, [None, "a"], [1]),
        ({"properties": {"nullable": TEXT, "pattern": TEXT}}, [{"nullable": ""}], [{"pattern": 1}]),
        ({"patternProperties": {r"^[\w-.]+$": TEXT}}, [{"a-b": ""}], [{"a-b": 1}]),
        ({"pattern": r"\Aab\Z"}, ["ab"], ["abc", "ab\n"]),
    ],
)
def test_an_older_dialect_keeps_its_meaning(draft, part, allowed, refused):
    schema = draft | {"properties": {"v": part}, "definitions": {"Text": TEXT}}
    before = deepcopy(schema)
    validator = jsonschema_rs.Draft202012Validator(to_standard_schema(schema))
    assert [value for value in allowed + refused if validator.is_valid({"v": value})] == allowed
    assert schema == before


def test_a_standard_schema_is_left_as_written():
    schema = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "properties": {"a": {"items": [TEXT], "default": None}, "b": {"pattern": r"^\d{2}\-$"}},
        "required": [],
        "examples": [{"nullable": True}],
    }
    assert json.dumps(to_standard_schema(schema)) == json.dumps(schema)


PATTERNS = r"""
    ^[\w-.]+$ [\d-x] ^[a-\d]$ [\s-_] ^[\.-\w]$ ^[^\w-.]+$ ^[\w-.-z]$ ^[\w-\[\]^]$ ^[\w-.&&~~[]$
    \<a\> ^[^]+$ [] a{ a{,3} {a} ^a{1,2}}{ \e \h\_? \茶 \x4 \012 ^[\0-\x1f\e]$ \ud83d\ude00
    ^[\ud800-\udfff]+$ ^[^\ud800-\udfff]+$ (?<n>[\w-.])\k<n> (?<=a)[\w-.] ^(?!a)[\w-.]\b
""".split()  # noqa: SIM905
TEXTS = [*"aehz-._[]^&~ 5\n茶😀", "<a>", "a{", "a{,3}", "{a}", "aa", "aa}{", "x4", ""]


def test_patterns_match_what_they_match_in_javascript():
    if not shutil.which("node"):
        lacking("Node.js")
    script = (
        f"console.log(JSON.stringify({json.dumps(PATTERNS)}.map("
        f"pattern => {json.dumps(TEXTS)}.filter(text => new RegExp(pattern).test(text)))))"
    )
    expected = json.loads(subprocess.check_output(["node", "-e", script]))
    for pattern, matched in zip(PATTERNS, expected, strict=True):
        validator = jsonschema_rs.validator_for({"pattern": strict_pattern(pattern)})
        assert list(filter(validator.is_valid, TEXTS)) == matched, pattern
