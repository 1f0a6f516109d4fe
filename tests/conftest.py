import gc
import os
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("support")

# No test reaches a public server, and each client would spend a tenth of a second on reading the
# public authorities' certificates. This folder holds none.
TRUSTS_NOBODY = {"SSL_CERT_FILE": "", "SSL_CERT_DIR": str(Path(__file__).parent / "apps")}

from support import wire  # noqa: E402
from support.clock import Clock  # noqa: E402
from support.deploys import Versions  # noqa: E402
from support.provider import Provider  # noqa: E402
from support.shop import Shop  # noqa: E402
from support.system import Postgres, lacking  # noqa: E402

# A shell starts background jobs with SIGINT ignored, which the processes of tests would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=100,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """All that collecting imports stays, so looking for garbage in it only takes time."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """No test sees the developer's keys, proxies, certificates or store."""
    for name, value in TRUSTS_NOBODY.items():
        monkeypatch.setenv(name, value)
    for name in list(os.environ):
        if name.upper().endswith(("_API_KEY", "_PROXY")) or name in (
            "TOOLPOST_TOKEN",
            "TOOLPOST_UPSTREAM_KEY",
        ):
            monkeypatch.delenv(name)
    monkeypatch.setenv("TOOLPOST_STORE", str(tmp_path / ".toolpost" / "runs.db"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def lasting_stores(monkeypatch):
    """A test's agents always share their PostgreSQL store, however garbage is collected."""
    monkeypatch.setattr("toolpost.journal.store._servers", {})


@pytest.fixture
def provider():
    yield (made := Provider())
    made.close()


@pytest.fixture
def second_provider():
    yield (made := Provider())
    made.close()


@pytest.fixture(params=wire.PROTOCOLS)
def protocol(request):
    return request.param


@pytest.fixture(params=[True, False], ids=["streamed", "whole"])
def stream(request):
    return request.param


@pytest.fixture(scope="session")
def postgres():
    if not Postgres.binaries():
        lacking("PostgreSQL")
    with Postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgres"])
def store(request, tmp_path):
    return (
        request.getfixturevalue("postgres").database()
        if request.param == "postgres"
        else str(tmp_path / "runs.db")
    )


@pytest.fixture(scope="module")
def chromium():
    from support import browser

    with browser.chromium() as launched:
        yield launched


@pytest.fixture
def browser(chromium):
    yield chromium
    chromium.close_pages()


@pytest.fixture
def shop(provider, store):
    return Shop(provider, store)


@pytest.fixture
def versions(store):
    return Versions(store)


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch)
