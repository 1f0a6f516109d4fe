"""From a call's values to an HTTP request, in which each value stays in its own place."""

from collections.abc import Iterator, Mapping
from typing import Any

import aiohttp
from yarl import URL

from toolpost.basics.errors import ToolError
from toolpost.basics.json_text import dumps, to_text
from toolpost.openapi.http import Request
from toolpost.openapi.inputs import FIELD, RESERVED_NAME, WHOLE_BODY, Input, Values
from toolpost.openapi.operation import READ_METHODS, Body, Operation, Style
from toolpost.openapi.parameter_styles import as_pairs, as_text, percent_encoded
from toolpost.openapi.paths import PathTemplate
from toolpost.tools.headers import is_header


class RequestBuilder:
    def __init__(
        self, operation: Operation, inputs: list[Input], base: URL, path: PathTemplate
    ) -> None:
        self._operation = operation
        self._inputs = inputs
        self._base = base
        self._path = path

    def build(self, values: Values, headers: Mapping[str, str], key: str, effect: str) -> Request:
        """`headers` replace any that the values give. Raises `ToolError` for an unsafe value."""
        query = [self._path.fixed_query, *self._pairs(values, "query")]
        url = URL.build(
            scheme=self._base.scheme,
            authority=self._base.raw_authority,
            path=self._base.raw_path.rstrip("/") + self._path.fill(values),
            query_string="&".join(filter(None, query)),
            encoded=True,
        )
        sent = {"accept": self._operation.accept}
        if key and (effect != "read" or self._operation.method not in READ_METHODS):
            sent["idempotency-key"] = key
        body = None
        if self._operation.body and (content := self._content(self._operation.body, values)):
            sent["content-type"], body = content
        sent |= _header_values(values)
        sent |= headers
        if cookies := list(self._pairs(values, "cookie")):
            sent["cookie"] = "; ".join(filter(None, [sent.get("cookie"), *cookies]))
        return Request(self._operation.method, url, sent, body)

    def _pairs(self, values: Values, place: str) -> Iterator[str]:
        for each, value in values:
            if each.place == place:
                for key, text in as_pairs(each.name, value, each.style, percent_encoded):
                    self._check_key(key, each.name, place)
                    yield f"{percent_encoded(key)}={text}"

    def _check_key(self, key: str, owner: str, place: str) -> None:
        """The members of an object become keys, and must not pose as another parameter."""
        if key == owner:
            return
        taken = {each.name.lower() for each in self._inputs if each.place == place}
        taken |= set(URL.build(query_string=self._path.fixed_query.lower()).query)
        taken.discard(owner.lower())
        stem = key.partition("[")[0]
        if taken & {key.lower(), stem.lower()} or RESERVED_NAME.fullmatch(stem):
            raise ToolError(f"Not sent: a member of {owner} has the name of another parameter.")

    def _content(self, body: Body, values: Values) -> tuple[str, bytes | aiohttp.Payload] | None:
        """The body's media type and data."""
        whole = [value for each, value in values if each.place == WHOLE_BODY]
        fields = {each.name: value for each, value in values if each.place == FIELD}
        has_fields = not any(each.place == WHOLE_BODY for each in self._inputs)
        is_expected = body.required or self._operation.method in ("POST", "PUT", "PATCH")
        if not (whole or fields or (has_fields and is_expected)):
            return None
        value = whole[0] if whole else fields
        if body.kind == "json":
            media_type = "application/json" if "*" in body.media_type else body.media_type
            return media_type, dumps(value)
        if body.kind == "text":
            media_type = body.media_type.partition(";")[0].replace("*", "plain")
            return f"{media_type}; charset=utf-8", str(value or "").encode()
        if body.kind == "form":
            pairs = [
                f"{percent_encoded(key)}={percent_encoded(text)}"
                for key, text in self._form_fields(body, value)
            ]
            return body.media_type.partition(";")[0], "&".join(pairs).encode()
        parts = aiohttp.MultipartWriter("form-data")
        for key, text, part_type in self._parts(body, value):
            if not (key.isprintable() and is_header("content-type", part_type)):
                raise ToolError("Not sent: a field's name holds a control character.")
            part = parts.append(text, {"content-type": part_type} if part_type else None)
            part.set_content_disposition("form-data", name=key)
        return parts.content_type, parts

    def _parts(self, body: Body, fields: Mapping[str, Any]) -> Iterator[tuple[str, str, str]]:
        """Each part's name, text and media type. An array's items are parts of one name."""
        for name, value in fields.items():
            if name in body.styles:  # which take the place of a content type
                yield from ((*pair, "") for pair in self._form_fields(body, {name: value}))
                continue
            for item in value if isinstance(value, list) else [value]:
                is_nested = isinstance(item, dict | list)
                part_type = body.part_types.get(name, "application/json" if is_nested else "")
                if item is not None and (is_nested or "json" in part_type):
                    yield name, to_text(item), part_type
                else:
                    yield from (
                        (*pair, part_type) for pair in self._form_fields(body, {name: item})
                    )

    def _form_fields(self, body: Body, fields: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
        for name, value in fields.items():
            default = Style("json", explode=False) if isinstance(value, dict) else Style()
            for key, text in as_pairs(name, value, body.styles.get(name, default), str):
                self._check_key(key, name, FIELD)
                yield key, text


def _header_values(values: Values) -> dict[str, str]:
    headers = {}
    for each, value in values:
        if each.place == "header" and value is not None:
            text = as_text(each.name, value, each.style, str)
            if not is_header(each.name, text):
                raise ToolError(f"Not sent: {each.name} holds a character that a header cannot.")
            headers[each.name.lower()] = text
    return headers
