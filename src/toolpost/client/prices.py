"""What tokens cost."""

import threading
from dataclasses import dataclass
from decimal import Decimal

from toolpost.basics.errors import UsageError
from toolpost.basics.messages import NO_USAGE, Usage
from toolpost.basics.money import Amount, amount
from toolpost.system.threads import workers

_table_loaded = threading.Event()


@dataclass(frozen=True)
class Price:
    """The price of a million tokens. Cache reads and writes cost as other input unless given."""

    input: Amount
    output: Amount
    cache_read: Amount | None = None
    cache_write: Amount | None = None
    currency: str = "USD"

    def __post_init__(self) -> None:
        for name in ("input", "output", "cache_read", "cache_write"):
            value = getattr(self, name)
            cached = value is None and name.startswith("cache")
            object.__setattr__(self, name, self.input if cached else amount(value, f"Price.{name}"))
        if not (isinstance(self.currency, str) and self.currency.strip().isalpha()):
            raise UsageError(
                f"Price.currency must be a code such as USD or CNY, not {self.currency!r}."
            )
        object.__setattr__(self, "currency", self.currency.strip().upper())


def at_price(price: Price, usage: Usage) -> Decimal | None:
    if not any((price.input, price.output, price.cache_read, price.cache_write)):
        return Decimal(0)
    if usage.input_tokens is None or usage.output_tokens is None:
        return None
    fresh = max(0, usage.input_tokens - usage.cache_read_tokens - usage.cache_write_tokens)
    # Anthropic bills five minutes at 1.25 times the input price, and an hour at twice.
    hour_rate = Decimal(price.cache_write or 0)
    if price.cache_write != price.input:
        hour_rate *= Decimal("1.6")
    items = [
        (fresh, price.input),
        (usage.output_tokens + usage.unlisted_tokens, price.output),
        (usage.cache_read_tokens, price.cache_read),
        (usage.cache_write_tokens - usage.cache_write_1h_tokens, price.cache_write),
        (usage.cache_write_1h_tokens, hour_rate),
    ]
    return sum((tokens * Decimal(rate or 0) for tokens, rate in items), Decimal(0)) / 10**6


async def load_list_prices() -> None:
    """They are a large table, so that is done in a thread."""
    if not _table_loaded.is_set():
        await workers.run(list_price, "openai", "gpt-5", NO_USAGE)


async def at_list_price(provider: str, model: str, usage: Usage) -> Decimal | None:
    """In US dollars."""
    await load_list_prices()
    return list_price(provider, model, usage)


def list_price(provider: str, model: str, usage: Usage) -> Decimal | None:
    import genai_prices

    if usage.total_tokens is None:
        return None
    counts = genai_prices.Usage(
        input_tokens=usage.input_tokens,
        output_tokens=(usage.output_tokens or 0) + usage.unlisted_tokens,
        cache_read_tokens=usage.cache_read_tokens,
        cache_write_tokens=usage.cache_write_tokens,
        cache_write_1h_tokens=usage.cache_write_1h_tokens,
    )
    tier = {"service_tier": usage.tier, "speed": usage.tier} if usage.tier else None
    try:
        price = genai_prices.calc_price(counts, model, provider_id=provider, price_context=tier)
        return price.total_price
    except (LookupError, ValueError):
        return None
    finally:
        _table_loaded.set()
