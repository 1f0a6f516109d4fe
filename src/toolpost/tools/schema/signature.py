"""What a tool takes and gives: from a function's annotations, or from a schema as written."""

import inspect
import json
import sys
from collections.abc import Callable, Mapping
from datetime import date
from decimal import Decimal
from enum import Enum
from functools import partial
from pathlib import PurePath
from typing import Annotated, Any
from uuid import UUID

from pydantic import AliasChoices, Field, PydanticUserError, TypeAdapter, create_model
from pydantic.fields import FieldInfo
from pydantic.json_schema import SkipJsonSchema
from pydantic_core import SchemaError, to_jsonable_python
from typing_extensions import Doc

from toolpost.basics.errors import UsageError
from toolpost.basics.json_text import Json, dumps, to_text
from toolpost.tools.context import Context
from toolpost.tools.results.return_types import is_open, result_adapter
from toolpost.tools.schema.dialects import to_standard_schema
from toolpost.tools.schema.docstrings import read_docstring
from toolpost.tools.schema.type_hints import Resolver, is_context, notes_on
from toolpost.tools.schema.validation import Checker, build, generate

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_HIDDEN = Annotated[Any, SkipJsonSchema()]
_CONSTANT = (str, int, float, Decimal, Enum, UUID, date, PurePath, type(None))


class FunctionSignature:
    """Of a function, a method, a `partial` or an object with `__call__`.

    `renamed` maps a parameter to its alias in the schema, or to None if `partial` has bound it.
    """

    def __init__(self, function: Callable[..., Any], namespace: Mapping[str, Any]) -> None:
        inner, self._bound = _unwrap(function)
        signature = inspect.signature(_without_borrowed_signature(function))
        resolver = Resolver(_globals_of(inner), namespace)

        self._parameters = [p for p in signature.parameters.values() if p.name not in self._bound]
        self.unbound = bool(self._parameters) and self._parameters[0].name in ("self", "cls")
        if self.unbound:
            del self._parameters[0]
        hints = {p.name: resolver.resolve_parameter(p.annotation) for p in self._parameters}
        self._contexts = [name for name, hint in hints.items() if is_context(hint)]
        self.takes_context = bool(self._contexts)
        offered = [p for p in self._parameters if p.name not in self._contexts]

        self.renamed: dict[str, str | None] = dict.fromkeys(self._bound)
        self._declare(offered, hints)
        names = {*inspect.signature(inner).parameters, *self.schema["properties"]}
        documentation = read_docstring(_docstring_of(function), names)
        self.description = documentation.description
        for parameter in offered:
            self._describe(parameter, hints[parameter.name], documentation.parameters)
        self.checker = Checker(self.schema, generated=True)

        result = resolver.resolve(signature.return_annotation)
        self.returns = result_adapter(result)
        self.open_result = self.returns is None and is_open(result)

    def build(self, given: Json) -> tuple[Any, dict[str, Any]]:
        """The validated whole, and its values by parameter."""
        model = build(self._adapter, given)
        return model, {name: getattr(model, field) for name, field in self._fields.items()}

    def show(self, built: Any) -> Json:
        shown: Json = built.model_dump(mode="json", by_alias=True, warnings=False)
        return shown

    def bind(self, context: Context) -> tuple[list[Any], dict[str, Any]]:
        """The positional and keyword arguments with which to call the function."""
        keywords = {
            name: value for name, value in context.arguments.items() if name not in self._bound
        }
        keywords.update(dict.fromkeys(self._contexts, context))
        positional = [keywords.pop(p.name) for p in self._parameters if p.kind is p.POSITIONAL_ONLY]
        return positional, keywords

    def _declare(self, offered: list[inspect.Parameter], hints: dict[str, Any]) -> None:
        aliases = {p.name: _aliases_in(hints[p.name]) for p in offered}
        self.renamed.update({name: found[0] for name, found in aliases.items() if found})
        shown = [_name_in_schema(p, self.renamed) for p in offered]
        if len(set(shown)) < len(shown):
            raise UsageError("two of its parameters have the same name or alias")
        definitions = {p.name: _field(p, hints[p.name], aliases[p.name]) for p in offered}
        # Which tenant a call is for is part of what is approved.
        self.constants: Json = {
            name: to_jsonable_python(value)
            for name, value in self._bound.items()
            if isinstance(value, _CONSTANT) and name not in shown
        }
        for name in self.constants:
            definitions[name] = (_HIDDEN, Field(self._bound[name], alias=name, exclude=True))
        # Fields have neutral names, since a parameter may be called `schema` or `json`.
        self._fields = {name: f"field{index}" for index, name in enumerate(definitions)}
        fields: dict[str, Any] = {self._fields[name]: made for name, made in definitions.items()}
        try:
            self._adapter: TypeAdapter[Any] = TypeAdapter(create_model("Arguments", **fields))
            self.schema = generate(self._adapter)
        except (PydanticUserError, SchemaError) as error:
            problem = str(error).splitlines()[0]
            raise UsageError(f"a parameter's type has no JSON Schema: {problem}") from None

    def _describe(self, parameter: inspect.Parameter, hint: Any, texts: dict[str, str]) -> None:
        """A `Field`'s description comes first, then text in `Annotated`, then the docstring."""
        name = _name_in_schema(parameter, self.renamed)
        text = _text_in(hint) or texts.get(parameter.name) or texts.get(name)
        if text and name in self.schema["properties"]:
            self.schema["properties"][name].setdefault("description", text)


def _unwrap(function: Callable[..., Any]) -> tuple[Callable[..., Any], dict[str, Any]]:
    """The callable inside all partials and decorators, and the keywords that the partials bind."""
    bound: dict[str, Any] = {}
    while True:
        function = inspect.unwrap(function, stop=lambda layer: isinstance(layer, partial))
        if not isinstance(function, partial):
            return function, bound
        bound = function.keywords | bound
        function = function.func


def _without_borrowed_signature(function: Callable[..., Any]) -> Callable[..., Any]:
    """After `update_wrapper`, a partial claims to take the arguments that it has bound."""
    layer = inspect.unwrap(function, stop=lambda layer: isinstance(layer, partial))
    if not isinstance(layer, partial):
        return function
    return partial(_without_borrowed_signature(layer.func), *layer.args, **layer.keywords)


def _is_callable_object(function: Callable[..., Any]) -> bool:
    return not (inspect.isroutine(function) or inspect.isclass(function))


def _globals_of(inner: Callable[..., Any]) -> dict[str, Any]:
    if _is_callable_object(inner):
        inner = inspect.unwrap(type(inner).__call__)
    if hasattr(inner, "__globals__"):
        return inner.__globals__
    module = sys.modules.get(getattr(inner, "__module__", ""))
    return vars(module) if module else {}


def _docstring_of(function: Callable[..., Any]) -> str:
    """The outermost docstring that was written for this callable, and not for `partial` itself."""
    own = function.__doc__
    if isinstance(function, partial) and own in (None, partial.__doc__):
        return _docstring_of(function.func)
    if own == partial.__doc__ and hasattr(function, "__wrapped__"):
        return _docstring_of(function.__wrapped__)
    is_plain_object = _is_callable_object(function) and own == type(function).__doc__
    if is_plain_object and (of_call := type(function).__call__.__doc__):
        return inspect.cleandoc(of_call)
    return inspect.getdoc(function) or ""


def _text_in(hint: Any) -> str | None:
    for note in reversed(notes_on(hint)):
        if isinstance(note, str):
            return inspect.cleandoc(note)
        if isinstance(note, Doc):
            return inspect.cleandoc(note.documentation)
    return None


def _aliases_of(field: object) -> list[str]:
    alias = field.validation_alias if isinstance(field, FieldInfo) else None
    choices = alias.choices if isinstance(alias, AliasChoices) else [alias]
    return [choice for choice in choices if isinstance(choice, str)]


def _aliases_in(hint: Any) -> list[str]:
    return next(filter(None, map(_aliases_of, reversed(notes_on(hint)))), [])


def _name_in_schema(parameter: inspect.Parameter, renamed: Mapping[str, str | None]) -> str:
    if aliases := _aliases_of(parameter.default):
        return aliases[0]
    return renamed.get(parameter.name) or parameter.name


def _field(parameter: inspect.Parameter, hint: Any, aliases: list[str]) -> tuple[Any, Any]:
    """The annotation and the default of a parameter's field."""
    name = parameter.name
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        raise UsageError(f"*{name} has no schema. Name each parameter, or use Tool.from_schema")
    if hint is parameter.empty:
        raise UsageError(f"the parameter {name!r} has no type annotation")
    naming = Field(alias=name)
    if aliases:
        accepted = AliasChoices(aliases[0])  # digests use the parameter's own name
        naming = Field(alias=name, validation_alias=accepted, serialization_alias=aliases[0])
    default = ... if parameter.default is parameter.empty else parameter.default
    return Annotated[hint, naming], default


class SchemaSignature:
    """Of a handler that comes with a JSON definition."""

    unbound = False
    returns = None
    open_result = False  # there is no way to declare its fields, so `check` does not ask for them

    def __init__(self, schema: Any, description: str, handler: Callable[..., Any]) -> None:
        if not isinstance(schema, dict) or schema.get("type", "object") != "object":
            raise UsageError('its schema must describe an object: {"type": "object", ...}')
        self.schema = to_standard_schema(schema)
        self.description = description
        self.constants: Json = {}
        self.renamed: dict[str, str | None] = {}
        self.checker = Checker(self.schema, generated=False)
        signature = inspect.signature(handler)
        required = [
            parameter
            for parameter in signature.parameters.values()
            if parameter.kind in _POSITIONAL and parameter.default is parameter.empty
        ]
        self.takes_context = len(required) == 2
        try:
            signature.bind(*self.bind(Context())[0])
        except TypeError:
            raise UsageError("its handler must take (arguments) or (ctx, arguments)") from None

    def build(self, given: Json) -> tuple[Any, dict[str, Any]]:
        return given, json.loads(dumps(given), parse_float=_float)

    def show(self, built: Any) -> Json:
        shown: Json = json.loads(to_text(built), parse_float=_float)
        return shown

    def bind(self, context: Context) -> tuple[list[Any], dict[str, Any]]:
        if self.takes_context:
            return [context, context.arguments], {}
        return [context.arguments], {}


def _float(text: str) -> float | int:
    """JSON Schema counts 2.0 as an integer, so a handler must get one."""
    number = float(text)
    if number.is_integer() and abs(number) < 2**53:
        return int(number)
    return number
