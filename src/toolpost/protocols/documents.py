"""Documents on the wire. All three protocols take a PDF, and every model reads plain text."""

import base64
import mimetypes
import re

from toolpost.basics.messages import Attachment, File, Image, Text
from toolpost.protocols.history_repair import RequestError

PDF = "application/pdf"
LINK = "message/external-body"  # MIME's type for a document by reference: its data is the URL

_TEXT_TYPE = re.compile(r"text/.*|.*[/+-](json|ndjson|xml|yaml|toml|csv|sql|javascript)")
_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")


def media_type(file: File) -> str:
    """Without parameters such as a charset."""
    return file.media_type.partition(";")[0].strip().lower()


def encoded(file: File) -> str:
    return base64.b64encode(file.data).decode()


def data_url(file: File) -> str:
    return f"data:{media_type(file)};base64,{encoded(file)}"


def file_name(file: File) -> str:
    """OpenAI refuses a file with no name, and tells its type by the ending."""
    name = file.name or "document"
    ending = mimetypes.guess_extension(media_type(file)) or ""
    return name if name.lower().endswith(ending) else name + ending


def linked(url: str, name: str | None) -> File:
    return File(url.encode(errors="replace"), LINK, name)


def link_of(file: File) -> str | None:
    return file.data.decode(errors="replace") if file.media_type == LINK else None


def decoded(data: str, kind: str | None, name: str | None) -> File:
    """A client's document: a data: URL or bare base64. OpenRouter's clients put a link here too."""
    if data.startswith(("https://", "http://")):
        return linked(data, name)
    if data.startswith("data:"):
        header, _, data = data.partition(",")
        kind = header.removeprefix("data:").removesuffix(";base64")
    if not kind or "/" not in kind:
        kind = mimetypes.guess_type(name or "")[0] or PDF
    try:
        return File(base64.b64decode(data), kind, name)
    except ValueError:
        raise RequestError("A document's data is not base64.") from None


def simplest(attachment: Attachment) -> Text | Attachment:
    """A file of text or a picture, in the form that more models read."""
    if isinstance(attachment, Image):
        return attachment
    kind = media_type(attachment)
    if kind in _IMAGE_TYPES:
        return Image.from_bytes(attachment.data, kind)
    if not _TEXT_TYPE.fullmatch(kind):
        return attachment
    charset = re.search(r'charset="?([\w-]+)', attachment.media_type, re.IGNORECASE)
    try:
        text = attachment.data.decode(charset[1] if charset else "utf-8-sig")
    except (ValueError, LookupError):
        return _note(attachment, "is not text in UTF-8 or in the charset that its type names")
    return Text(f"{attachment.name}:\n{text}" if attachment.name else text)


def left_out(attachment: Attachment) -> Text:
    """What the model reads in place of something that it cannot be given."""
    return _note(attachment, "cannot be read by this model")


def _note(attachment: Attachment, problem: str) -> Text:
    what = "An image"
    if isinstance(attachment, File):
        what = f"The document {link_of(attachment) or file_name(attachment)}"
    return Text(f"[{what} is left out here, since it {problem}.]")
