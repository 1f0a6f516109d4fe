"""A store with no engine around it, for calling the journal's functions directly."""

import itertools
import time

from support.machine import TOOLS, exchange, opened
from toolpost.journal.claims import repeats
from toolpost.journal.runs.append import EventBuffer, amend
from toolpost.journal.runs.create import NewRun, create_run
from toolpost.journal.runs.read import load_run, load_state
from toolpost.journal.store import open_store
from toolpost.machine import events as ev
from toolpost.machine.calls.admission import Facts, Moment, verdict
from toolpost.machine.calls.identity import Action
from toolpost.machine.calls.transitions import run_of


def values_of(arguments="A1", key=None):
    """With the action that they were made from."""
    action = Action(names=["pay"], forms=[arguments], key=key, roster=frozenset(["pay"]))
    exact, folded = [*action.key_digests(["pay"]), *action.folded_key_digests(["pay"])] or [
        None
    ] * 2
    values = ev.Values(fingerprints=action.fingerprints(["pay"]), key=exact, folded_key=folded)
    _actions[values] = action
    return values


_actions = {}
VALUES = values_of()


def facts_of(call, values, facts):
    return Facts(effect=call.effect, values=values, action=_actions.get(values), **facts)


class Journal:
    def __init__(self, location):
        self.database = open_store(location).database
        self._attempts = (f"attempt {number}" for number in itertools.count(1))

    def __call__(self, function, *arguments):
        """Run one of the journal's functions in a transaction of its own."""
        return self.database.write_now(lambda t: function(t, *arguments), durable=False)

    def execute(self, sql, *values):
        return self(lambda transaction: transaction.count_changed(sql, values))

    def column(self, name, table):
        return self(lambda transaction: transaction.column(name, f"SELECT {name} FROM {table}"))

    def open(self, id="run_a", held=False, **changes):
        first = opened(**{"conversation": id, "at": time.time()} | changes)
        self(create_run, NewRun(id=id, opened=first, toolset=TOOLS), held)
        return id

    def append(self, run_id, *new):
        return self(amend, run_id, lambda _: list(new)).run

    def ask(self, run_id, tool="pay"):
        """The id of a call that the model has just made."""
        state = self(load_state, run_id)
        return self.append(run_id, *exchange(state, tool)).batch[0].id

    def claims_on(self, call_id, values=VALUES, **facts):
        conversation = self(load_run, run_of(call_id))
        call = conversation.run.calls[call_id]
        facts = facts_of(call, values, facts)
        return self(repeats.read_claims, conversation, call, facts, time.time())

    def judge(self, call_id, values=VALUES, **facts):
        """Store the call's verdict as a driver does, and give its status."""
        moment = Moment(time.time(), next(self._attempts))

        def judge(transaction):
            draft = EventBuffer(load_run(transaction, run_of(call_id)))
            call = draft.state.calls[call_id]
            known = facts_of(call, values, facts)
            repeats.lock_claims(transaction, draft.state, known)
            found = repeats.read_claims(transaction, draft.loaded, call, known, moment.now)
            draft.record(verdict(draft.state, call, known, found, moment), moment.now)
            draft.flush(transaction)
            return call.status

        return self(judge)
