"""One operation, in one shape whichever version described it."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import msgspec

from toolpost.basics.json_text import Json
from toolpost.openapi.description import Description, Entry, UnsupportedError
from toolpost.tools.headers import is_header

T = TypeVar("T")

READ_METHODS = ("GET", "HEAD")
FORM = "application/x-www-form-urlencoded"
MULTIPART = "multipart/form-data"
VARIABLE = re.compile(r"\{([^{}]+)\}")

# The styles that each place can have. The first is its default.
_STYLES = {
    "path": ("simple", "label", "matrix"),
    "query": ("form", "spaceDelimited", "pipeDelimited", "tabDelimited", "deepObject"),
    "header": ("simple", "spaceDelimited", "pipeDelimited", "tabDelimited"),
    "cookie": ("form",),
}
_COLLECTION_STYLES = {"ssv": "spaceDelimited", "pipes": "pipeDelimited", "tsv": "tabDelimited"}


@dataclass(frozen=True)
class Style:
    """How a value is written as text. The name "json" is ours, for a parameter with `content`."""

    name: str = "form"
    explode: bool = True


@dataclass(frozen=True)
class Parameter:
    name: str
    place: str
    style: Style
    schema: Any = True
    required: bool = False
    description: str = ""


@dataclass(frozen=True)
class Body:
    media_type: str
    kind: Literal["json", "form", "multipart", "text"]
    schema: Any
    required: bool
    description: str = ""
    styles: dict[str, Style] = field(default_factory=dict)  # of a form's fields
    part_types: dict[str, str] = field(default_factory=dict)  # of a multipart body's fields


@dataclass(frozen=True)
class Operation:
    method: str
    path: str
    description: str
    parameters: list[Parameter]
    body: Body | None
    api_keys: list[Parameter]  # where the description's security schemes put credentials
    accept: str


class _Written(msgspec.Struct):
    """The members of a parameter whose types matter."""

    name: str | int
    place: str = msgspec.field(name="in")
    required: bool = False
    style: str | None = None
    explode: bool | None = None
    content: dict[str, Json | None] = {}
    collection_format: str = msgspec.field(name="collectionFormat", default="csv")


def read_operation(description: Description, entry: Entry) -> Operation:
    if not entry.path.startswith("/"):
        raise UnsupportedError("its path does not start with /")
    path = entry.path.partition("#")[0]  # some descriptions tell equal paths apart by a fragment
    if VARIABLE.search(path.partition("?")[2]):
        raise UnsupportedError("its path has a variable after the ?. Make that a query parameter")
    written = _written_parameters(description, entry)
    parameters = [
        _parameter(members, description.is_swagger)
        for members in written
        if members["in"] not in ("body", "formData")
    ]
    if description.is_swagger:
        body = _swagger_body(written, _media_types(description, entry, "consumes"))
    elif any(members["in"] in ("body", "formData") for members in written):
        raise UnsupportedError("it has a body among its parameters, which OpenAPI 3 does not allow")
    else:
        body = _request_body(description, entry)
    texts = [_text(entry.content, "summary"), _text(entry.content, "description")]
    return Operation(
        method=entry.method,
        path=path,
        description="\n\n".join(dict.fromkeys(filter(None, texts))) or entry.route,
        parameters=_fitted_to_path(parameters, path),
        body=body,
        api_keys=list(_api_keys(description)),
        accept=_accept(description, entry),
    )


def server_of(description: Description, entry: Entry) -> str:
    """The address that the description gives for an operation. It may be relative, or empty."""
    root = description.content
    if description.is_swagger:
        path = "/" + str(root.get("basePath") or "").lstrip("/")
        if not root.get("host"):
            return path
        schemes = _typed(entry.content.get("schemes") or root.get("schemes"), list[str], "schemes")
        if not schemes and description.url:
            schemes = [description.url.scheme]
        is_plain = "http" in schemes and "https" not in schemes
        return f"{'http' if is_plain else 'https'}://{root['host']}{path}"
    listed = entry.content.get("servers") or entry.path_item.get("servers") or root.get("servers")
    if not (servers := _typed(listed, list[Json], "servers")):
        return "/"
    url = str(servers[0].get("url") or "/")
    for name, variable in _typed(servers[0].get("variables"), dict[str, Json], "servers").items():
        if "default" in variable:
            url = url.replace(f"{{{name}}}", str(variable["default"]))
    return url


def is_json_type(media_type: str) -> bool:
    return _essence(media_type).endswith(("/json", "+json"))


def _essence(media_type: str) -> str:
    return media_type.partition(";")[0].strip().lower()


def _typed(value: Any, kind: type[T], what: str) -> T:
    """A member, checked. One that is absent is empty."""
    if value is None:
        return kind()
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        raise UnsupportedError(f"its {what} cannot be read ({error})") from None


def _text(members: Json, name: str) -> str:
    return str(members.get(name) or "").strip()


def _written_parameters(description: Description, entry: Entry) -> list[Json]:
    """The path's parameters, and the operation's own, which replace them."""
    found = {}
    for owner in (entry.path_item, entry.content):
        for node in _typed(owner.get("parameters"), list[Any], "parameters"):
            members = description.resolve(node, "one of its parameters")
            written = _typed(members, _Written, "parameters")
            name = str(written.name)
            if written.place == "header":
                name = name.lower()
            found[written.place, name] = members
    return list(found.values())


def _parameter(members: Json, is_swagger: bool) -> Parameter:
    written = _typed(members, _Written, "parameters")
    name, place = str(written.name), written.place
    if place == "formData":
        place = "query"  # a form's fields are written as a query's are
    if place not in _STYLES:
        raise UnsupportedError(f"its parameter {name!r} is in {place!r}, which is no known place")
    if place == "header" and not is_header(name, ""):
        raise UnsupportedError(f"its parameter {name!r} has a name that no header can have")
    schema, default_style = members.get("schema", True), _STYLES[place][0]
    if is_swagger:
        schema = members.get("schema", members)
        style_name = _COLLECTION_STYLES.get(written.collection_format, default_style)
        style = Style(style_name, explode=written.collection_format == "multi")
    elif written.content:
        media_type, media = next(iter(written.content.items()))
        schema = (media or {}).get("schema", True)
        style = Style("json" if is_json_type(media_type) else default_style, explode=False)
    else:
        style = _style(written.style or default_style, written.explode, place, name)
    required = written.required or place == "path"
    return Parameter(name, place, style, schema, required, _text(members, "description"))


def _style(style: Any, explode: bool | None, place: str, name: str) -> Style:
    if style not in _STYLES[place]:
        raise UnsupportedError(f"{name!r} has the style {style!r}, which a {place} cannot have")
    return Style(style, explode=style == "form" if explode is None else explode)


def _fitted_to_path(parameters: list[Parameter], path: str) -> list[Parameter]:
    """The path decides which path parameters there are, whatever was declared or forgotten."""
    declared = {parameter.name: parameter for parameter in parameters if parameter.place == "path"}
    in_path = [
        declared.get(name) or Parameter(name, "path", Style("simple"), {"type": "string"}, True)
        for name in dict.fromkeys(VARIABLE.findall(path))
    ]
    return in_path + [parameter for parameter in parameters if parameter.place != "path"]


def _media_types(description: Description, entry: Entry, member: str) -> list[str]:
    return _typed(entry.content.get(member) or description.content.get(member), list[str], member)


def _swagger_body(written: list[Json], consumes: list[str]) -> Body | None:
    for members in written:
        if members["in"] == "body":
            schema = members.get("schema", True)
            media_type, kind = _choose(dict.fromkeys(consumes or ["application/json"], schema))
            required = _typed(members, _Written, "body").required
            return Body(media_type, kind, schema, required, _text(members, "description"))
    fields = [_parameter(members, True) for members in written if members["in"] == "formData"]
    if not fields:
        return None
    schema = {
        "type": "object",
        "properties": {each.name: each.schema for each in fields},
        "required": [each.name for each in fields if each.required],
    }
    styles = {each.name: each.style for each in fields}
    offered = {_essence(media_type) for media_type in consumes}
    if MULTIPART in offered and FORM not in offered:
        return Body(MULTIPART, "multipart", schema, False, styles=styles)
    return Body(FORM, "form", schema, False, styles=styles)


def _request_body(description: Description, entry: Entry) -> Body | None:
    members = description.resolve(entry.content.get("requestBody") or {}, "its requestBody")
    written = _typed(members.get("content"), dict[str, Json | None], "requestBody")
    if not written:
        return None
    content = {name: description.resolve(each or {}, name) for name, each in written.items()}
    schemas = {name: media.get("schema", True) for name, media in content.items()}
    media_type, kind = _choose(schemas)
    encodings = _typed(content[media_type].get("encoding"), dict[str, Json], "encoding")
    styles = {
        name: _style(encoding.get("style", "form"), encoding.get("explode"), "query", name)
        for name, encoding in encodings.items()
        if encoding.keys() & {"style", "explode"}
    }
    required = _typed(members.get("required"), bool, "requestBody")
    types = {name: _text(each, "contentType").partition(",")[0] for name, each in encodings.items()}
    part_types = {name: each.strip() for name, each in types.items() if each and "*" not in each}
    words = _text(members, "description")
    return Body(media_type, kind, schemas[media_type], required, words, styles, part_types)


def _choose(schemas: Json) -> tuple[str, Literal["json", "form", "multipart", "text"]]:
    """The media type that suits a tool best, of those that a body can have."""
    for media_type in sorted(schemas, key=lambda name: _essence(name) != "application/json"):
        if is_json_type(media_type) or _essence(media_type) in ("*/*", "application/*"):
            return media_type, "json"
    by_essence = {_essence(media_type): media_type for media_type in schemas}
    if FORM in by_essence:
        return by_essence[FORM], "form"
    if MULTIPART in by_essence:
        return by_essence[MULTIPART], "multipart"
    for media_type, schema in schemas.items():
        is_string = isinstance(schema, dict) and schema.get("type") == "string"
        if is_string or _essence(media_type).startswith("text/"):
            return media_type, "text"
    raise UnsupportedError(f"its body is {' or '.join(schemas)}, not JSON, a form or text")


def _api_keys(description: Description) -> Iterator[Parameter]:
    root = description.content
    if description.is_swagger:
        schemes = root.get("securityDefinitions")
    else:
        schemes = _typed(root.get("components"), Json, "components").get("securitySchemes")
    for node in _typed(schemes, Json, "security schemes").values():
        scheme = description.resolve(node, "one of its security schemes")
        place = str(scheme.get("in"))
        if scheme.get("type") == "apiKey" and place in _STYLES and "name" in scheme:
            yield Parameter(str(scheme["name"]), place, Style(_STYLES[place][0]))


def _accept(description: Description, entry: Entry) -> str:
    """JSON, if a successful reply can be that. A fault among the replies refuses nothing."""
    offered = []
    with suppress(UnsupportedError):
        offered += _media_types(description, entry, "produces")
        for status, node in _typed(entry.content.get("responses"), dict, "responses").items():
            if str(status).startswith("2"):
                response = description.resolve(node, "a response")
                offered += _typed(response.get("content"), Json, "responses")
    if not offered:
        return "*/*"
    return next(filter(is_json_type, sorted(offered, key=len)), "*/*")
