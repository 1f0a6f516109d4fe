"""Who is asking, and what each person can reach.

`Access` is the one place that keeps tenants and people apart. Every read and every decision of the
engine takes one, and the journal turns the same record into the conditions of its queries.
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from toolpost.basics.errors import UsageError

OPERATOR = "toolpost:operator"  # the scope of those who see every run of their tenant
AUDITOR = "toolpost:auditor"  # of those who read all that, masked, and change nothing
EVERY_APPROVER = "toolpost:approver"  # with it, an operator has whichever scope decides a call
NO_TENANT = ""  # how the journal writes the tenant that has no name

MOST_LABELS = 16

_LONGEST_NAME = 256
_LARGEST_ATTRIBUTES = 65_536


def names(values: Iterable[str], what: str) -> frozenset[str]:
    """A lone string is one name, not its letters."""
    found = frozenset([values] if isinstance(values, str) else values)
    if not all(isinstance(value, str) and value for value in found):
        raise UsageError(f"{what} must be non-empty strings.")
    return found


def validate_name(value: object, what: str) -> str:
    is_text = isinstance(value, str) and value.strip() and value.isprintable()
    if not is_text or len(str(value)) > _LONGEST_NAME:
        raise UsageError(
            f"{what} must be 1 to {_LONGEST_NAME} printable characters, not {value!r:.80}."
        )
    return str(value)


@dataclass(frozen=True, init=False)
class Principal:
    """The person or service that a run acts for. A person is a tenant and an id together.

    Attributes:
        scopes: What they may do. A tool is offered only if they hold all of its `scopes`.
        tenant: The customer that they belong to. Keys, quotas and sight all end at its border.
        attributes: JSON values for hooks to read, such as a region. They are journaled.
    """

    id: str
    scopes: frozenset[str]
    tenant: str | None
    attributes: dict[str, Any] = field(hash=False, repr=False)

    def __init__(
        self,
        id: str,
        scopes: Iterable[str] = (),
        tenant: str | None = None,
        attributes: Mapping[str, Any] | None = None,
    ) -> None:
        if tenant is not None:
            validate_name(tenant, "A tenant")
        object.__setattr__(self, "id", validate_name(id, "A principal's id"))
        object.__setattr__(self, "scopes", names(scopes, "A principal's scopes"))
        object.__setattr__(self, "tenant", tenant)
        object.__setattr__(self, "attributes", _as_journaled(attributes))


def _as_journaled(attributes: Mapping[str, Any] | None) -> dict[str, Any]:
    """A copy that reads the same before and after a restart."""
    if not attributes:
        return {}
    try:
        text = json.dumps({**attributes}, allow_nan=False)
    except (TypeError, ValueError, RecursionError):
        raise UsageError("A principal's attributes must be a dict of JSON values.") from None
    if len(text) > _LARGEST_ATTRIBUTES:
        raise UsageError(f"A principal's attributes can be {_LARGEST_ATTRIBUTES} bytes at most.")
    return dict(json.loads(text))


def validate_labels(labels: object) -> dict[str, str]:
    if not isinstance(labels, Mapping) or len(labels) > MOST_LABELS:
        raise UsageError(f"labels must be a dict of at most {MOST_LABELS} names and values.")
    if any("=" in str(name) for name in labels):
        raise UsageError("A label's name cannot hold =.")
    return {
        validate_name(name, "A label's name"): validate_name(value, "A label's value")
        for name, value in labels.items()
    }


def label_from(text: str | None) -> tuple[str, str] | None:
    """As a command or an address writes it."""
    if not text:
        return None
    name, _, value = text.partition("=")
    if not (name and value):
        raise UsageError("Write a label as NAME=VALUE, such as customer=ana.")
    return name, value


ANONYMOUS = Principal("(anonymous)")


@dataclass(frozen=True, kw_only=True)
class Access:
    """What a caller can reach. None does not narrow. Make one with an `of_` method."""

    agent: str | None = None
    tenant: str | None = None
    owner: str | None = None  # only this person's runs
    approves: frozenset[str] = frozenset()  # and others' calls that these scopes decide
    person: Principal | None = None  # who makes decisions
    is_bare_name: bool = False  # the person is only the word of code that holds the store
    trusted: bool  # code that holds the store, and not a visitor of the service

    @classmethod
    def of_whole_store(
        cls,
        *,
        agent: str | None = None,
        tenant: str | None = None,
        owner: str | None = None,
        person: Principal | None = None,
    ) -> "Access":
        """For code that holds the store. It reaches everything that these do not leave out."""
        return cls(agent=agent, tenant=tenant, owner=owner, person=person, trusted=True)

    @classmethod
    def of_owner(cls, principal: Principal | None) -> "Access":
        """For a method that was given `principal=`: anyone else's runs are absent."""
        if principal is None:
            return cls.of_whole_store()
        return cls.of_whole_store(
            tenant=principal.tenant or NO_TENANT, owner=principal.id, person=principal
        )

    @classmethod
    def of_decider(cls, by: Principal | str) -> "Access":
        """For a method that was given `by=`. A bare name is the caller's word, in any tenant."""
        if not isinstance(by, Principal):
            return replace(cls.of_whole_store(person=Principal(by)), is_bare_name=True)
        return cls.of_whole_store(tenant=_tenant_seen_by(by), person=by)

    @classmethod
    def of_visitor(cls, principal: Principal, agent: str) -> "Access":
        """For someone who has signed in to the service."""
        return cls(
            agent=agent,
            tenant=_tenant_seen_by(principal),
            owner=None if _sees_all(principal) else principal.id,
            approves=principal.scopes,
            person=principal,
            trusted=False,
        )

    @property
    def is_operator(self) -> bool:
        return self.person is not None and OPERATOR in self.person.scopes

    @property
    def may_audit(self) -> bool:
        return self.person is not None and _sees_all(self.person)

    def as_owner(self, principal: Principal) -> Principal | None:
        """The caller with their current scopes, if they are the person whom a run acts for."""
        person = self.person
        if person and (person.tenant, person.id) == (principal.tenant, principal.id):
            return person
        return None

    def within(self, agent: str) -> "Access":
        return replace(self, agent=agent)

    def sees_run(self, agent: str, principal: Principal) -> bool:
        return self._covers(agent, principal) and self.owner in (None, principal.id)

    def sees_call(self, agent: str, principal: Principal, scopes: Iterable[str]) -> bool:
        """`scopes` are those that decide the call, or were ever asked to."""
        if self.sees_run(agent, principal):
            return True
        return self._covers(agent, principal) and not self.approves.isdisjoint(scopes)

    def _covers(self, agent: str, principal: Principal) -> bool:
        return self.agent in (None, agent) and self.tenant in (None, principal.tenant or NO_TENANT)


def _sees_all(principal: Principal) -> bool:
    return not principal.scopes.isdisjoint((OPERATOR, AUDITOR))


def _tenant_seen_by(principal: Principal) -> str | None:
    if principal.tenant is None and _sees_all(principal):
        return None
    return principal.tenant or NO_TENANT
