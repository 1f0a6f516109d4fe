"""The client side of each protocol, by name."""

from typing import NamedTuple

from toolpost.basics.messages import ProtocolName
from toolpost.protocols.chat.decode_reply import ChatReplyDecoder
from toolpost.protocols.chat.encode_request import ChatRequestEncoder
from toolpost.protocols.decode_reply import ReplyDecoder
from toolpost.protocols.encode_request import RequestEncoder
from toolpost.protocols.messages.decode_reply import MessagesReplyDecoder
from toolpost.protocols.messages.encode_request import MessagesRequestEncoder
from toolpost.protocols.responses.decode_reply import ResponsesReplyDecoder
from toolpost.protocols.responses.encode_request import ResponsesRequestEncoder


class Protocol(NamedTuple):
    path: str  # after /v1
    encoder: type[RequestEncoder]
    reader: type[ReplyDecoder]


PROTOCOLS: dict[ProtocolName, Protocol] = {
    "chat": Protocol("/chat/completions", ChatRequestEncoder, ChatReplyDecoder),
    "messages": Protocol("/messages", MessagesRequestEncoder, MessagesReplyDecoder),
    "responses": Protocol("/responses", ResponsesRequestEncoder, ResponsesReplyDecoder),
}
