import pytest

from support.system import python

FORKING = """
import asyncio, os, socket, sys, threading
from toolpost import Model
from toolpost.basics.messages import Options, text_message
from toolpost.client.session import ModelSession

model = Model("m", protocol="chat", base_url=sys.argv[1], timeout=5)

async def ask():
    messages = [text_message("user", "Go")]
    reply = await ModelSession(model).ask(messages, Options(""), lambda pieces: None)
    return reply.message.text

def connections():
    count = 0
    for descriptor in range(3, 100):
        try:
            with socket.socket(fileno=os.dup(descriptor)) as found:
                count += found.family == socket.AF_INET
        except OSError:
            pass
    return count

loop = NEW_LOOP()
threading.Thread(target=loop.run_forever, daemon=True).start()
print("parent", asyncio.run_coroutine_threadsafe(ask(), loop).result(), connections(), flush=True)
if os.fork() == 0:
    print("child", connections(), asyncio.run(ask()), flush=True)
    sys.exit()
os.wait()
print("parent", asyncio.run_coroutine_threadsafe(ask(), loop).result(), connections())
"""


@pytest.mark.parametrize("library", ["asyncio", "uvloop"])
def test_a_forked_child_neither_holds_nor_disturbs_its_parents_connections(provider, library):
    script = f"from {library} import new_event_loop as NEW_LOOP\n" + FORKING
    done = python("-W", "ignore::DeprecationWarning", "-c", script, provider.url)
    assert done.stdout.splitlines() == ["parent Done. 1", "child 0 Done.", "parent Done. 1"]
    assert done.stderr == ""


EXITING = """
import atexit, gc, inspect, sys

@atexit.register  # before toolpost's own, so that it runs after them
def print_open_generators():
    generators = filter(inspect.isasyncgen, gc.get_objects())
    print([each.__name__ for each in generators if each.ag_frame])

from toolpost import Agent, Model

agent = Agent(Model("m", protocol="chat", base_url=sys.argv[1]), store=":memory:")
print(agent.sync.run("Go").text)
"""


def test_no_generator_is_left_to_wake_its_loop_while_python_shuts_down(provider):
    """If that loop is uvloop's, in another thread, waking it can crash the process."""
    done = python("-c", EXITING, provider.url)
    assert (done.stdout, done.stderr) == ("Done.\n[]\n", "")
