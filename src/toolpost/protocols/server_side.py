"""The server side of each protocol, by name."""

from toolpost.basics.json_text import Json
from toolpost.basics.messages import ProtocolName
from toolpost.protocols.chat.decode_request import ChatRequest, ResponsesBodyRequest
from toolpost.protocols.chat.encode_reply import ChatReplyEncoder
from toolpost.protocols.chat.mixed_requests import is_responses_body
from toolpost.protocols.decode_reply import MISSHAPEN
from toolpost.protocols.decode_request import Request
from toolpost.protocols.encode_reply import ReplyEncoder
from toolpost.protocols.history_repair import RequestError
from toolpost.protocols.messages.decode_request import MessagesRequest
from toolpost.protocols.messages.encode_reply import MessagesReplyEncoder
from toolpost.protocols.responses.decode_request import ResponsesRequest
from toolpost.protocols.responses.encode_reply import ResponsesReplyEncoder

_REQUESTS: dict[ProtocolName, type[Request]] = {
    "chat": ChatRequest,
    "messages": MessagesRequest,
    "responses": ResponsesRequest,
}
WRITERS: dict[ProtocolName, type[ReplyEncoder]] = {
    "chat": ChatReplyEncoder,
    "messages": MessagesReplyEncoder,
    "responses": ResponsesReplyEncoder,
}


def request_type(protocol: ProtocolName, body: Json) -> type[Request]:
    if protocol == "chat" and is_responses_body(body):
        return ResponsesBodyRequest
    return _REQUESTS[protocol]


def accept(protocol: ProtocolName, body: Json) -> Request:
    try:
        request = request_type(protocol, body)(body)
        request.close()
    except MISSHAPEN:
        raise RequestError(f"The request is not a well-formed {protocol} request.") from None
    return request
