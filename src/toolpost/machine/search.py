"""What a search can match. It reads masked views alone, so it never matches a masked value."""

import re
import unicodedata
from collections.abc import Iterable, Iterator

from toolpost.basics.redact import MASK
from toolpost.basics.text import UNSPACED
from toolpost.machine import views
from toolpost.machine.calls.record import arguments_of, result_of
from toolpost.machine.calls.transitions import CallState
from toolpost.machine.history.conversation import LoadedRun

SEARCHED_LENGTH = 2000  # characters of each prompt, and of each call

_LONGEST_WORD = 40
# In scripts that are written with no spaces, each character is a word.
_WORD = re.compile(rf"[{UNSPACED}]|\d+|[^\W\d_{UNSPACED}]+")
_IDLE_ZEROS = re.compile(
    r"(?<=\d)\.0{1,2}(?![\d.]\d|\d)|(?<=\d\.\d)0(?![\d.]\d|\d)"
)  # 49.00, 49.90


def words_in(text: str) -> list[str]:
    """Letters and digits are parted, so that 1001 finds A1001. Case and width are ignored."""
    plain = _IDLE_ZEROS.sub("", unicodedata.normalize("NFKC", text).casefold())
    return [word[:_LONGEST_WORD] for word in _WORD.findall(plain)]


def text_of_calls(loaded: LoadedRun, calls: Iterable[CallState]) -> str:
    """The person who asked, their prompt, and these calls of their run."""
    run = loaded.run
    prompt = loaded.masker.known(run.prompt.text)
    texts = [run.opened.principal, prompt, *(_text_of_call(loaded, call) for call in calls)]
    return "\n".join(text.replace(MASK, " ")[:SEARCHED_LENGTH] for text in texts)


def text_of_run(loaded: LoadedRun) -> str:
    return text_of_calls(loaded, loaded.run.calls.values())


def matches(query: str, text: str) -> bool:
    """Whether the text holds every term of the query, each with its words in order."""
    spaced = _spaced(text)
    return all(_spaced(term) in spaced for term in query.split() if words_in(term))


def _spaced(text: str) -> str:
    return f" {' '.join(words_in(text))} "


def _text_of_call(loaded: LoadedRun, call: CallState) -> str:
    summary = call.hold and views.text_of(loaded, call.hold.request.summary)
    texts = [call.tool, summary or "", *_values_in(arguments_of(loaded, call))]
    if call.has_effect and call.status == "done":  # its result often holds a reference
        texts.append(result_of(loaded, call) or "")
    return "\n".join(texts)


def _values_in(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _values_in(item)
    elif value is not None:
        yield str(value)
