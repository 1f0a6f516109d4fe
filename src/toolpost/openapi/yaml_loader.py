"""YAML as OpenAPI means it: another way to write JSON.

PyYAML follows YAML 1.1, in which `no` is false, `2024-01-01` is a date and `12:30` is 750.
Here they are all text, and so is every key.
"""

import re
from typing import TYPE_CHECKING, Any

import yaml

if TYPE_CHECKING:
    from yaml import SafeLoader as _SafeLoader
else:
    _SafeLoader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)

DEEPEST = 200
MOST_ALIASED_VALUES = 1_000_000

_TAG = "tag:yaml.org,2002:"
_PLAIN_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9]*)",
    "float": r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?",
    "merge": r"<<",
}


class _Loader(_SafeLoader):
    yaml_implicit_resolvers = {
        None: [(_TAG + kind, re.compile(rf"({form})\Z")) for kind, form in _PLAIN_SCALARS.items()]
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        if not isinstance(node, yaml.MappingNode):
            raise _error("a mapping is expected", node)
        self.flatten_mapping(node)
        return {key.value: self.construct_object(value, deep) for key, value in node.value}

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        """Apply `<<`, and leave each key once, since a mapping is flattened wherever it is used."""
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _error("a key must be text. Put quotes around one that starts with {", key)
            if key.value in seen:
                raise _error(f"the key {key.value!r} appears twice in one mapping", key)
            seen.add(key.value)
        super().flatten_mapping(node)
        node.value = list({key.value: (key, value) for key, value in node.value}.values())


def parse(text: str) -> Any:
    """Raises `yaml.YAMLError`."""
    _check_size(text)
    return yaml.load(text, _Loader)


def _check_size(text: str) -> None:
    """Refuse, before anything is built, nesting that would overflow the stack and alias bombs."""
    written = aliased = 0
    sizes: dict[str | None, int] = {}  # of the value under each anchor, with its aliases expanded
    unfinished: list[tuple[str | None, int]] = []  # each open collection's anchor and start
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            unfinished.append((event.anchor, written + aliased))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = unfinished.pop()
            sizes[anchor] = written + aliased - start
        if isinstance(event, yaml.AliasEvent):
            aliased += sizes.get(event.anchor, 1)
        else:
            written += 1
        if len(unfinished) > DEEPEST:
            raise _error(f"it nests deeper than {DEEPEST} levels", event)
        if aliased > MOST_ALIASED_VALUES:
            raise _error(f"its aliases stand for more than {MOST_ALIASED_VALUES:,} values", event)


def _error(problem: str, place: Any) -> yaml.YAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=place.start_mark)
