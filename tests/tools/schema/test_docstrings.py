import pytest

from toolpost.tools.schema.docstrings import read_docstring

NAMES = ["ctx", "city", "days"]


@pytest.mark.parametrize(
    "entries",
    [
        "Args:\n    ctx: Hidden.\n    city: A name: any.\n    days (int): How\n        many.",
        "Parameters:\n  city (dict(a)): A name: any.\n  gone: Old.\n  days:\n    How\n    many.",
        "Args:\n    city: A name: any.\n\nKeyword Args:\n    days: How\n      many.",
        "Args:\n- `city` - A name: any.\n- **days**: How\n  many.",
        "Args: city: A name: any.\n    days: How\n      many.",
        "Parameters\n----------\ncity : str\n    A name: any.\ndays\n    How\n    many.",
        ":param str city: A name: any.\n:param days: How\n    many.\n:type days: int",
        "@param city: A name: any.\n@param days: How\n    many.",
        "参数：\n\u3000\u3000city（字符串）：A name: any.\n\u3000\u3000days：How\n    many.",
        "参数说明:\ncity: A name: any.\ndays: How\n  many.",
    ],
)
@pytest.mark.parametrize(
    "rest",
    [
        "Returns:\n    days: A list.\n\nNote:\n    Cached.",
        "Returns\n-------\nlist\n    Highs.",
        ":returns: Highs.\n:raises ToolError: At sea.",
        "返回：\n    最高气温",
    ],
)
def test_parameters_are_taken_out_and_all_else_stays(entries, rest):
    description, parameters = read_docstring(f"Forecast.\n\n{entries}\n\n{rest}", NAMES)
    assert description == f"Forecast.\n\n{rest}"
    assert (parameters["city"], parameters["days"]) == ("A name: any.", "How\nmany.")


@pytest.mark.parametrize(
    "text",
    ["", "Arguments: none are needed.", "Args:\n    Whatever you like.", "Args:", "参数：无"],
)
def test_text_that_lists_no_parameter_stays(text):
    assert read_docstring(text, NAMES) == (text, {})


def test_one_numpy_entry_can_describe_two_parameters():
    text = "Parameters\n----------\ncity, days : str\n    Both."
    assert read_docstring(text, NAMES) == ("", {"city": "Both.", "days": "Both."})
