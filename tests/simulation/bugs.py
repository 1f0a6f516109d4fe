"""Faults of toolpost's own. The simulation must fail with any one of them put in."""

from unittest.mock import patch

from msgspec.structs import replace

from simulation.processes import Link
from toolpost.journal.claims import repeats
from toolpost.journal.database import restores
from toolpost.journal.runs import leases
from toolpost.machine.calls import actions, commands, identity, quotas, switches
from toolpost.machine.events import Failed
from toolpost.runtime import liveness
from toolpost.runtime.steps import execute
from toolpost.tools.schema.arguments import Arguments
from toolpost.tools.transactions.receipts import Receipt


def silence_is_death():
    """A lapsed heartbeat is taken for death at once, even just after an outage."""

    async def watched(database, call_id):
        def conclude(transaction):
            leases.declare_dead(transaction, call_id)
            return leases.liveness(transaction, call_id)

        return await database.write(conclude)

    return patch.object(liveness, "watched", watched)


def _blind_to_other_turns(status):
    read = repeats.read_claims

    def blind(*arguments):
        found = read(*arguments)
        seen = [peer for peer in found.peers if peer.same_turn or peer.status != status]
        return replace(found, peers=seen)

    return patch.object(repeats, "read_claims", blind)


def turns_at_once_each_pay():
    """A write does not see the same write running in another turn."""
    return _blind_to_other_turns("running")


def a_retried_turn_pays_again():
    """A write does not see the same write in doubt in another turn."""
    return _blind_to_other_turns("in_doubt")


def nothing_is_synced():
    """Writes start, and decisions are acknowledged, before they are on the disk."""
    write = Link.write
    return patch.object(Link, "write", lambda link, work, durable=True: write(link, work, False))


def late_results_are_dropped():
    return patch.object(execute, "_hand_over", lambda *arguments: None)


def quotas_always_fit():
    return patch.object(quotas, "fits", lambda draw, used: True)


def anyone_approves():
    return patch.object(commands, "may_approve", lambda state, call, access: True)


def summaries_leave_effects_out():
    return patch.object(repeats, "side_effects", lambda transaction, state: [])


def a_rename_starts_afresh():
    return patch.object(repeats, "possible_former_names", lambda names, rosters: [])


def a_new_parameter_makes_a_new_write():
    forms = Arguments.forms
    return patch.object(Arguments, "forms", lambda arguments: forms(arguments)[1:2])


def a_restore_goes_unseen():
    return patch.object(restores.Origin, "was_left_for", lambda stored, seen: False)


def capitals_make_a_new_key():
    return patch.multiple(
        identity.Action,
        folded_key_digests=identity.Action.key_digests,
        respelt_key_digests=lambda action, names: [],
    )


def receipts_are_not_written():
    return patch.object(Receipt, "_insert", lambda receipt, link, key: None)


def a_failed_action_leaves_its_steps():
    def give_up(state, action):
        is_failing = action.abort or any(step.status != "done" for step in action.steps)
        return [Failed(action.id, "It failed.")] if is_failing else []

    return patch.object(actions, "after_step", give_up)


def the_stop_switch_is_not_read():
    return patch.object(switches, "covering", lambda *arguments: None)


# Each bug, with the kinds of fault that show it soonest. They only make the search short.
BUGS = {
    silence_is_death: {"slow tool", "outage"},
    turns_at_once_each_pay: {"slow tool"},
    a_retried_turn_pays_again: {"tool raises after acting", "slow tool"},
    nothing_is_synced: {"power cut"},
    late_results_are_dropped: {"lost commit answer", "store error"},
    quotas_always_fit: {"slow store"},
    anyone_approves: {"slow store"},
    summaries_leave_effects_out: {"slow store"},
    a_rename_starts_afresh: {"deploy"},
    a_new_parameter_makes_a_new_write: {"deploy"},
    a_restore_goes_unseen: {"restore"},
    capitals_make_a_new_key: {"key in capitals"},
    receipts_are_not_written: {"shop's answer is lost"},
    a_failed_action_leaves_its_steps: {"tool declines"},
    the_stop_switch_is_not_read: {"stop switch"},
}
