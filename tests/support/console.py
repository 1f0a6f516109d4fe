"""A served console, at which each test has a tenant of its own."""

import itertools
import json
import re
from contextlib import ExitStack, contextmanager

import httpx2

from apps.refunds import ledger, make_agent
from support.system import APPS, TOOLPOST, Process, eventually, serving
from toolpost import Principal
from toolpost.service import OPERATOR, create_app

LONG_ID = "a.very.long.name.of.an.approver@support.department.example.com"
PEOPLE = {
    "ana": [],
    "sam": ["support"],
    "sue": ["support"],
    "fay": ["finance"],
    "fin": ["finance"],
    "ops": [OPERATOR],
    LONG_ID: ["support"],
}
_TENANTS = [f"shop{number}" for number in range(40)]


class Desk:
    """One tenant's view of the server."""

    def __init__(self, url, agent, folder, tenant):
        self.url, self.agent, self.folder, self.tenant = url, agent, folder, tenant

    def person(self, id):
        return Principal(id, PEOPLE[id], self.tenant)

    def token(self, id):
        return f"{self.tenant}-{id}-token"

    def ask(self, tool, words="Please", options=None, **arguments):
        prompt = f"{words}\n{json.dumps({'tool': tool} | arguments)}"
        return self.say(prompt, **options or {})

    def say(self, prompt, **options):
        return self.agent.sync.run(prompt, principal=self.person("ana"), **options)

    def refund(self, order, amount=5, **more):
        """The id of a call that waits."""
        return self.ask("refund", order=order, amount=amount, **more).pending[0].id

    def run_of(self, call_id):
        return self.agent.sync.get("run_" + call_id.split("_")[1])

    def until_done(self, call_id):
        eventually(lambda: self.run_of(call_id).status == "done")
        return self.run_of(call_id).calls[-1]

    @property
    def paid(self):
        path = ledger(self.folder, self.tenant)
        return path.read_text().splitlines() if path.exists() else []

    def client(self, id, url=None):
        """Signed in, with no browser."""
        client = Client(base_url=url or self.url, follow_redirects=True, timeout=60)
        client.get("/console/login")
        client.submit("/console/login", token=self.token(id))
        return client


class Client(httpx2.Client):
    def submit(self, path, **fields):
        return self.post(path, data={"csrf": self.cookies["toolpost_csrf"]} | fields)

    def read(self, path):
        return words_of(self.get("/console" + path))


def words_of(response):
    return " ".join(re.sub(r"<[^>]*>", " ", response.text).split())


def app_of(agent, folder):
    config = folder / "service.toml"
    config.write_text(
        "".join(
            f'[principals."{tenant}-{id}"]\nid = "{id}"\ntenant = "{tenant}"\n'
            f'token = "{tenant}-{id}-token"\nscopes = {scopes}\n'
            for tenant, (id, scopes) in itertools.product(_TENANTS, PEOPLE.items())
        )
    )
    return create_app(agent, config=config, token="operator-token")


@contextmanager
def desks(folder, store):
    """On PostgreSQL, a worker advances the runs."""
    agent = make_agent(folder, store)
    with ExitStack() as stack:
        if store.startswith("postgresql"):
            command = (*TOOLPOST, "worker", APPS / "refunds.py", "--store", store)
            stack.enter_context(Process(*command, env={"REFUNDS_FOLDER": str(folder)}))
        url = stack.enter_context(serving(app_of(agent, folder)))
        yield (Desk(url, agent, folder, tenant) for tenant in _TENANTS)
