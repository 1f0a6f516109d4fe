"""What to send instead, when an endpoint refuses a part of a request that it can do without.

Models change faster than any table of them, and resellers rename them, so the refusal's own words
decide. Each rule applies only if the request held what the refusal names.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from msgspec.structs import replace

from toolpost.basics.messages import Options
from toolpost.protocols.encode_request import Dialect, RequestEncoder
from toolpost.protocols.error_patterns import any_of
from toolpost.protocols.errors import ProviderError

_UNSUPPORTED = any_of(
    r"unsupported|unrecogni[sz]ed|unknown|unexpected|deprecated|不支持",
    r"(not|n't) (be |currently )?(support|allow|permit|accept|available)",
    r"only .{0,40}(allow|support)|may only be|cannot both",
)
_CACHE = any_of(
    r"cache_control|cachePoint|prompt caching",
    r"\b(system|content)\b.{0,60}(valid string|be a string|expected a? ?string|of type string)",
)
_LATE_SYSTEM = any_of(
    r"system (message|role|prompt|instruction)s?.{0,60}(beginning|first|start)",
    r"(first|beginning).{0,40}system (message|role)",
    r"(one|multiple) system message",
    r"roles must alternate",
    r"unexpected (message )?role|after role",
    r"role\W+(system|developer)\W+(is )?not",
)
_DOCUMENT = any_of(
    r"\bpdf|\bdocument(_url|s)?\b|\b(input_)?files?\b", r"file_(data|url)|content.{0,8}type"
)
_IMAGE = any_of(r"image|vision|multi-?modal")
_EFFORT = any_of(r"effort|\breasoning\b|does not support thinking|output_config")
_STRICT = any_of(r"\bstrict\b|invalid schema for|schema is too complex|grammar is too large")
_CAP = any_of(r"max_?(completion_?|output_?|new_?)?tokens|maximum (output )?tokens")
_TOO_LARGE = any_of(r"too (large|high|big)|invalid|exceed|range|非法")

_NEAREST_EFFORT = {"ultra": "max", "max": "xhigh", "xhigh": "high", "minimal": "low"}
_USUAL_CAPS = (8192, 4096)
_LEAST_CAP = 1000
_NUMBER = re.compile(r"(?<![\w.-])[0-9]{4,7}(?![\w-])")
_WINDOW = re.compile(r"context (?:length|window)(?: is| of)? (\d{4,8})|\d > (\d{4,8})")
_TOTAL = re.compile(r"requested (?:about |a total of )?(\d{4,8}) tokens")


class Downgrade(NamedTuple):
    dialect: Dialect
    lasting: bool = True  # whether it says something of the model, and not of this request alone


class Refusal(NamedTuple):
    error: ProviderError
    encoder: RequestEncoder
    options: Options  # as they were sent

    def says(self, wording: re.Pattern[str]) -> bool:
        return bool(wording.search(self.error.words))

    def changing(self, lasting: bool = True, **members: Any) -> Downgrade:
        return Downgrade(replace(self.encoder.dialect, **members), lasting)

    def without(self, name: str, lasting: bool = True) -> Downgrade:
        return self.changing(lasting, refused=self.encoder.dialect.refused | {name})


Rule = Callable[[Refusal], Downgrade | None]


def _cache(refusal: Refusal) -> Downgrade | None:
    held = refusal.encoder.held
    if "cache_control" in held and refusal.says(_CACHE):
        return refusal.changing(lasting="own_marks" not in held, cache=False)
    return None


def _late_system(refusal: Refusal) -> Downgrade | None:
    undecided = refusal.encoder.dialect.inline_system is None
    if undecided and "late_system" in refusal.encoder.held and refusal.says(_LATE_SYSTEM):
        return refusal.changing(inline_system="user")
    return None


def _sampling(refusal: Refusal) -> Downgrade | None:
    for name in ("top_p", "temperature"):
        was_sent = getattr(refusal.options, name) is not None
        if was_sent and name in refusal.error.words and refusal.says(_UNSUPPORTED):
            return refusal.without(name)
    return None


def _effort(refusal: Refusal) -> Downgrade | None:
    effort, words = refusal.options.effort, refusal.error.words
    # A model that reasons with tools only on Responses is better moved there than made to do less.
    if not effort or not refusal.says(_EFFORT) or "/v1/responses" in words:
        return None
    if refusal.error.stale_reasoning:
        return None
    names_levels = re.search(rf"\b({re.escape(effort)}|low|medium|high)\b", words)
    return refusal.without(f"effort={effort}" if names_levels else "reasoning_effort")


def _cap_field(refusal: Refusal) -> Downgrade | None:
    field = refusal.encoder.dialect.max_tokens_field
    if field == "max_tokens" and re.search(r"max_completion_tokens\W+instead", refusal.error.words):
        return refusal.changing(max_tokens_field="max_completion_tokens")
    return None


def _cap(refusal: Refusal) -> Downgrade | None:
    cap, message = refusal.encoder.cap(refusal.options), refusal.error.message
    if not cap or not refusal.says(_CAP):
        return None
    stated = [number for number in map(int, _NUMBER.findall(message)) if _LEAST_CAP <= number < cap]
    if stated:
        return refusal.changing(most_tokens=max(stated) - ("exclusive" in message))
    usual = next((number for number in _USUAL_CAPS if number < cap), None)
    if usual and refusal.says(_TOO_LARGE):
        return refusal.changing(most_tokens=usual)
    return None


def _room(refusal: Refusal) -> Downgrade | None:
    """The prompt fits the window, but not together with the output that was asked for."""
    cap, message = refusal.encoder.cap(refusal.options), refusal.error.message
    if not cap or not re.search(rf"\b{cap}\b", message):
        return None
    room = cap // 2
    window, total = _WINDOW.search(message), _TOTAL.search(message)
    if window and total:
        room = int(window[1] or window[2]) - (int(total[1]) - cap)
    if _LEAST_CAP <= room < cap:
        return refusal.changing(lasting=False, most_tokens=room)
    return None


def _attachments(refusal: Refusal) -> Downgrade | None:
    """A history keeps its attachments, so one that is refused would fail every later turn too.

    Servers that read no documents say so in any words at all, so only a try without them tells.
    """
    held = refusal.encoder.held
    names_images = "images" in held and refusal.says(_IMAGE)
    names_documents = refusal.says(_DOCUMENT)
    blames_request = refusal.error.status in (400, 415, 422)
    if "documents" in held and (names_documents or (blames_request and not names_images)):
        return refusal.without("documents", lasting=False)  # the next one may be readable
    if names_images:
        return refusal.without("images", lasting=False)
    return None


def _strict(refusal: Refusal) -> Downgrade | None:
    options = refusal.options
    was_sent = any(tool.strict for tool in options.tools) or (
        options.format and options.format.strict
    )
    if was_sent and refusal.says(_STRICT):
        return refusal.without("strict", lasting=False)
    return None


# These change nothing that the model reads or may do.
HARMLESS: tuple[Rule, ...] = (_cache, _late_system)
# These are for the gateway, which names each change to its client.
ALL: tuple[Rule, ...] = (*HARMLESS, _sampling, _cap_field, _cap, _effort, _strict, _attachments)


def find_downgrade(
    error: ProviderError, encoder: RequestEncoder, options: Options, rules: tuple[Rule, ...]
) -> Downgrade | None:
    """A dialect under which the refused request may pass."""
    refusal = Refusal(error, encoder, options)
    # llama.cpp reports what its chat template refuses as a 500, and OpenRouter a modality as 404.
    is_refusal = error.status in (400, 404, 415, 422, 500)
    if not is_refusal or error.blocked or error.empty_account or error.passing:
        return None
    if error.overflow:
        return _room(refusal) if _cap in rules else None
    for rule in rules:
        downgrade = rule(refusal)
        if downgrade and downgrade.dialect != refusal.encoder.dialect:
            return downgrade
    return None


def apply_downgrades(options: Options, dialect: Dialect) -> tuple[Options, set[str]]:
    """The options that the endpoint takes, and the names of those that had to change."""
    fit, refused = replace(options), dialect.refused
    if "temperature" in refused:
        fit.temperature = None
    if "top_p" in refused:
        fit.top_p = None
    if "reasoning_effort" in refused:
        fit.effort = None
    while fit.effort and f"effort={fit.effort}" in refused:
        fit.effort = _NEAREST_EFFORT.get(fit.effort)
    if "strict" in refused:
        fit.tools = [replace(tool, strict=False) for tool in fit.tools]
        if fit.format and fit.format.strict:
            fit.format = replace(fit.format, strict=False)
    if dialect.most_tokens:
        fit.max_tokens = min(fit.max_tokens or dialect.most_tokens, dialect.most_tokens)
    changes = {
        "temperature": fit.temperature != options.temperature,
        "top_p": fit.top_p != options.top_p,
        "reasoning_effort": fit.effort != options.effort,
        "strict": (fit.tools, fit.format) != (options.tools, options.format),
        "max_tokens": options.max_tokens not in (None, fit.max_tokens),
    }
    return fit, {name for name, changed in changes.items() if changed}
