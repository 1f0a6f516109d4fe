"""The promises. Each is checked at the end of a seed, against what the outside world saw."""

from collections import Counter, defaultdict
from itertools import combinations

from simulation import shop
from simulation.changes import ADMITTED_ABSENCE
from toolpost.basics.json_text import loads
from toolpost.journal.claims import quotas
from toolpost.journal.runs.read import events_of, fold_stored
from toolpost.machine import events as ev
from toolpost.machine.access import Access
from toolpost.machine.calls.outcomes import STARTED_AFTER_ALL
from toolpost.machine.calls.transitions import run_of
from toolpost.machine.state import UNFINISHED

_PAY = ("pay", "pay_supplier")
_CHECKED_APART = ("book", "exchange")


def _question_of(hold):
    need = (hold.request.approver, hold.request.approvals, hold.values.arguments)
    return need, hold.earlier, hold.warnings, hold.over, hold.request.preview


class Oracle:
    def __init__(self, world):
        self._world = world
        self._require = world.require
        self._read = world.disk.database.read_now
        self._purged, self._lost = world.changes.purged, world.changes.lost
        self._ledger = {id: each for id, each in world.bank.ledger.items() if id not in self._lost}
        self._events, self._runs = {}, {}
        stored = [row["id"] for row in self._rows("SELECT id FROM toolpost_runs ORDER BY id")]
        for run_id in [*stored, *self._purged]:
            self._read(lambda transaction, id=run_id: self._load(transaction, id))
        self._calls = {id: call for run in self._runs.values() for id, call in run.calls.items()}

    def check(self):
        if lost := sorted(self._ledger.keys() - self._calls.keys()):
            self._require(False, f"{lost[0]} happened, and is not in the journal")
            return
        self._admitted = {id for id, effect in self._ledger.items() if self._is_admitted(effect)}
        self._world.tally["effects after a wrong settlement"] += len(self._admitted)
        self._world.tally["runs"] += len(self._runs)
        self._no_effect_is_doubled()
        self._the_journal_tells_the_truth()
        self._receipts_make_a_write_exactly_once()
        self._no_action_is_half_done_untold()
        self._refunds_were_approved()
        self._previews_were_approved()
        self._nothing_starts_while_switched_off()
        self._imported_writes_were_asked_about()
        self._nobody_is_asked_in_a_loop()
        self._quotas_hold()
        self._no_decision_is_lost()
        self._every_run_ended()
        self._named_conversations_do_not_fork()
        self._summaries_lose_no_effect()
        self._erased_words_are_gone()

    def _load(self, transaction, run_id):
        self._events[run_id] = self._purged.get(run_id) or events_of(transaction, run_id)
        self._runs[run_id] = fold_stored(transaction, run_id, self._events[run_id])

    def _rows(self, sql):
        return self._read(lambda transaction: transaction.rows(sql))

    def _is_admitted(self, effect):
        """Whether it was settled as not having happened, in a way that the guarantees admit."""
        call = self._calls[effect.call_id]
        settlement = call.settlement
        if call.was_cleared:
            return self._was_cleared_wrongly(effect)
        if not isinstance(settlement, ev.SettledFailed):
            return False
        since = call.started or self._world.changes.suspended[call.id]
        if effect.process.seconds_absent(since, settlement.at) >= ADMITTED_ABSENCE:
            return True
        person_looked_too_soon = effect.at < settlement.at and settlement.by != "reconcile"
        return person_looked_too_soon and call.id in self._world.staff.found_nothing

    def _was_cleared_wrongly(self, effect):
        since = self._world.changes.suspended.get(effect.call_id, effect.at)
        was_absent = effect.process.seconds_absent(since, self._world.now) >= ADMITTED_ABSENCE
        return was_absent or effect.call_id in self._world.staff.found_nothing

    def _counts_at(self, effect, moment):
        is_undone = effect.undone_at is not None and effect.undone_at < moment
        return not is_undone and effect.call_id not in self._admitted

    def _no_effect_is_doubled(self):
        alike = defaultdict(list)
        for effect in self._ledger.values():
            alike[effect.tenant, effect.tool, effect.ref].append(effect)
        for effects in alike.values():
            for first, second in combinations(effects, 2):
                if self._counts_at(first, second.at) and second.call_id not in self._admitted:
                    self._require(
                        self._may_both_happen(first, second),
                        f"paid twice: {first.tool} {first.ref}, {first.call_id} {second.call_id}",
                    )

    def _may_both_happen(self, first, second):
        if first.tool == "credit":
            return not all(each.process.version.credit_has_key for each in (first, second))
        return first.tool not in shop.KEYED and self._is_meant_again(first, second)

    def _imported_writes_were_asked_about(self):
        for run_id, ref, told_at in self._world.imports:
            is_lost = run_id not in self._runs  # to a power cut, before it had changed anything
            if is_lost or self._was_removed(run_id):
                continue
            for effect in self._ledger.values():
                is_later = (self._calls[effect.call_id].started or 0) > told_at
                if (effect.tool, effect.ref) == ("tip", ref) and is_later:
                    was_asked = self._world.staff.approvals[effect.call_id]
                    self._require(was_asked, f"{effect.call_id} repeated an imported write")

    def _nobody_is_asked_in_a_loop(self):
        """A question that was answered comes again only after an edit, or when it has expired."""
        for call in self._calls.values():
            questions = [(_question_of(grant.hold), grant) for grant in call.grants]
            for (first, earlier), (second, later) in combinations(questions, 2):
                is_loop = first == second and later.hold.at < earlier.expires
                is_erased = self._runs[run_of(call.id)].opened.erased
                self._require(is_erased or not is_loop, f"{call.id} was asked about in a loop")

    def _is_meant_again(self, first, second):
        """A person approved who could see the first, or a removal has begun the chat afresh."""
        approvals = self._world.staff.approvals[second.call_id]
        if any(approval.looked_at > first.at for approval in approvals):
            self._world.tally["repeats that a person approved"] += 1
            return True
        return self._was_removed(first.run_id)

    def _was_removed(self, run_id):
        """An erasure ends its person's conversations first, so even one that was cut short has."""
        opened = self._runs[run_id].opened
        return run_id in self._purged or any(
            (person.id, person.tenant) == (opened.principal, opened.tenant) and opened.at < until
            for person, until in self._world.erase_requests
        )

    def _the_journal_tells_the_truth(self):
        rows = {row["id"]: row["status"] for row in self._rows("SELECT * FROM toolpost_calls")}
        for id, call in self._calls.items():
            if id in self._lost:
                continue
            if call.has_effect and run_of(id) not in self._purged:  # a read's comes with its result
                self._require(rows.get(id) == call.status, f"the row of {id} is not {call.status}")
            self._require(call.cost <= self._world.bank.attempts[id], f"{id} was overcharged")
            was_cut = call.label in self._world.cut_labels
            self._require(not (was_cut and call.attempts), f"{id} ran from a cut reply")
            if effect := self._ledger.get(id):
                self._check_recorded(call, effect)
            elif call.has_effect and call.status == "done" and call.tool not in _CHECKED_APART:
                self._check_repeat(call)

    def _check_recorded(self, call, effect):
        """Even a settlement that the guarantees admit gives way to a result that is known."""
        is_known = effect.was_answered and effect.process.is_alive and not self._is_forgotten(call)
        if is_known or call.id not in self._admitted:
            is_recorded = call.status in ("done", "undone")
            self._require(is_recorded, f"{call.id} happened, and is {call.status}")
        if isinstance(call.settlement, ev.SettledFailed):
            problem = f"{call.id} was settled as not having happened while it could still act"
            self._require(call.id in self._admitted, problem)

    def _is_forgotten(self, call):
        """Whether a late result could have found its run gone, or have been lost in a restore."""
        return run_of(call.id) in self._purged or self._world.changes.restores

    def _check_repeat(self, call):
        if call.repeat_of in self._lost or self._was_started_after_all(call.repeat_of or call.id):
            return
        earlier = self._ledger.get(call.repeat_of)
        tenant = self._runs[run_of(call.id)].opened.tenant
        self._require(earlier and earlier.tenant == tenant, f"{call.id} is done, and never ran")
        self._world.tally["repeats recognised"] += 1

    def _was_started_after_all(self, call_id):
        """The guarantees admit that a deferral which overturns a settlement counts as done."""
        call = self._runs[run_of(call_id)].calls[call_id]
        return call.flagged and call.result == STARTED_AFTER_ALL

    def _receipts_make_a_write_exactly_once(self):
        """Even across a restore, and with nobody asked to settle anything that it did not cause."""
        effects = self._world.bank.ledger.values()
        booked = Counter((each.tenant, each.ref) for each in effects if each.tool == "book")
        self._world.tally["writes with a receipt"] += len(booked)
        self._require(max(booked.values(), default=1) == 1, f"booked twice: {booked}")
        for id, call in self._calls.items():
            if call.tool != "book" or id in self._lost:
                continue
            opened = self._runs[run_of(id)].opened
            if call.status == "done" and not opened.erased:
                is_booked = (opened.tenant, loads(call.given)["ref"].lower()) in booked
                self._require(is_booked, f"{id} is done, and nothing is booked")
            was_doubted = ("call.in_doubt", id) in self._world.staff.notices
            self._require(self._world.changes.restores or not was_doubted, f"{id} was in doubt")

    def _no_action_is_half_done_untold(self):
        made = defaultdict(set)
        for effect in self._world.bank.ledger.values():
            made[effect.ref].add(effect.tool)
        notices = self._world.staff.notices
        for id, call in self._calls.items():
            if call.tool != "exchange" or call.repeat_of or id in self._lost:
                continue
            standing = {step for step in shop.STEPS if {step, f"undo {step}"} & made[id] == {step}}
            is_whole = standing | {"insure"} == set(shop.STEPS)
            is_as_recorded = is_whole if call.status == "done" else not standing
            if is_as_recorded:
                self._world.tally[f"actions: {call.status}"] += 1
                continue
            self._world.tally["actions: left to a person"] += 1
            parts = {each.call_id for each in self._world.bank.ledger.values() if each.ref == id}
            is_excused = parts & (self._lost | self._admitted) or self._was_removed(run_of(id))
            was_told = ("call.in_doubt", id) in notices
            self._require(was_told or is_excused, f"{id} is {call.status}, with {sorted(standing)}")

    def _previews_were_approved(self):
        for effect in self._ledger.values():
            if effect.tool == "close":
                seen = [each.preview for each in self._world.staff.approvals[effect.call_id]]
                self._require(effect.preview in seen, f"{effect.call_id} ran on an unseen preview")

    def _nothing_starts_while_switched_off(self):
        if self._world.changes.stop is None:
            return
        tool, tenant, since, until = self._world.changes.stop
        for id, call in self._calls.items():
            is_of_tool = call.tool == tool if tool else call.has_effect and not call.is_undo
            if is_of_tool and tenant in (None, self._runs[run_of(id)].opened.tenant):
                self._world.tally["calls that a switch refused"] += call.rule == "disabled"
                was_off = isinstance(call.claim, ev.Started) and since < call.started < until
                self._require(not was_off, f"{id} started while switched off")

    def _refunds_were_approved(self):
        for effect in self._ledger.values():
            if effect.tool == "refund":
                people = {
                    by.id
                    for by, amount, *_ in self._world.staff.approvals[effect.call_id]
                    if amount == effect.amount
                    and effect.process.version.approver_of(amount) in by.scopes
                }
                enough = len(people - {effect.person}) >= shop.approvals_of(effect.amount)
                self._require(enough, f"{effect.call_id} ran without its approvals")

    def _quotas_hold(self):
        for effect in self._ledger.values():
            if not isinstance(self._calls[effect.call_id].claim, ev.Started):
                continue  # it met its quota in time that a restore lost
            if effect.tool == "refund":
                used = sum(each.amount for each in self._before(effect, shop.REFUNDS.window))
                self._require(used <= shop.REFUNDS.limit, f"{effect.call_id} passed its quota")
            elif effect.tool == "pay":
                used = sum(each.person == effect.person for each in self._before(effect, None))
                self._require(used <= shop.PAYMENTS.limit, f"{effect.call_id} passed its quota")
        held = [call for call in self._calls.values() if call.tool in _PAY and call.counts]
        totals = self._read(lambda t: quotas.report(t, Access.of_whole_store(), "payments"))
        self._require(sum(int(row["used"]) for row in totals) == len(held), "a total has drifted")
        self._world.tally["calls over a quota"] += sum(
            call.rule == "quota" for call in self._calls.values()
        )

    def _before(self, effect, window):
        """The effects of its tool and tenant that counted when it started, itself included."""
        end = self._calls[effect.call_id].started
        start = end - window.total_seconds() if window else 0
        return [
            each
            for each in self._ledger.values()
            if (each.tool, each.tenant) == (effect.tool, effect.tenant)
            and start < (self._calls[each.call_id].started or 0) <= end
            and self._counts_at(each, end)
        ]

    def _no_decision_is_lost(self):
        kinds = {
            "approve": (ev.Approved, ev.Endorsed),
            "edit": (ev.Approved, ev.Endorsed, ev.Edited),
            "deny": ev.Objected,
            "settle": (ev.Settled, ev.Cleared, ev.Contradicted),
            "complete": (ev.Completed, ev.Contradicted, ev.Returned),
            "release": ev.Released,
            "undo": (ev.UndoAsked, ev.Aborted),
            "reopen": ev.Reopened,
        }
        for decision, id, by in self._world.staff.acknowledged:
            stored = self._events.get(run_of(id), ())
            made = [
                each for each in stored if isinstance(each, kinds[decision]) and each.call == id
            ]
            agrees = decision in ("settle", "complete") and self._calls[id].flagged
            agrees |= decision in ("reopen", "undo") and bool(
                made
            )  # with a colleague, who was first
            is_kept = agrees or any(getattr(each, "by", by) == by for each in made)
            self._require(is_kept, f"{by}'s {decision} of {id} is lost")
            has_run = id in self._ledger and id not in self._admitted
            self._require(decision != "deny" or not has_run, f"{id} ran though denied")
        for run_id in self._world.submitted:
            self._require(run_id in self._runs, f"the accepted {run_id} is lost")
        for run_id, told_at in self._world.cancelled.items():
            run = self._runs.get(run_id)
            if self._was_done_by(run_id, told_at):  # and only an undo was under way
                continue
            self._require(run and run.cancelled, f"the cancel of {run_id} is lost")
            starts = [
                each.at
                for each in self._events[run_id]
                if isinstance(each, ev.Started) and not self._calls[each.call].is_undo
            ]
            self._require(max(starts, default=0) < told_at, f"{run_id} went on after its cancel")

    def _was_done_by(self, run_id, moment):
        endings = [each for each in self._events.get(run_id, ()) if isinstance(each, ev.Ended)]
        return any(each.status == "done" and each.at < moment for each in endings)

    def _every_run_ended(self):
        rows = {row["id"]: row["status"] for row in self._rows("SELECT * FROM toolpost_runs")}
        for id, run in self._runs.items():
            self._require(run.status not in UNFINISHED, f"{id} is still {run.status}")
            if id in self._purged:
                continue
            self._require(rows[id] == run.status, f"the row of {id} is not {run.status}")
            is_told = ("run.ended", id) in self._world.staff.notices
            self._require(is_told or run.opened.erased, f"nobody was told that {id} ended")

    def _named_conversations_do_not_fork(self):
        turns = [run.opened for id, run in self._runs.items() if not self._was_removed(id)]
        turns = [each for each in turns if not each.direct]
        places = Counter((each.name, each.after and each.after[0]) for each in turns if each.name)
        for (name, after), count in places.items():
            self._require(count == 1, f"{name} forked after {after}")

    def _summaries_lose_no_effect(self):
        for chat, summarised_at, text in self._world.summaries:
            lines = text.splitlines()
            for effect in self._ledger.values():
                run = self._runs[effect.run_id]
                is_of_chat = run.prompt.text.startswith(f"{chat} ") or run.opened.name == chat
                if (
                    is_of_chat
                    and self._calls[effect.call_id].parent is None
                    and effect.run_id not in self._purged
                    and effect.at < summarised_at
                    and self._counts_at(effect, self._world.now)
                ):
                    is_told = any(
                        effect.tool in line and effect.ref in line.lower() for line in lines
                    )
                    self._require(is_told, f"a summary of {chat} lost {effect.call_id}")

    def _erased_words_are_gone(self):
        text = self._world.disk.text() if self._world.erasures else ""
        for erasure in self._world.erasures:
            self._world.tally["erasures"] += 1
            for words in erasure:
                self._require(words not in text, f"{words} outlived its erasure")
