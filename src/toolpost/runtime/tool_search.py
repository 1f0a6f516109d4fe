"""The read that a model is given when some of its tools are deferred."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

from toolpost.basics.json_text import Json
from toolpost.machine.toolset import SEARCH_TOOL, Toolset
from toolpost.tools.context import Context
from toolpost.tools.search import ToolIndex
from toolpost.tools.tool import Tool

_LONGEST_LINE = 200
_DEFINITION = {
    "name": SEARCH_TOOL,
    "description": "Find more tools, which you can then call by their own names. Many are not "
    "shown until they are found, so search before you say that something cannot be done.",
    "parameters": {
        "type": "object",
        "properties": {
            "query": {"type": "string", "description": "What you need to do, in a few words."}
        },
        "required": ["query"],
        "additionalProperties": False,
    },
}

_indexes: WeakKeyDictionary[Toolset, ToolIndex] = WeakKeyDictionary()


class SearchResult(NamedTuple):
    text: str
    tools: tuple[str, ...]


def index_of(toolset: Toolset) -> ToolIndex:
    """A run's toolset holds only what its principal may use."""
    if toolset not in _indexes:
        deferred = [offer.spec for offer in toolset.offers.values() if offer.is_deferred]
        _indexes[toolset] = ToolIndex(deferred)
    return _indexes[toolset]


def _search(ctx: Context, arguments: Json) -> SearchResult:
    toolset: Toolset = ctx._toolset  # noqa: SLF001
    names = index_of(toolset).search(arguments["query"])
    lines = [
        f"- {name}: {' '.join(toolset.offers[name].spec.description.split())[:_LONGEST_LINE]}"
        for name in names
    ]
    heading = "You can now call these tools:" if names else "No tool was found. Try other words."
    return SearchResult("\n".join([heading, *lines]), tuple(names))


search_tools = Tool.from_schema(_DEFINITION, _search, effect="read", parallel=True)
