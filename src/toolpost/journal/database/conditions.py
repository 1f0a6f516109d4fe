"""The WHERE clause of a listing. This is where an `Access` becomes SQL."""

from collections.abc import Mapping
from typing import Any

from toolpost.basics.json_text import digest, fix_surrogates
from toolpost.journal.database.base import marks
from toolpost.machine.access import Access


class Conditions:
    def __init__(self, filters: Mapping[str, Any]) -> None:
        """Each filter is a condition with one value. Those whose value is None are left out."""
        self._parts: list[str] = []
        self.values: list[Any] = []
        for condition, value in filters.items():
            if value is not None:
                self.add(condition, value)

    def add(self, condition: str, *values: Any) -> None:
        self._parts.append(condition)
        self.values += map(_storable, values)

    def add_label(self, column: str, label: tuple[str, str] | None) -> None:
        if label is not None:
            labelled = "SELECT run_id FROM toolpost_labels WHERE label = ?"
            self.add(f"{column} IN ({labelled})", digest(*map(fix_surrogates, label)))

    def __str__(self) -> str:
        return " AND ".join(self._parts) or "TRUE"


def _storable(value: Any) -> Any:
    return fix_surrogates(value).replace("\0", "\ufffd") if isinstance(value, str) else value


def of_runs(access: Access, filters: Mapping[str, Any]) -> Conditions:
    """For any table with the columns agent, tenant and principal."""
    where = _of_tenant(access, filters)
    if access.owner is not None:
        where.add("principal = ?", access.owner)
    return where


def of_calls(access: Access, filters: Mapping[str, Any]) -> Conditions:
    """A person also reaches the calls that their scopes decide."""
    if access.owner is None or not access.approves:
        return of_runs(access, filters)
    where = _of_tenant(access, filters)
    decides, values = decided_by(access)
    where.add(f"(principal = ? OR {decides})", access.owner, *values)
    return where


def decided_by(access: Access) -> tuple[str, list[str]]:
    """The condition that one of the caller's scopes reaches a call, and its values."""
    scopes = sorted(access.approves)
    return f"approver IN ({marks(scopes)}) OR other_approver IN ({marks(scopes)})", scopes * 2


def _of_tenant(access: Access, filters: Mapping[str, Any]) -> Conditions:
    where = Conditions(filters)
    if access.agent is not None:
        where.add("agent = ?", access.agent)
    if access.tenant is not None:
        where.add("tenant = ?", access.tenant)
    return where
