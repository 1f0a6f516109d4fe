"""What is switched off. It is read in the transaction that stores "started"."""

import os
from itertools import chain

from toolpost.basics.json_text import Json, to_text
from toolpost.journal.claims.tool_history import OTHER_NAMES, other_names
from toolpost.journal.database.base import Transaction
from toolpost.journal.database.conditions import Conditions
from toolpost.machine.access import Access
from toolpost.machine.calls.record import timestamp
from toolpost.machine.calls.switches import Switch

_OFF = f"""
    SELECT agent, tenant, tool, off_by, reason, off_at, NULL AS given_as FROM toolpost_switches
    WHERE on_at IS NULL
    UNION ALL SELECT other.agent, tenant, other.name, off_by, reason, off_at, tool
    FROM toolpost_switches switch, {OTHER_NAMES}
    WHERE on_at IS NULL AND own.name = tool AND own.agent = coalesce(switch.agent, own.agent)
    ORDER BY off_at
"""


def off(transaction: Transaction) -> list[Switch]:
    """A switch is given again for each other name that its tool has had."""
    columns = ("agent", "tenant", "tool", "off_by", "reason", "off_at", "given_as")
    return [Switch(*(row[name] for name in columns)) for row in transaction.rows(_OFF)]


def switch_off(transaction: Transaction, switch: Switch) -> None:
    if switch[:3] not in [each[:3] for each in off(transaction) if not each.given_as]:
        row = {"id": os.urandom(12).hex(), "off_by": switch.by, "off_at": transaction.now()}
        place = {"agent": switch.agent, "tenant": switch.tenant, "tool": switch.tool}
        transaction.insert("toolpost_switches", [row | place | {"reason": switch.reason}])


def switch_on(transaction: Transaction, switch: Switch) -> int:
    """Gives how many it ended. One for every agent is ended by any, and ends any."""
    where = Conditions({"coalesce(tenant, '') = ?": switch.tenant or ""})
    others = other_names(transaction, switch.agent, switch.tool) if switch.tool else []
    named = " OR ".join(["coalesce(tool, '') = ?", *["(agent = ? AND tool = ?)"] * len(others)])
    where.add(f"on_at IS NULL AND ({named})", switch.tool or "", *chain(*others))
    if switch.agent:
        where.add("(agent IS NULL OR agent = ?)", switch.agent)
    sql = f"UPDATE toolpost_switches SET on_by = ?, on_at = ? WHERE {where}"
    return transaction.count_changed(sql, [switch.by, transaction.now(), *where.values])


def runs_with_held_calls(transaction: Transaction, tenant: str | None) -> list[str]:
    where = Conditions({"tenant = ?": tenant})
    sql = f"""
        SELECT run_id FROM toolpost_calls WHERE {where}
        AND status IN ('waiting', 'deferred', 'in_doubt') AND status = 'waiting'
        UNION SELECT run_id FROM toolpost_calls WHERE {where}
        AND status IN ('approved', 'expired') AND status = 'approved'
    """
    return transaction.column("run_id", sql, where.values * 2)


def is_known_tool(transaction: Transaction, name: str) -> bool:
    """Whether any run was ever offered it."""
    sql = "SELECT 1 FROM toolpost_toolsets WHERE replace(body, ?, '') <> body LIMIT 1"
    return transaction.row(sql, (f'"name":{to_text(name)}',)) is not None


def history(transaction: Transaction, access: Access, only_off: bool = False) -> list[Json]:
    """Each time that something of the caller's was switched off, oldest first."""
    where = Conditions({"(agent IS NULL OR agent = ?)": access.agent})
    if access.tenant is not None:
        where.add("(tenant IS NULL OR tenant = ?)", access.tenant)
    if only_off:
        where.add("on_at IS NULL")
    sql = f"SELECT * FROM toolpost_switches WHERE {where} ORDER BY off_at"
    return [
        {name: row[name] for name in ("agent", "tenant", "tool", "reason")}
        | {"disabled_by": row["off_by"], "disabled_at": timestamp(row["off_at"])}
        | {"enabled_by": row["on_by"], "enabled_at": timestamp(row["on_at"])}
        for row in transaction.rows(sql, where.values)
    ]
