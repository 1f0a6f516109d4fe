import json
import os
import threading
from functools import partial

import pytest
import standardwebhooks

from apps.payouts import SECRET, make_agent
from support.provider import Raw
from support.shop import Shop
from support.system import APPS, ROOT, TOOLPOST, Process, eventually, python
from toolpost import Principal, Webhook
from toolpost.journal import outbox
from toolpost.machine.access import Access
from toolpost.runtime.agent import engine_of
from toolpost.runtime.notifications import dispatcher

ANA = Principal("ana", tenant="acme")


@pytest.fixture
def receiver(second_provider):
    second_provider.script(Raw())
    return second_provider


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(dispatcher, "FIRST_RETRY_SECONDS", 0.05)


def verified(receiver):
    library = standardwebhooks.Webhook(SECRET)
    return [library.verify(seen.raw, seen.headers) for seen in list(receiver.requests)]


def undelivered(agent):
    return engine_of(agent).read_now(outbox.backlog, Access.of_whole_store())[0]


@pytest.mark.slow
def test_a_kill_at_any_point_loses_no_notice(store, receiver):
    env = {"PAYOUTS_STORE": store, "WEBHOOK": receiver.url, "LEASE": "1"}
    env |= {"PYTHONPATH": str(ROOT / "tests"), "TOOLPOST_TOKEN": "operator-token"}
    points = int(python("-m", "apps.dying", "notices", env=os.environ | env).stdout)
    agent = make_agent(store)
    assert points >= 10 and undelivered(agent) >= points

    command = ["worker"] if store.startswith("postgres") else ["serve", "--port", 0]
    with Process(*TOOLPOST, *command, APPS / "payouts.py", env=env):
        eventually(lambda: not agent.sync.runs("running") and not undelivered(agent))

    last_notice = {"waiting": "call.waiting", "in_doubt": "call.in_doubt", "done": "run.ended"}
    runs = agent.sync.runs()
    assert {run.status for run in runs} == last_notice.keys()
    owed = {(run.id, kind) for run in runs for kind in ("call.waiting", last_notice[run.status])}
    notices = verified(receiver)
    assert {(notice["run_id"], notice["type"]) for notice in notices} == owed
    assert len({notice["id"] for notice in notices}) == len(owed) < len(notices)


def test_a_receiver_that_never_answers_delays_no_run_and_no_other_receiver(shop):
    may_answer, got = threading.Event(), []
    agent = shop.agent(agent={"notify": [lambda notice: may_answer.wait(60), got.append]})
    try:
        runs = [agent.sync.run("Hello") for _ in range(40)]
        assert {run.status for run in runs} == {"done"}
        eventually(lambda: len(got) == 40, seconds=dispatcher.RECEIVER_SECONDS - 5)
        assert undelivered(agent) == 40
    finally:
        may_answer.set()
    eventually(lambda: not undelivered(agent))
    assert sorted(notice.run_id for notice in got) == sorted(run.id for run in runs)


def test_a_refused_notice_is_sent_again_to_that_receiver_alone(shop, receiver):
    got = []
    receiver.script(Raw(status=500), Raw(status=307, headers={"location": "/moved"}), Raw())
    agent = shop.agent(agent={"notify": [Webhook(receiver.url, secret=SECRET), got.append]})
    run = agent.sync.run("Hello", principal=ANA)
    eventually(lambda: len(receiver.requests) == 3 and not undelivered(agent))
    (notice,) = got
    assert (notice.type, notice.run_id, notice.principal) == ("run.ended", run.id, ANA)
    assert [each["id"] for each in verified(receiver)] == [notice.id] * 3
    assert {seen.path for seen in receiver.requests} == {"/"}


def test_a_notice_is_masked(provider, receiver):
    hook = Webhook(receiver.url, secret=SECRET)
    agent = Shop(provider, "runs.db").agent(sensitive=["order"], agent={"notify": [hook]})
    agent.sync.call("refund", {"order": "PLANTED", "amount": "1.10"})
    (notice,) = eventually(lambda: verified(receiver))
    assert notice["call"]["arguments"]["order"] == "[masked]"
    assert "PLANTED" not in json.dumps(notice)


def _send(place, notice):
    """A receiver that is made twice."""


def test_a_receiver_has_a_lasting_name_only_if_nothing_else_could_have_it():
    def names(*receivers):
        return list(dispatcher._by_name(receivers))

    chat, mail = partial(_send, "chat"), partial(_send, "mail")
    assert names(chat, mail)[1:] == names(mail) != names(chat)
    for ambiguous in (lambda notice: None, [].append, partial(_send, object())):
        assert names(ambiguous) != names(ambiguous)
