"""Typed answers.

The schema goes in the instructions, since many models refuse forced tools and output formats.
"""

import re
from typing import Any

from pydantic import PydanticUserError, TypeAdapter

from toolpost.basics.errors import ToolError, UsageError
from toolpost.basics.json_text import StrictError, loads_strict, to_text
from toolpost.tools.schema.validation import Checker, InvalidError, build, generate

_FENCE = re.compile(r"^```(?:json)?[ \t]*\r?$", re.MULTILINE | re.IGNORECASE)


class Output:
    def __init__(self, kind: Any) -> None:
        try:
            self._adapter: TypeAdapter[Any] = TypeAdapter(kind)
            schema = generate(self._adapter)
        except PydanticUserError as error:
            raise UsageError(
                f"output must be a type with a JSON Schema: {str(error).splitlines()[0]}"
            ) from None
        self._checker = Checker(schema, generated=True)
        rule = "Your final answer must be JSON alone, with no other text, in this schema:"
        self.instructions = f"{rule}\n{to_text(schema)}"

    def parse(self, text: str) -> Any:
        if text.lstrip().startswith("<think>"):
            text = text.partition("</think>")[2]
        if len(pieces := _FENCE.split(text)) == 3:  # just one fenced block
            text = pieces[1]
        try:
            value = loads_strict(text)
            self._checker.check(value)
            return build(self._adapter, value)
        except StrictError as error:
            raise InvalidError(f"it is not strict JSON, since {error}") from None
        except ToolError as error:
            raise InvalidError(str(error)) from None
