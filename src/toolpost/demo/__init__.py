"""The order desk that `toolpost demo` shows. `toolpost.demo:agent` names it for other commands."""

from pathlib import Path


def __getattr__(name: str) -> object:
    if name != "agent":
        raise AttributeError(name)
    from toolpost.demo.desk import make_agent, make_model

    return make_agent(Path(".toolpost"), make_model())
