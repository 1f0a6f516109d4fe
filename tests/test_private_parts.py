"""Where toolpost leans on a library's private parts, an upgrade that moves them fails here."""

import asyncio
import inspect

import psycopg
from agents import Agent, RunContextWrapper, RunState
from psycopg import generators
from sqlalchemy.util import await_only, greenlet_spawn


async def test_sqlalchemy_still_lets_plain_code_await():
    assert await greenlet_spawn(lambda: await_only(asyncio.sleep(0, "woken"))) == "woken"


def test_psycopg_still_raises_its_own_error_when_a_wait_times_out():
    assert issubclass(psycopg.errors._WaitTimeout, Exception)
    assert "timeout" in inspect.signature(psycopg.AsyncConnection.wait).parameters
    assert "timeout" in inspect.signature(psycopg.Connection.wait).parameters


def test_psycopg_still_has_the_steps_that_a_pipeline_is_made_of():
    assert callable(generators.send) and callable(generators.fetch)
    assert "encoding" in inspect.signature(psycopg.errors.error_from_result).parameters


def test_the_openai_agents_sdk_still_keeps_the_context_on_its_state():
    context = RunContextWrapper({"user": "ana"})
    assert RunState(context, "Hello", Agent("desk"))._context is context
