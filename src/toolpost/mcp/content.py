"""Turning the result of an MCP tool into the text, images and files that a model can be sent."""

import base64
import binascii
from email.message import Message
from typing import Any

from mcp import types

from toolpost.basics.json_text import Json, loads, to_text
from toolpost.basics.messages import Attachment, File, Image

# The images that every provider reads, by the names that servers give them.
_IMAGES = {
    "image/png": "image/png",
    "image/jpeg": "image/jpeg",
    "image/jpg": "image/jpeg",
    "image/gif": "image/gif",
    "image/webp": "image/webp",
}
# The official SDKs wrap a value that is no object in one of these.
_WRAPPERS = (["result"], ["content"])


def read_result(result: types.CallToolResult) -> tuple[str, list[Attachment]]:
    parts = [part for block in result.content for part in _parts(block)]
    texts = [part for part in parts if isinstance(part, str) and part]
    data = result.structured_content
    if data is not None and not _is_told(data, texts):
        texts.append(to_text(data))
    return "\n".join(texts), [part for part in parts if not isinstance(part, str)]


def original_of(result: types.CallToolResult) -> Json | None:
    """What an MCP client of ours is passed, where text and then attachments would lose something.

    Attachments are journaled apart, so None stands in the place of each.
    """
    kept = [each for block in result.content for each in _as_kept(block)]
    kinds = [block and block["type"] for block in kept]
    is_plain = kinds == ["text"] * kinds.count("text") + [None] * kinds.count(None)
    if is_plain and result.structured_content is None:
        return None
    return {"content": kept, "structuredContent": result.structured_content}


def _as_kept(block: types.ContentBlock) -> list[Json | None]:
    has_text = isinstance(getattr(block, "resource", None), types.TextResourceContents)
    if has_text or isinstance(block, types.TextContent | types.ResourceLink):
        return [block.model_dump(mode="json", by_alias=True, exclude_none=True, exclude={"meta"})]
    return [
        {"type": "text", "text": part} if isinstance(part, str) else None for part in _parts(block)
    ]


def _is_told(data: Any, texts: list[str]) -> bool:
    """Whether the text already gives the structured content, as the protocol advises."""
    if not texts:
        return False
    values = [_as_value(text) for text in texts]
    if data in values:
        return True
    if isinstance(data, dict) and list(data) in _WRAPPERS:
        [wrapped] = data.values()
        return wrapped in [*texts, *values, texts, values]
    return False


def _as_value(text: str) -> Any:
    try:
        return loads(text)
    except (ValueError, RecursionError):
        return text


def _parts(block: types.ContentBlock) -> list[str | Attachment]:
    if isinstance(block, types.TextContent):
        return [block.text]
    if isinstance(block, types.ImageContent):
        return _encoded(block.data, block.mime_type)
    if isinstance(block, types.ResourceLink):
        facts = [block.uri, block.name, block.title, block.mime_type, block.description]
        return [f"[resource {', '.join(dict.fromkeys(filter(None, facts)))}]"]
    if isinstance(block, types.EmbeddedResource):
        resource = block.resource
        heading = f"[resource {resource.uri}]"
        if isinstance(resource, types.TextResourceContents):
            return [heading, resource.text]
        return [heading, *_encoded(resource.blob, resource.mime_type)]
    return [f"[{block.type} content, which cannot be shown]"]


def _encoded(text: str, declared: str | None) -> list[str | Attachment]:
    """Base64 data as an image, a PDF or text. Anything else, a provider would refuse."""
    header = Message()
    header["content-type"] = declared or "application/octet-stream"
    media_type = header.get_content_type()
    try:
        data = base64.b64decode(text)
    except (binascii.Error, ValueError):
        return [f"[{media_type} content, which is not valid base64]"]
    if data and media_type in _IMAGES:
        return [Image.from_bytes(data, _IMAGES[media_type])]
    if data and media_type == "application/pdf":
        return [File(data, media_type)]
    left_out = f"[{media_type} content of {len(data)} bytes, which cannot be shown]"
    try:
        decoded = data.decode(header.get_content_charset("utf-8-sig"))
    except (UnicodeError, LookupError):
        return [left_out]
    if not decoded or "\0" in decoded:
        return [left_out]
    return [f"[{media_type}]", decoded]
