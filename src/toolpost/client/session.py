"""One conversation's requests to one model."""

import re
from collections.abc import Callable, Sequence

from toolpost.basics.credentials import long_enough
from toolpost.basics.json_text import dumps, to_text
from toolpost.basics.messages import NO_USAGE, UNKNOWN_USAGE, Message, Options, Reply, size_of
from toolpost.basics.text import estimate_tokens
from toolpost.client import http, ollama
from toolpost.client.endpoint import without_secrets
from toolpost.client.model import Model
from toolpost.protocols.client_side import PROTOCOLS
from toolpost.protocols.decode_reply import Piece
from toolpost.protocols.downgrades import HARMLESS, find_downgrade
from toolpost.protocols.errors import HTML_PAGE, ProviderError

_ADVICE = [
    (r"max_completion_tokens.{0,40}instead", 'Pass max_tokens_field="max_completion_tokens".'),
    (r"max_completion_tokens", 'Pass max_tokens_field="max_tokens".'),
    (r"/v1/responses", 'Pass protocol="responses".'),
    (r"variant `file`|(type|value): '?file\b", "This model may not read documents."),
    (r"tool_choice", "This model may refuse a forced tool_choice: leave it out."),
    (
        r"reasoning_content",
        'Set reasoning_field: "reasoning_content" always sends it, and "" never does.',
    ),
]


class ModelSession:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.spent = NO_USAGE  # by the latest request, even if it failed
        self.streamed = False  # whether the latest reply came as a stream
        self._protocol = PROTOCOLS[model.protocol]
        self._encoder = self._protocol.encoder(model.endpoint.dialect)
        self._proxies = model.endpoint.proxies()
        self._key = ""  # of the latest request

    async def ask(
        self, messages: Sequence[Message], options: Options, show: Callable[[list[Piece]], None]
    ) -> Reply:
        """One reply. Between requests, `messages` may only grow.

        If the endpoint refuses cache marks or a late system message, it is asked again without.
        """
        downgraded = False
        while True:
            try:
                reply = await self._request(messages, options, show)
            except ProviderError as error:
                downgrade = find_downgrade(error, self._encoder, options, HARMLESS)
                if downgrade is None or error.body is None:
                    raise
                self._encoder, downgraded = self._protocol.encoder(downgrade.dialect), True
                continue
            if downgraded:
                self.model.endpoint.dialect = self._encoder.dialect
            return reply

    async def _request(
        self, messages: Sequence[Message], options: Options, show: Callable[[list[Piece]], None]
    ) -> Reply:
        model, encoder = self.model, self._encoder
        self.spent = NO_USAGE
        url, self._key = await model.endpoint.access()
        options.model, options.stream, options.parallel = (
            model.endpoint.wire_name,
            model.stream,
            model.parallel_tool_calls,
        )
        encoder.expect(options)
        for message in messages[encoder.length :]:
            encoder.add(message)
        encoder.settle()
        options.max_tokens = options.max_tokens or model.max_tokens
        body = encoder.body(options) | model.extra_body
        caps = [
            body.get(name) for name in ("max_tokens", "max_completion_tokens", "max_output_tokens")
        ]
        reader = self._protocol.reader(
            model.endpoint.dialect.origin, next((cap for cap in caps if isinstance(cap, int)), None)
        )
        headers = model.endpoint.headers(self._key)
        if ollama.serves(model.endpoint):
            _check_room(
                messages,
                options,
                await ollama.served_context(model.endpoint, headers, model.timeout),
            )
        self.spent = UNKNOWN_USAGE
        try:
            response = await http.send(url, headers, dumps(body), model.timeout, self._proxies)
        except ProviderError as error:
            if not (isinstance(error, http.TransportError) and error.sent):
                self.spent = NO_USAGE
            raise
        try:
            reply = await http.receive(response, reader, show)
        except ProviderError as error:
            if error.code == "interrupted":  # such a reply is whole, and is billed
                self.spent = reader.usage
            raise
        self.spent, self.streamed = reply.usage, reader.streamed
        return reply

    def explain(self, error: ProviderError) -> str:
        """What went wrong with this model, and what to do about it."""
        model = self.model
        secrets = model.endpoint.secrets() + long_enough([self._key])
        message = without_secrets(error.message.strip(), secrets)
        if error.body is None:
            return f"{model.name}: {message}"
        url = model.endpoint.url.partition("?")[0]
        advice = next(
            (
                advice
                for words, advice in _ADVICE
                if error.status < 500 and re.search(words, message)
            ),
            "",
        )
        if error.status in (401, 403):
            advice = f"Check {next(iter(model.endpoint.key_variables), 'api_key')}."
        elif error.status < 400 or error.status in (404, 405) or error.code == HTML_PAGE:
            advice = f"Check base_url, protocol and the model's name: the request went to {url}."
        return (
            f"{model.name} answered HTTP {error.status}: {message or 'no message'} {advice}".strip()
        )


def _check_room(messages: Sequence[Message], options: Options, context: int | None) -> None:
    """Raises as a provider would. A fifth is left for the reply, and for the estimate's error."""
    size = size_of(messages) + estimate_tokens(to_text(options.tools))
    if context is not None and size > context * 0.8:
        raise ProviderError(
            f"The prompt of about {size} tokens is too long for the context length of {context} "
            "that Ollama serves. OLLAMA_CONTEXT_LENGTH raises that.",
            400,
            "context_length_exceeded",
        )
