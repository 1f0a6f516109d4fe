"""A model, and where and how to reach it."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Any, Literal

from toolpost.basics.errors import UsageError
from toolpost.basics.json_text import dumps
from toolpost.basics.messages import ProtocolName, Usage
from toolpost.client.endpoint import Endpoint, KeyFunction
from toolpost.client.presets import FREE, PRESETS
from toolpost.client.prices import Price, at_list_price, at_price
from toolpost.protocols.client_side import PROTOCOLS
from toolpost.protocols.prompt_caching import has_mark


class Model:
    """`"provider/name"` names a preset. With `base_url` and `protocol`, the name is sent as it is.

    `api_key` may be a function, plain or async, which is called for each request.
    With `coerce`, a string argument is read as JSON where the tool's schema allows no string.
    With `cache`, requests ask for prompt caching where it must be asked for.
    """

    def __init__(
        self,
        name: str,
        *,
        protocol: ProtocolName | None = None,
        base_url: str | None = None,
        api_key: str | KeyFunction | None = None,
        stream: bool = True,
        retries: int = 2,
        max_tokens: int | None = None,
        price: Price | Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        extra_body: Mapping[str, Any] | None = None,
        timeout: float | None = None,
        parallel_tool_calls: bool | None = None,
        max_tokens_field: Literal["max_tokens", "max_completion_tokens"] | None = None,
        reasoning_field: str | None = None,
        coerce: bool = False,
        cache: bool = True,
    ) -> None:
        if protocol not in (None, *PROTOCOLS):
            raise UsageError(f"protocol must be chat, messages or responses, not {protocol!r}.")
        if (
            retries < 0
            or (max_tokens is not None and max_tokens < 1)
            or (timeout is not None and timeout <= 0)
        ):
            raise UsageError(
                "retries must not be negative, and max_tokens and timeout must be above 0."
            )
        if not (api_key is None or isinstance(api_key, str) or callable(api_key)):
            raise UsageError("api_key must be text, or a function that returns the key.")
        self.name = name
        provider, wire_name = _identify(name, base_url, protocol)
        self.endpoint = Endpoint(
            provider,
            wire_name,
            protocol=protocol,
            base_url=base_url,
            api_key=api_key,
            headers=headers,
            max_tokens_field=max_tokens_field,
            reasoning_field=reasoning_field,
            cache=cache and not has_mark(dict(extra_body or {})),  # the caller's own marks stand
        )
        self.protocol = self.endpoint.protocol
        self.base_url = self.endpoint.base_url
        self.coerce = coerce
        self.stream = stream
        self.retries = retries
        self.max_tokens = max_tokens
        self.parallel_tool_calls = parallel_tool_calls
        self.timeout = timeout or (120 if stream else 600)
        self.price = Price(**price) if isinstance(price, Mapping) else price
        if self.price is None and provider in FREE:
            self.price = Price(0, 0)
        self.extra_body = dict(extra_body or {})
        try:
            dumps(self.extra_body)
        except TypeError as error:
            raise UsageError(f"extra_body must hold JSON values: {error}.") from None

    def __repr__(self) -> str:
        return f"Model({self.name!r}, protocol={self.protocol!r})"


def _identify(name: str, base_url: str | None, protocol: str | None) -> tuple[str | None, str]:
    """The preset's name, if the model's name has one, and the name on the wire."""
    if not isinstance(name, str) or not name.isprintable() or not name.strip():
        raise UsageError(
            f"A model's name must be text such as 'deepseek/deepseek-v4-pro', not {name!r}."
        )
    provider, _, rest = name.partition("/")
    if provider in PRESETS and rest and not (base_url and protocol):
        return provider, rest
    if not base_url:
        raise UsageError(
            f"The model {name!r} names no provider. Write provider/name with one of "
            f"{', '.join(PRESETS)}; or give base_url and protocol."
        )
    return None, name


async def cost_of(model: Model, usage: Usage) -> Decimal | None:
    endpoint = model.endpoint
    if model.price:
        return at_price(model.price, usage)
    if endpoint.list_prices:
        return await at_list_price(endpoint.list_prices, endpoint.wire_name, usage)
    return None
