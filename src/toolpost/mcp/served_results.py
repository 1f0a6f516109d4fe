"""What an MCP client of ours is told of its call."""

from urllib.parse import quote

from mcp import types

from toolpost.basics.json_text import Json, loads
from toolpost.basics.messages import Attachment, File, inline_data
from toolpost.machine.calls.record import timestamp
from toolpost.machine.calls.transitions import PENDING, CallState
from toolpost.machine.history.conversation import LoadedRun
from toolpost.machine.state import result_of
from toolpost.protocols.documents import encoded

_AGAIN = "Call again with the same arguments later."


def error(text: str) -> types.CallToolResult:
    return types.CallToolResult(content=[types.TextContent(text=text)], is_error=True)


def standing(loaded: LoadedRun, console_url: str | None) -> str:
    """Of a call that has no outcome yet: who must act, and where."""
    run = loaded.run
    if run.ended:
        return f"Not run yet: {run.ended.reason}"
    call = next((each for each in run.open_calls if each.status in PENDING), run.first_call)
    link = f" {console_url}/calls/{call.id}" if console_url else ""
    if call.status == "in_doubt":
        words = f"The outcome of {call.id} is unknown, and a person must settle it."
        return f"{words} Do not try another way.{link}"
    if call.status == "deferred":
        return f"{call.id} was started, and its outcome will come later. {_AGAIN}"
    if call.halted_at is not None:
        return f"Not run yet: {call.tool} is switched off for now. {_AGAIN}"
    who = f"someone with the scope {' or '.join(call.deciders)}" if call.approver else "a person"
    return f"Not run yet: {call.id} is pending the approval of {who}. {_AGAIN}{link}"


def result_of_call(call: CallState, asked: float) -> types.CallToolResult:
    """`asked` is when this request came. Asking again can find a call that ended before that."""
    attachments = list(map(_block, call.attachments))
    if call.original and call.status == "done" and not call.edit:
        result = _as_it_came(loads(call.original), attachments)
    else:
        text = result_of(call).text
        texts = [types.TextContent(text=text)] if text or not attachments else []
        result = types.CallToolResult(
            content=[*texts, *attachments], is_error=call.status != "done"
        )
    if call.status == "failed" and call.finished and call.finished < asked:
        words = f"That was your earlier request, at {timestamp(call.asked)}. Call again to retry."
        result.content.append(types.TextContent(text=words))
    if call.status == "done" and call.finished and call.finished < asked:
        words = (
            f"This is the result of your earlier request, at {timestamp(call.asked)}. "
            "Nothing was run now. To do it a second time, call again."
        )
        result.content.append(types.TextContent(text=words))
    return result


def _as_it_came(original: Json, attachments: list[types.ContentBlock]) -> types.CallToolResult:
    """If some attachments were left out for their size, the rest cannot be placed, and go last."""
    blocks, unplaced = original["content"], iter(attachments)
    if blocks.count(None) == len(attachments):
        blocks = [block or next(unplaced) for block in blocks]
    content = [*filter(None, blocks), *unplaced]
    return types.CallToolResult.model_validate(original | {"content": content})


def _block(attachment: Attachment) -> types.ContentBlock:
    if isinstance(attachment, File):
        resource = types.BlobResourceContents(
            uri=f"file:///{quote(attachment.name or 'file')}",
            mime_type=attachment.media_type,
            blob=encoded(attachment),
        )
        return types.EmbeddedResource(resource=resource)
    if inline := inline_data(attachment):
        return types.ImageContent(mime_type=inline[0], data=inline[1])
    return types.TextContent(text=attachment.url)
