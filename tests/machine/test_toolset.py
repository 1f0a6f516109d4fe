from support.machine import TOOLS
from toolpost.basics.messages import ToolSpec
from toolpost.machine.toolset import OfferedTool, Toolset


def test_a_list_of_tools_reads_back_under_the_same_digest():
    again = Toolset.decode(TOOLS.text)
    assert (again.offers, again.digest) == (TOOLS.offers, TOOLS.digest)
    assert [spec.name for spec in again.specs] == list(TOOLS.offers)


def test_the_sensitive_arguments_of_withheld_tools_are_known_too():
    assert Toolset.decode(TOOLS.text).sensitive == {"card", "pin"}


def test_the_order_of_a_schemas_keys_is_part_of_the_digest():
    def digest(schema):
        return Toolset([OfferedTool(ToolSpec("look", "", schema), "read")]).digest

    assert digest({"a": 1, "b": 2}) != digest({"b": 2, "a": 1})
