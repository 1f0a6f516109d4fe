import pytest

from toolpost.tools.schema.validation import Checker, InvalidError, normal_form, same_schema


def holding(part):
    return {"type": "object", "properties": {"v": {"anyOf": [part]}}}


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        ({"required": ["a", "b"]}, {"required": ["b", "a"]}, True),
        ({"enum": [1, "a", None, {"x": 1}]}, {"enum": [{"x": 1}, None, "a", 1]}, True),
        (
            {"type": ["null", "string"], "title": ""},
            {"title": "", "type": ["string", "null"]},
            True,
        ),
        ({"required": ["a", "b"]}, {"required": ["a"]}, False),
        ({"enum": [1]}, {"enum": [True]}, False),
        ({"const": {"enum": [1, 2]}}, {"const": {"enum": [2, 1]}}, False),
        ({"prefixItems": [{"const": 1}, {}]}, {"prefixItems": [{}, {"const": 1}]}, False),
    ],
)
def test_only_an_order_that_means_nothing_is_no_change(first, second, same):
    assert same_schema(holding(first), holding(second)) is same


def test_the_normal_form_is_a_copy():
    schemas = [{"required": ["a", "b"]}, {"required": ["b", "a"]}]
    assert normal_form(schemas[0]) == normal_form(schemas[1])
    assert schemas[0] != schemas[1]


def test_a_number_past_a_decimals_bound_is_told_the_bound_alone():
    either = {"anyOf": [{"type": "number", "exclusiveMinimum": 0}, {"type": "string"}]}
    with pytest.raises(
        InvalidError, match=r"^the value is less than or equal to the minimum of 0$"
    ):
        Checker(either, generated=True).check(-7)
