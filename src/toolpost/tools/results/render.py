"""Turning what a tool returned into what the model is sent."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from os.path import commonprefix
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from toolpost.basics.json_text import dumps, fix_surrogates
from toolpost.basics.messages import Attachment, Image
from toolpost.basics.redact import Masker
from toolpost.basics.text import cut_to_bytes, size_in_bytes, with_cut_notice
from toolpost.tools.results.return_types import by_attributes
from toolpost.tools.results.to_json import (
    LEFT_OUT,
    Converter,
    as_json_like,
    columns_of,
    dump_with_bytes,
    map_parts,
)

MAX_ATTACHMENT_BYTES = 20 * 2**20

_MARGIN = 32_768  # characters: longer than any credential that is known by its shape
_ROWS_AT_ONCE = 1000


def render(
    value: object,
    returns: TypeAdapter[Any] | None = None,
    *,
    limit: int | None = None,
    mask: Masker | None = None,
    reveal: Collection[str] = frozenset(),
) -> tuple[str, tuple[Attachment, ...]]:
    """The result's text, and its images and files.

    `render(value, returns, limit=limits.result_bytes, mask=masker, reveal=fields)` gives text that
    is masked, cut to `limit` bytes and ready to journal. Little more than `limit` is ever copied.
    A limit needs a mask, since a secret that was cut in half could no longer be recognised.

    Raises if the value is not JSON-like, or does not fit the declared model.
    """
    if mask is None:
        if limit is not None:
            raise TypeError("A result is masked before it is cut, so limit needs mask.")
        text, attachments = _text_and_attachments(value, returns, Converter(None))
        return fix_surrogates(text), attachments
    if limit is None:
        text, attachments = render(value, returns)
        return mask(text, reveal), attachments

    # The first margin makes up for what masking removes. The second completes a secret at its end.
    shown = limit + _MARGIN
    read = shown + _MARGIN + max(map(len, mask.spellings), default=0)
    converter = Converter(read)
    text, attachments = _text_and_attachments(value, returns, converter)
    if len(text) <= read and not converter.is_full:
        return cut_to_bytes(mask(fix_surrogates(text), reveal), limit), attachments
    # Where masking more of the text gives something else, the shorter one ends inside a secret.
    maskings = [mask(fix_surrogates(text[:end]), reveal) for end in (shown, read)]
    start = commonprefix(maskings)  # noqa: RUF071 (characters are what is meant)
    size = f"more than {read}" if converter.is_full else str(size_in_bytes(text))
    return with_cut_notice(start, limit, size), attachments


def _text_and_attachments(
    value: object, returns: TypeAdapter[Any] | None, converter: Converter
) -> tuple[str, tuple[Attachment, ...]]:
    items = value if isinstance(value, list | tuple) else [value]
    attachments = tuple([item for item in items if isinstance(item, Attachment)])
    if not attachments:
        return _text(value, returns, converter), ()
    texts = []
    for item in items:
        if converter.is_full:
            break
        if isinstance(item, str):
            texts.append(converter.convert(item))
        elif not isinstance(item, Attachment):
            texts.append(_text(item, returns, converter))
    if sum(map(_size_as_sent, attachments)) > MAX_ATTACHMENT_BYTES:
        kind = "images" if all(isinstance(each, Image) for each in attachments) else "files"
        texts.append(f"[{kind} left out: they are larger than {MAX_ATTACHMENT_BYTES >> 20} MiB]")
        attachments = ()
    return "\n".join(texts), attachments


def _size_as_sent(attachment: Attachment) -> int:
    if isinstance(attachment, Image):
        return len(attachment.url)
    return len(attachment.data) * 4 // 3  # in base64


def _text(value: object, returns: TypeAdapter[Any] | None, converter: Converter) -> str:
    if returns is not None:
        value = _declared(value, returns)
    if isinstance(value, str):
        return value
    converted = converter.convert(value)
    if isinstance(converted, str) and converted.startswith(LEFT_OUT):  # there is nothing else
        raise TypeError(f"A value of the type {type(value).__name__} is not JSON-like.")
    return dumps(converted).decode()


def _declared(value: object, returns: TypeAdapter[Any]) -> Any:
    """The declared fields alone. A long list of rows is filtered only as far as it is read."""
    is_plain_list = returns.core_schema.keys() <= {"type", "items_schema"}
    if is_plain_list and isinstance(value, list) and len(value) > _ROWS_AT_ONCE:
        return _filtered_in_batches(value, returns)
    return _filtered(value, returns)


def _filtered_in_batches(rows: list[Any], returns: TypeAdapter[Any]) -> Iterator[Any]:
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        yield from _filtered(rows[start : start + _ROWS_AT_ONCE], returns)


def _filtered(value: object, returns: TypeAdapter[Any]) -> Any:
    def dump(valid: object) -> Any:
        return returns.dump_python(valid, mode="json", warnings="error", fallback=as_json_like)

    return dump_with_bytes(map_parts(_validated(value, returns), _without_extras), dump)


def _validated(value: object, returns: TypeAdapter[Any]) -> Any:
    """Rows are read by their columns' names, unless the declared type wants them as they are."""
    if isinstance(value, Iterator):
        value = list(value)

    def by_name(item: Any) -> Any:
        if isinstance(item, memoryview):
            return bytes(item)
        if hasattr(type(item), "tolist") and columns_of(item) is None:
            return item.tolist()
        if isinstance(item, dict) or (columns := columns_of(item)) is None:
            return item
        return dict(columns)

    def validate(given: object) -> Any:
        return returns.validate_python(given, from_attributes=True, extra="ignore", by_name=True)

    named = map_parts(value, by_name, into_records=False)
    with suppress(ValidationError):
        return validate(named)
    with suppress(ValidationError):
        return validate(value)
    return validate(by_attributes(named, returns))


def _without_extras(value: Any) -> Any:
    """Validation leaves a model that is already built as it is, with any undeclared fields."""
    if isinstance(value, BaseModel) and value.model_extra:
        value.model_extra.clear()
    return value
