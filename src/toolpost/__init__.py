"""Let a model call your functions, without letting it refund an order twice."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from toolpost.basics.errors import (
        ConflictError,
        ForbiddenError,
        NotFoundError,
        StoreError,
        ToolError,
        ToolpostError,
        UsageError,
    )
    from toolpost.basics.messages import File, Image, Message, Usage
    from toolpost.client.model import Model
    from toolpost.client.prices import Price
    from toolpost.machine.access import Principal
    from toolpost.machine.calls.record import Call
    from toolpost.machine.limits import Limits
    from toolpost.runtime.agent import Agent
    from toolpost.runtime.notifications.receivers import Notice, Webhook
    from toolpost.runtime.results import Delta, Run
    from toolpost.tools.context import Context
    from toolpost.tools.quota import Quota
    from toolpost.tools.tool import Tool, tool

__all__ = [
    "Agent",
    "Call",
    "ConflictError",
    "Context",
    "Delta",
    "File",
    "ForbiddenError",
    "Image",
    "Limits",
    "Message",
    "Model",
    "NotFoundError",
    "Notice",
    "Price",
    "Principal",
    "Quota",
    "Run",
    "StoreError",
    "Tool",
    "ToolError",
    "ToolpostError",
    "Usage",
    "UsageError",
    "Webhook",
    "tool",
]

# Names load on first use, so the command starts quickly and the gateway never imports a tool.
_HOMES = {
    "client.model": ["Model"],
    "client.prices": ["Price"],
    "basics.errors": [name for name in __all__ if name.endswith("Error")],
    "machine.limits": ["Limits"],
    "basics.messages": ["File", "Image", "Message", "Usage"],
    "runtime.agent": ["Agent"],
    "runtime.results": ["Delta", "Run"],
    "machine.calls.record": ["Call"],
    "runtime.notifications.receivers": ["Notice", "Webhook"],
    "machine.access": ["Principal"],
    "tools.context": ["Context"],
    "tools.quota": ["Quota"],
    "tools.tool": ["Tool", "tool"],
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(import_module(f"toolpost.{home}"), name)
                return globals()[name]
        raise AttributeError(f"module 'toolpost' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
