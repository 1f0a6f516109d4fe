"""Which schemas each provider can enforce. Any other, sent as strict, fails the request."""

from collections.abc import Iterator

from msgspec.structs import replace

from toolpost.basics.json_text import Json
from toolpost.basics.messages import Options

_NOT_FOR_OPENAI = {"allOf", "oneOf", "not", "if", "dependentRequired", "dependentSchemas"}
_NOT_FOR_ANTHROPIC = {
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "maxItems"),
}
_MOST_STRICT_TOOLS_FOR_ANTHROPIC = 20


def for_openai(options: Options) -> bool:
    """Adjust a Messages client's options. Gives whether a guarantee was lost."""
    lost = False
    tools = []
    for tool in options.tools:
        # Anthropic too enforces only closed objects, so an open one is passed on as it was asked.
        weakened = tool.strict and _is_closed(tool.schema) and not _suits_openai(tool.schema)
        tools.append(replace(tool, strict=False) if weakened else tool)
        lost = lost or weakened
    options.tools = tools
    if options.format and (schema := options.format.schema):
        if _suits_openai(schema):
            options.format = replace(options.format, strict=True)
        elif _is_closed(schema):
            lost = True
    return lost


def for_anthropic(options: Options) -> bool:
    """Adjust an OpenAI client's options. Gives whether a guarantee was lost."""
    tools, room = [], _MOST_STRICT_TOOLS_FOR_ANTHROPIC
    for tool in options.tools:
        strict = tool.strict and room > 0 and _suits_anthropic(tool.schema)
        room -= strict
        tools.append(replace(tool, strict=strict))
    lost = tools != options.tools
    options.tools = tools
    return lost


def _is_closed(schema: Json) -> bool:
    return schema.get("additionalProperties") is False


def _suits_openai(schema: Json) -> bool:
    if schema.get("type") != "object" or "anyOf" in schema:
        return False
    for node in _nodes(schema):
        if _NOT_FOR_OPENAI & node.keys() or not node.keys() & {"type", "$ref", "anyOf"}:
            return False
        if "properties" in node or "object" in str(node.get("type")):
            all_required = set(node.get("required", ())) == set(node.get("properties", ()))
            if not (_is_closed(node) and all_required):
                return False
    return True


def _suits_anthropic(schema: Json) -> bool:
    return not any(
        _NOT_FOR_ANTHROPIC & node.keys() or node.get("minItems", 0) > 1 or node.get("$ref") == "#"
        for node in _nodes(schema)
    )


def _nodes(schema: Json) -> Iterator[Json]:
    """The schema, and every schema inside it."""
    waiting: list[object] = [schema]
    while waiting:
        if isinstance(node := waiting.pop(), dict):
            yield node
            waiting += [node.get("items"), *node.get("anyOf", ()), *node.get("allOf", ())]
            for word in ("properties", "$defs", "definitions"):
                waiting += node.get(word, {}).values()
