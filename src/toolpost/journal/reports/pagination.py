"""What every listing takes and gives."""

from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Filters:
    """None selects everything. `until` itself is left out."""

    text: str = ""  # for the console's searches
    run: str | None = None  # for the audit
    tool: str | None = None
    principal: str | None = None
    in_any_case: bool = False  # of the audit's principal, where a person typed it
    tenant: str | None = None
    status: str | None = None
    since: float | None = None
    until: float | None = None
    label: tuple[str, str] | None = None
    approver: str | None = None  # a person who approved, or the scope that had to
    effect: str | None = None
    happened: bool = False  # only the writes that took effect, and still stand


@dataclass(frozen=True)
class Page(Generic[T]):
    items: list[T]
    next: str | None  # what to give the same query for the next page
