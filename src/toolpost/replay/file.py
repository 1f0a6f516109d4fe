"""A conversation as one JSON file: its events, with stand-ins for sensitive values."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec

from toolpost.basics.errors import UsageError
from toolpost.basics.json_text import Json, Number, digest, is_json, loads
from toolpost.basics.redact import strings_in
from toolpost.journal.database.migrations import migrate
from toolpost.journal.runs.read import DAMAGE
from toolpost.machine import events as ev
from toolpost.machine.access import NO_TENANT
from toolpost.machine.privacy import Holds, members_of
from toolpost.machine.state import fold
from toolpost.machine.toolset import Toolset
from toolpost.replay.recording import Recording
from toolpost.replay.stand_ins import StandIns

FORMAT = "toolpost-conversation"
VERSION = 2  # 1 held the events of journal format 2

# The members of messages and attachments that hold no words. All others are searched.
_STRUCTURE = frozenset({"type", "role", "id", "data", "media_type"})
# What only the first provider could read, and may hold a value in a form that cannot be searched.
_PROVIDERS_OWN = ("native", "origin")
_PROVIDERS_PARTS = ("reasoning", "opaque")


class _Header(msgspec.Struct):
    format: str
    version: Annotated[int, msgspec.Meta(ge=1)]


class _Run(msgspec.Struct):
    id: str
    events: list[ev.Event]


class _File(msgspec.Struct):
    stand_ins: list[str]
    toolsets: dict[str, msgspec.Raw]
    runs: list[_Run]


# Writing


def export(recordings: Sequence[Recording]) -> str:
    """The same conversation gives the same text."""
    conversation = recordings[0].final.opened.conversation
    stand_ins = StandIns(conversation, _hidden_in_order(recordings))
    scrubber = _Scrubber(conversation, stand_ins)
    toolsets = {each.final.opened.toolset: loads(each.final.toolset.text) for each in recordings}
    content = {
        "format": FORMAT,
        "version": VERSION,
        "stand_ins": stand_ins.in_text,
        "runs": [{"id": each.final.id, "events": scrubber.events(each)} for each in recordings],
        "toolsets": toolsets,
    }
    return msgspec.json.format(ev.encode(content), indent=1) + "\n"


def _hidden_in_order(recordings: Sequence[Recording]) -> list[str]:
    """As they came, so that a value keeps its stand-in when the conversation goes on."""
    hidden = {value for recording in recordings for value in recording.hidden}
    given = [
        value
        for recording in recordings
        for call in recording.final.calls.values()
        for value in strings_in(loads(call.given))
    ]
    return list(dict.fromkeys([*filter(hidden.__contains__, given), *sorted(hidden)]))


class _Scrubber:
    def __init__(self, conversation: str, stand_ins: StandIns) -> None:
        self._stand_ins = stand_ins
        self._conversation = conversation
        self._digests: dict[str, str] = {}
        self._toolset = Toolset()

    def events(self, recording: Recording) -> list[Json]:
        run, events = recording.final, []
        self._toolset = run.toolset
        for event in (run.opened, *recording.events):
            call = run.calls[event.call] if isinstance(event, ev.CallEvent) else None
            events.append(self._record(event, call.tool if call else ""))
        return events

    def _record(self, record: msgspec.Struct, tool: str) -> Json:
        """Each member is exported as its declaration says."""
        holds, exported = members_of(type(record)), loads(ev.encode(record))
        for name in holds.keys() & exported.keys():
            value = getattr(record, name)
            match holds[name]:
                case Holds.STRUCTURE:
                    pass
                case Holds.MEMBERS if isinstance(value, ev.Values):  # today's tool makes them anew
                    exported[name] = {}
                case Holds.MEMBERS if isinstance(value, tuple):
                    exported[name] = [self._record(each, tool) for each in value]
                case Holds.MEMBERS:
                    exported[name] = self._record(value, tool)
                case Holds.KEY | Holds.DIGEST:
                    exported[name] = self._in_place_of_digest(record, value)
                case Holds.ARGUMENTS:
                    exported[name] = self._arguments(tool, value)
                case _ if isinstance(value, dict):
                    exported[name] = self._stand_ins.value(exported[name])
                case _:
                    exported[name] = self._scrubbed(exported[name])
        return dict(exported)

    def _in_place_of_digest(self, record: msgspec.Struct, value: str) -> str:
        """Equal digests stay equal. A quota's subject is one only if a hook gave it."""
        if isinstance(record, ev.QuotaCharge) and not record.label:
            return self._stand_ins.text(value)
        label = self._stand_ins.text(record.label) if isinstance(record, ev.QuotaCharge) else ""
        fresh = digest(self._conversation, len(self._digests), label)
        return self._digests.setdefault(value, fresh)

    def _scrubbed(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._stand_ins.text(value)
        if isinstance(value, list):
            return [self._scrubbed(item) for item in value]
        if not isinstance(value, dict):
            return value
        return {name: self._member(name, value) for name in value if name not in _PROVIDERS_OWN}

    def _member(self, name: str, record: Json) -> Any:
        value = record[name]
        match name:
            case _ if name in _STRUCTURE:
                return value
            case "parts":
                value = [part for part in value if part["type"] not in _PROVIDERS_PARTS]
            case "arguments" if record["type"] == "tool_call":
                return self._arguments(record["name"], value)
            case "name" if record.get("type") == "tool_call" and value in self._toolset.offers:
                return value
            case "url" if value.startswith("data:"):
                return value
        return self._scrubbed(value)

    def _arguments(self, tool: str, text: str) -> str:
        return self._stand_ins.arguments(tool, text, self._toolset)


# Reading


class ExportedRuns:
    """The runs of some files, as one history."""

    def __init__(self, paths: Iterable[str | os.PathLike[str]], tenant: str | None = None) -> None:
        found = [recording for path in paths for recording in _read(Path(path))]
        found.sort(key=lambda each: (each.final.id, each.final.head))  # a later export wins
        self._runs = {
            each.final.id: each
            for each in found
            if tenant in (None, each.final.opened.tenant or NO_TENANT)
        }

    def __iter__(self) -> Iterator[Recording]:
        return iter(self._runs.values())

    def get(self, run_id: str) -> Recording:
        return self._runs[run_id]


class _DamageError(Exception):
    pass


def _read(path: Path) -> list[Recording]:
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
        if _version_in(path, text) == 1:
            text = migrate.converted_export(text)
        return _recordings(msgspec.json.Decoder(_File, float_hook=Number).decode(text))
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None
    except UsageError:
        raise
    except (_DamageError, msgspec.DecodeError) as error:
        problem = str(error)
    except UnicodeDecodeError:
        problem = "it is not UTF-8 text"
    except (*DAMAGE, RecursionError, ArithmeticError):
        problem = "an event is missing or out of order"
    raise UsageError(f"{path} is damaged: {problem}. Export the conversation again.")


def _version_in(path: Path, text: str) -> int:
    if not text.strip():
        raise _DamageError("it is empty")
    if FORMAT not in text:
        raise UsageError(f"{path} is not a conversation that `toolpost export` wrote.")
    header = msgspec.json.decode(text, type=_Header)
    if header.version > VERSION:
        raise UsageError(
            f"{path} has version {header.version} of the format, and this toolpost reads up to "
            f"{VERSION}. Upgrade toolpost."
        )
    return header.version


def _recordings(file: _File) -> list[Recording]:
    if not file.runs:
        raise _DamageError("it holds no run")
    toolsets = {name: Toolset.decode(bytes(raw).decode()) for name, raw in file.toolsets.items()}
    recordings: dict[str, Recording] = {}
    for run in file.runs:
        opened, *events = run.events
        if not isinstance(opened, ev.Opened):
            raise _DamageError(f"{run.id} has lost its first event")
        if opened.after and opened.after[0] not in recordings:
            raise _DamageError(f"the turn before {run.id} is missing")
        final = fold(run.id, opened, toolsets[opened.toolset], events)
        if not all(_is_object(call.given) for call in final.calls.values()):
            raise _DamageError(f"the arguments of a call in {run.id} are not a JSON object")
        first = recordings.get(opened.conversation)
        recordings[run.id] = Recording(
            final=final,
            events=events,
            imported=opened.messages[:-1] or (first.imported if first else ()),
            stand_ins=file.stand_ins,
        )
    return list(recordings.values())


def _is_object(text: str) -> bool:
    return is_json(text) and isinstance(loads(text), dict)
