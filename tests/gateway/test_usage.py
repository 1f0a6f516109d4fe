import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx2
import pytest

from support.gateway import PATHS, SDK_ERRORS, Gateway
from support.provider import Raw
from support.system import TOOLPOST, Process, eventually, serving, toolpost
from support.wire import chunk, sse
from toolpost import UsageError
from toolpost.gateway import create_app

USAGE = (10, 5)  # of each of the provider's replies
KEYS = [f"team{number}" for number in range(5)]


def config(provider, store, price="price = { input = 1000000, output = 0 }"):
    keys = "".join(f'[keys.{name}]\nkey = "key-of-{name}"\n' for name in KEYS)
    Path("gateway.toml").write_text(f"""
        store = "{store}"
        [upstreams.up]
        base_url = "{provider.url}"
        protocol = "chat"
        [models.m]
        upstream = "up"
        {price}
        {keys}budget = {{ limit = {6 * USAGE[0]}, window = "30d" }}
    """)
    return "gateway.toml"


@contextmanager
def started(path):
    with serving(create_app(path)) as url, ExitStack() as stack:
        gateway = Gateway(url, stack)

        def as_key(name):
            gateway.openai.api_key = gateway.anthropic.api_key = f"key-of-{name}"
            gateway.http.headers["authorization"] = f"Bearer key-of-{name}"
            return gateway

        yield as_key


def hello():
    return [{"role": "user", "content": "Hi"}]


def test_each_keys_costs_are_the_providers_own_count_and_a_budget_outlives_a_restart(
    provider, store
):
    provider.answer, path, counts = lambda seen: "Hello.", config(provider, store), {}
    with started(path) as as_key:
        for name in KEYS:
            before = len(provider.requests)
            for protocol in PATHS:
                for stream in (True, False):
                    as_key(name).turn(protocol, hello(), stream)
            counts[name] = len(provider.requests) - before
    with started(path) as as_key:
        for protocol in PATHS:
            with pytest.raises(SDK_ERRORS, match="spent its budget") as refused:
                as_key(KEYS[-1]).turn(protocol, hello(), False)
            assert refused.value.status_code == 402
        as_key(KEYS[0]).turn("chat", hello(), False)
        counts[KEYS[0]] += 1
        (own,) = as_key(KEYS[0]).http.get("/v1/usage").json()["usage"]
        assert own["requests"] == 7
        assert KEYS[0] not in as_key(KEYS[1]).http.get("/metrics").text
    totals = json.loads(toolpost("costs", "--by", "key", "--json", "--store", store).stdout)
    assert {t["key"]: (t["input_tokens"], t["output_tokens"], t["model_cost"]) for t in totals} == {
        name: (n * USAGE[0], n * USAGE[1], str(n * USAGE[0])) for name, n in counts.items()
    }


def test_a_budget_on_a_model_with_no_price_is_refused_at_the_start(provider):
    with pytest.raises(UsageError, match=r"keys\.team4\.budget: the model 'm' has no known price"):
        create_app(config(provider, "usage.db", price=""))


def test_workers_share_a_keys_limit_the_metrics_and_the_accounts(provider, store):
    path = Path(config(provider, store))
    path.write_text(path.read_text().replace('-team0"\n', '-team0"\nrequests_per_minute = 1\n'))
    command = (*TOOLPOST, "gateway", "--config", path, "--port", 0, "--workers", 3)
    with Process(*command) as process, ThreadPoolExecutor(12) as pool:

        def ask(key, path="/v1/chat/completions", method="POST"):
            headers = {"authorization": f"Bearer key-of-{key}"}
            body = {"model": "m", "messages": hello()}
            return httpx2.request(
                method, process.url + path, headers=headers, json=body, timeout=60
            )

        answers = [answer.status_code for answer in pool.map(ask, ["team0", "team1"] * 30)]
        assert (answers[::2].count(200), answers[1::2].count(200)) == (1, 30)
        counted = r'requests_total{key="team1".*} 30\.0'
        eventually(lambda: re.search(counted, ask("team1", "/metrics", "GET").text))
        process.popen.terminate()
        assert process.popen.wait(60) == 0
    totals = json.loads(toolpost("costs", "--by", "key", "--json", "--store", store).stdout)
    assert [total["input_tokens"] for total in totals] == [USAGE[0], 30 * USAGE[0]]


@pytest.mark.parametrize(("is_finished", "tokens"), [(True, 150), (False, 100)])
def test_a_client_that_leaves_before_the_usage_comes_pays_for_what_it_was_sent(
    provider, tmp_path, is_finished, tokens
):
    words = sse([chunk({"content": "word" * 100}), *[chunk({}, "stop")] * is_finished])
    usage = {"choices": [], "usage": {"prompt_tokens": 1, "completion_tokens": 150}}
    provider.script(Raw([words, 0.5 if is_finished else 60, sse([usage], done=True)]))
    path = config(provider, tmp_path / "usage.db", "price = { input = 0, output = 1000000 }")
    with started(path) as as_key:
        http, body = as_key(KEYS[-1]).http, {"model": "m", "messages": hello(), "stream": True}
        with http.stream("POST", PATHS["chat"], json=body) as reply:
            next(reply.iter_raw())
        used = eventually(lambda: float(http.get("/v1/usage").json()["budget"]["used"]))
    assert used == tokens
