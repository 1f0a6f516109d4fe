"""Which call a streamed fragment belongs to. Providers omit, repeat and reuse indices and ids."""

from toolpost.protocols.decode_reply import PartialCall
from toolpost.protocols.errors import ProtocolError


class Calls:
    def __init__(self, quirks: set[str]) -> None:
        self.drafts: list[PartialCall] = []
        self._quirks = quirks
        self._by_index: dict[object, PartialCall] = {}
        self._by_id: dict[tuple[object, str], PartialCall] = {}
        self._left_unfinished: list[PartialCall] = []

    def place(self, index: object, id: str, name: str, arguments: object) -> PartialCall:
        draft = self._without_index(id, name) if index is None else self._at_index(index, id, name)
        if draft is None or (name and _starts_another(draft, id, name, arguments)):
            before, draft = draft or self._by_index.get(index), self._open(index)
            if before and before.name == name and not (id and before.fragments):
                draft.echoes = before
        if id and not draft.id:
            draft.id = id
            self._by_id[index, id] = self._by_id[None, id] = draft
        if name == draft.name != "":
            self._quirks.add("call name repeated")
        elif name and len(draft.name) < 1024:
            draft.name = name if name.startswith(draft.name) else draft.name + name
        self._by_index[index] = draft
        return draft

    def finished(self) -> list[PartialCall]:
        drafts = []
        for draft in self.drafts:
            if draft.echoes and not (draft.id or draft.fragments):
                continue  # only the name came again
            if draft.echoes and _is_empty(draft.echoes) and not _is_empty(draft):
                raise ProtocolError("a call was opened twice, and may be one call or two")
            drafts.append(draft)
        return drafts

    def _at_index(self, index: object, id: str, name: str) -> PartialCall | None:
        draft = self._by_index.get(index)
        if draft is None:
            known = self._by_id.get((None, id))
            return (
                known
                if known and (not name or (name == known.name and not known.fragments))
                else None
            )
        if not id or not draft.id or id == draft.id:
            return draft
        self._quirks.add("several ids at one index")
        return self._by_id.get((index, id)) or (None if name or _is_finished(draft) else draft)

    def _without_index(self, id: str, name: str) -> PartialCall | None:
        self._quirks.add("calls without an index")
        if known := self._by_id.get((None, id)):
            return known
        if not self.drafts or (id and name and self.drafts[-1].id):
            return None
        last = self.drafts[-1]
        if id and _is_finished(last):
            return None
        if name or not self._left_unfinished:
            return last
        unfinished = [draft for draft in (*self._left_unfinished, last) if not draft.is_whole()]
        if len(unfinished) != 1:
            raise ProtocolError(
                "a fragment has no index or id, and could belong to more than one call"
            )
        return unfinished[0]

    def _open(self, index: object) -> PartialCall:
        if index is None and self.drafts and not self.drafts[-1].is_whole():
            self._left_unfinished.append(self.drafts[-1])
        self.drafts.append(PartialCall())
        return self.drafts[-1]


def _is_empty(draft: PartialCall) -> bool:
    return draft.fragments in ([], ["{}"])


def _is_finished(draft: PartialCall) -> bool:
    return draft.fragments != ["{}"] and draft.is_whole()  # a lone {} may be a placeholder


def _starts_another(draft: PartialCall, id: str, name: str, arguments: object) -> bool:
    """A named fragment after finished arguments is a new call, unless it repeats the old one."""
    if not draft.name:
        return False
    if name != draft.name:
        return draft.is_whole()
    opens = not arguments or isinstance(arguments, dict) or str(arguments).startswith("{")
    return opens and not id and draft.is_whole() and arguments != draft.arguments(set())
