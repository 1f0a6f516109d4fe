"""A model that repeats itself and tries again, and refuses what a provider would refuse."""

import asyncio
import json
import re

from simulation.shop import NEW_TOOLS, this_process
from toolpost.basics.messages import Message, Reply, Text, ToolCall, ToolResult, Usage, text_message
from toolpost.protocols.errors import ProviderError

_CONTEXT_MESSAGES = 30
_TOOLS = [
    "look",
    "look",
    "refund",
    "refund",
    "pay",
    "pay",
    "tip",
    "tip",
    "tip",
    "reserve",
    "credit",
    "payout",
]
_USAGE = Usage(100, 10)


def some_call(world, chat):
    """From few choices, so that calls meet. Orders change with time, and are alike in all shops."""
    random = world.random
    tool = random.choice([*_TOOLS, *NEW_TOOLS * 2] if world.version.has_new_tools else _TOOLS)
    if tool in ("tip", "reserve", "close"):
        return tool, {"ref": f"{chat}/{random.choice('aab')}"}
    order = {"ref": f"order-{int(world.elapsed / 40) + random.randrange(2)}."}
    if world.faults.at("spelling"):
        order["ref"] = order["ref"].upper()
    if tool == "refund":
        return tool, order | {"amount": random.choice([10, 20, 30])}
    return tool, order


def name_among(names, tool):
    return "pay_supplier" if tool == "pay" and "pay" not in names else tool


class ModelSession:
    """Stands in for the HTTP client."""

    spent = Usage(0, 0)

    def __init__(self, model):
        self.model = model
        self._world = this_process().world
        self._sent = []

    def explain(self, error):
        return error.message

    async def ask(self, messages, options, show):
        world = self._world
        self._check_history(messages)
        fault = world.faults.at("model")
        is_slow = fault == "slow model"
        await asyncio.sleep(world.faults.seconds(1, 30) if is_slow else world.random.random())
        if fault == "model error":
            raise ProviderError("It is overloaded.", 503)
        if len(messages) > _CONTEXT_MESSAGES:
            raise ProviderError("The prompt is too long.", 400, "context_length_exceeded")
        if not options.tools:
            return self._summary()
        reply = self._reply(messages, [spec.name for spec in options.tools])
        if fault == "cut reply":
            world.cut_labels.update(call.id for call in reply.calls)
            return Reply(reply, "length", usage=_USAGE)
        return Reply(reply, "calls" if reply.calls else "end", usage=_USAGE)

    def _reply(self, messages, offered):
        random = self._world.random
        prompts = [re.search(r"(chat-\d+) (words-\d+\.)( Tip\.)?", each.text) for each in messages]
        chat, words, wants_tip = [found for found in prompts if found][-1].groups()
        self._keep_summary(messages, chat)
        is_first = messages[-1].role == "user"
        if any("did not happen" in result.text for result in _results_in(messages[-1])):
            made = [(call.name, json.loads(call.arguments)) for call in messages[-2].calls]
        elif is_first and wants_tip:
            made = [("tip", {"ref": f"{chat}/a"})]
        elif random.random() < (0.9 if is_first else 0.3):
            made = [some_call(self._world, chat) for _ in range(random.choice([1, 1, 2, 3]))]
        else:
            return text_message("assistant", f"You said {words}")
        calls = [
            ToolCall(
                f"label-{self._world.next_number()}",
                name_among(offered, tool),
                json.dumps(arguments),
            )
            for tool, arguments in made
        ]
        return Message("assistant", (Text("Let me see."), *calls))

    def _summary(self):
        """It leaves everything out, so the model knows only what the journal adds."""
        self._world.tally["summaries"] += 1
        return Reply(text_message("assistant", f"As of {self._world.now!r}."), "end", usage=_USAGE)

    def _check_history(self, messages):
        require = self._world.require
        require(messages[: len(self._sent)] == self._sent, "a history changed what it had sent")
        self._sent = list(messages)
        owed = []
        for message in messages:
            given = [result.id for result in _results_in(message)]
            require(given == owed, "a history does not give each call one result, in order")
            owed = [call.id for call in message.calls]
        require(messages[-1].role != "assistant", "a history ends with the model's own words")

    def _keep_summary(self, messages, chat):
        text = next((each.text for each in messages if "As of " in each.text), "")
        if not text or "too many to list" in text:
            return
        summarised_at = float(re.search(r"As of ([\d.]+)\.", text)[1])
        self._world.summaries.append((chat, summarised_at, text))


def _results_in(message):
    return [part for part in message.parts if isinstance(part, ToolResult)]
