import asyncio
import base64
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from support.provider import Raw
from support.shop import Shop
from support.system import eventually
from toolpost import Principal
from toolpost.service import jwts

SECRET = "s" * 64
COMMON = '[jwt]\nissuer = "https://id.example"\naudience = "shop"\n'
WITH_SECRET = f'{COMMON}secret = "{SECRET}"\n'


def signed(key=SECRET, algorithm="HS256", kid=None, **changes):
    claims = {"iss": "https://id.example", "aud": "shop", "exp": time.time() + 600}
    claims |= {"sub": "ana", "tenant": "acme"} | changes
    present = {name: value for name, value in claims.items() if value is not None}
    return jwt.encode(present, key, algorithm, {"kid": kid} if kid else None)


def ask(service, token, method="GET", path="/runs", body=None):
    return service(None, method, path, body, authorization=f"Bearer {token}")


def principal_behind(service, token):
    answer = ask(service, token, "POST", "/calls", {"tool": "lookup", "arguments": {"order": "A"}})
    return service.agent.sync.get(answer.json()["run_id"]).principal


@pytest.fixture
def agent(provider):
    return Shop(provider, "runs.db").agent()


def test_claims_give_the_id_the_tenant_and_the_scopes(serve, agent):
    service = serve(agent, WITH_SECRET)
    found = principal_behind(service, signed(scope="refund support", iat=time.time() + 5))
    assert found == Principal("ana", {"refund", "support"}, "acme")


def test_claims_may_have_other_names_be_nested_or_be_numbers(serve, agent):
    names = """
        id_claim = "uid"
        tenant_claim = "https://shop.example/org"
        scopes_claim = "realm_access.roles"
        attribute_claims = ["locale", "plan"]
    """
    claims = {"uid": 7, "https://shop.example/org": 12, "realm_access": {"roles": ["support"]}}
    found = principal_behind(serve(agent, WITH_SECRET + names), signed(**claims, locale="zh-CN"))
    assert found == Principal("7", {"support"}, "12", {"locale": "zh-CN"})


def test_a_product_with_no_tenants_says_so_and_its_users_cannot_be_the_operator(serve, agent):
    service = serve(agent, WITH_SECRET + "tenant_claim = false")
    assert principal_behind(service, signed(tenant=None)) == Principal("ana")
    assert "reserved" in ask(service, signed(sub="operator")).json()["detail"]


def test_each_bad_token_is_refused_with_its_reason_and_starts_nothing(serve, agent):
    service = serve(agent, WITH_SECRET)
    nested = base64.urlsafe_b64encode(b"[" * 5000).decode().rstrip("=")
    refusals = [
        (signed(exp=time.time() - 1), "has expired"),
        (signed(exp=None), "has no claim 'exp'"),
        (signed(nbf=time.time() + 600), "is not valid yet"),
        (signed(None, "none"), "is not signed"),
        (signed().rpartition(".")[0] + ".", "is not signed"),
        (signed(algorithm="HS512"), "an algorithm other than HS256"),
        (signed("x" * 64), "has a wrong signature"),
        (signed(iss="https://other.example"), "another issuer"),
        (signed(iss=None), "has no claim 'iss'"),
        (signed(aud="other"), "another audience"),
        (signed(aud=None), "has no claim 'aud'"),
        (signed(tenant=None), "no claim 'tenant' to name its tenant"),
        (signed(tenant="", scope="toolpost:operator"), "no claim 'tenant' to name its tenant"),
        (signed(tenant=["acme", "globex"]), "'tenant' as text"),
        (signed(sub=None), "no claim 'sub' to name its user"),
        (signed(sub="a\nb"), "printable"),
        (signed(scope=[["finance"]]), "'scope' as text or a list"),
        ("a.b.c", "is malformed"),
        (f"{nested}.e30.e30", "is malformed"),
    ]
    for token, words in refusals:
        answer = ask(service, token, "POST", "/runs", {"prompt": "Go"})
        assert (answer.status_code, answer.headers["www-authenticate"]) == (401, "Bearer"), words
        assert words in answer.json()["detail"]
    assert agent.sync.runs() == []


def test_leeway_allows_for_clocks_that_differ(serve, agent):
    service = serve(agent, WITH_SECRET + "leeway_seconds = 600")
    assert ask(service, signed(exp=time.time() - 5)).status_code == 200


def test_the_hosts_function_may_take_a_token_that_is_not_the_issuers(serve, agent):
    service = serve(agent, WITH_SECRET, authenticate=lambda request: Principal("guest"))
    assert principal_behind(service, signed(iss="elsewhere")).id == "guest"


def test_the_secret_is_masked_in_runs(serve, agent):
    answer = ask(serve(agent, WITH_SECRET), signed(), "POST", "/runs", {"prompt": f"Is {SECRET}?"})
    assert answer.json()["prompt"] == "Is [masked]?"


class Issuer:
    """Publishes its keys through a stand-in server."""

    def __init__(self, server):
        self.server, self.keys = server, {"one": ec.generate_private_key(ec.SECP256R1())}
        self.config = f'{COMMON}jwks_url = "{server.url}/jwks"'
        server.answer = lambda seen: self.listing()

    def listing(self):
        def published(kid, key):
            kind = jwt.get_algorithm_by_name(self.algorithm(key))
            return kind.to_jwk(key.public_key(), as_dict=True) | {"kid": kid}

        keys = [published(*each) for each in self.keys.items()]
        return Raw(json.dumps({"keys": keys}).encode(), content_type="application/json")

    def algorithm(self, key):
        return "RS256" if isinstance(key, rsa.RSAPrivateKey) else "ES256"

    def token(self, kid="one"):
        return signed(self.keys[kid], self.algorithm(self.keys[kid]), kid)


@pytest.fixture
def issuer(second_provider):
    return Issuer(second_provider)


def test_keys_are_fetched_once_however_many_tokens_name_unknown_ones(
    serve, agent, issuer, monkeypatch
):
    monkeypatch.setattr(jwts, "BETWEEN_FETCHES_SECONDS", 600)
    service, key = serve(agent, issuer.config), issuer.keys["one"]
    assert ask(service, issuer.token()).status_code == 200
    for number in range(5):
        assert "does not list" in ask(service, signed(key, "ES256", f"k{number}")).text
    assert "names no key" in ask(service, signed(key, "ES256")).text
    assert "an algorithm other than" in ask(service, signed(kid="one")).text
    other = rsa.generate_private_key(65537, 2048)
    assert "not its key's" in ask(service, signed(other, "RS256", "one")).text
    assert len(issuer.server.requests) == 1


def test_a_new_key_is_found_and_a_withdrawn_one_lapses(serve, agent, issuer, monkeypatch):
    monkeypatch.setattr(jwts, "BETWEEN_FETCHES_SECONDS", 0)
    service, old = serve(agent, issuer.config), issuer.token()
    assert ask(service, old).status_code == 200
    issuer.keys["two"] = rsa.generate_private_key(65537, 2048)
    assert ask(service, issuer.token("two")).status_code == 200
    del issuer.keys["one"]
    monkeypatch.setattr(jwts, "FRESH_SECONDS", 0)
    eventually(lambda: ask(service, old).status_code == 401)


def test_a_slow_issuer_holds_up_nobody_else(serve, agent, issuer, monkeypatch):
    monkeypatch.setattr(jwts, "_FETCH_SECONDS", 100)
    may_answer = threading.Event()

    async def slowly(seen):
        await asyncio.to_thread(may_answer.wait, 60)
        return issuer.listing()

    issuer.server.answer = slowly
    service = serve(agent, issuer.config)
    with ThreadPoolExecutor() as pool:
        waiting = [pool.submit(ask, service, issuer.token()) for _ in range(3)]
        eventually(lambda: issuer.server.requests)
        assert service("operator", "GET", "/runs").status_code == 200
        assert not any(each.done() for each in waiting)
        may_answer.set()
        assert [each.result().status_code for each in waiting] == [200] * 3
    assert len(issuer.server.requests) == 1


def test_known_keys_outlast_an_outage_for_a_while(serve, agent, issuer, monkeypatch):
    monkeypatch.setattr(jwts, "BETWEEN_FETCHES_SECONDS", 0)
    monkeypatch.setattr(jwts, "FRESH_SECONDS", 0)
    service = serve(agent, issuer.config)
    assert ask(service, issuer.token()).status_code == 200
    issuer.server.script(Raw(b"<html>Maintenance</html>"))
    assert [ask(service, issuer.token()).status_code for _ in range(3)] == [200] * 3
    monkeypatch.setattr(jwts, "STALE_SECONDS", 0)
    answer = ask(service, issuer.token())
    assert (answer.status_code, issuer.server.url in answer.text) == (503, False)


def test_cognitos_access_token_counts_for_its_own_client_and_its_id_token_never(
    serve, agent, caplog
):
    service = serve(agent, WITH_SECRET)
    tokens = [signed(aud=None, token_use="access", client_id=id) for id in ("shop", "other")]
    statuses = [ask(service, token).status_code for token in [*tokens, signed(token_use="id")]]
    assert statuses == [200, 401, 401]
    assert "was refused. The token is for another audience" in caplog.text
    assert tokens[1] not in caplog.text


def test_entra_has_two_issuers_and_both_scopes_and_roles(serve, agent):
    issuers = WITH_SECRET.replace('"https://id.example"', '["https://v1", "https://v2"]')
    service = serve(agent, issuers + 'scopes_claim = ["scp", "roles"]')
    found = principal_behind(service, signed(iss="https://v2", scp="a b", roles=["c"]))
    assert found.scopes == {"a", "b", "c"}
    assert ask(service, signed(iss="https://v")).status_code == 401


def test_a_person_has_two_tokens_while_one_is_rotated(serve, agent):
    service = serve(agent, '[principals.bo]\ntoken = "new-token-1"\nprevious_token = "old-token-1"')
    assert [principal_behind(service, f"{age}-token-1").id for age in ("new", "old")] == [
        "bo",
        "bo",
    ]
