"""A stand-in for a model, so that the desk starts with no key. It looks for a few words."""

import json
import re

from toolpost import Message
from toolpost.testing import ScriptedModel, Turn, call


def scripted_model() -> ScriptedModel:
    return ScriptedModel(_reply, repeat=True)


def _reply(messages: list[Message]) -> Turn:
    if results := messages[-1].results:
        return _in_words(results[-1].text)
    prompt = messages[-1].text
    order = re.search(r"\bA\d{4}\b", prompt.upper())
    amount = re.search(r"\b\d+(\.\d+)?\b", prompt)
    words = set(re.findall(r"\w+", prompt.lower()))
    if "refund" in words and order and amount:
        return call("refund_order", order_id=order[0], amount=amount[0])
    if "refund" in words and order:
        return f"How much? Write, for example: Refund 20 for order {order[0]}."
    if "exchange" in words and order and " for " in prompt:
        item = prompt.rpartition(" for ")[2].removeprefix("a ").strip(" .").capitalize()
        return call("exchange_order", order_id=order[0], item=item)
    if "ticket" in words:
        return call("open_ticket", title=prompt.rpartition(":")[2].strip())
    if "tickets" in words:
        return call("list_tickets")
    if order:
        return call("get_order", order_id=order[0])
    if "orders" in words:
        return call("list_orders")
    return call("search_help", question=prompt)


def _in_words(result: str) -> str:
    if result.startswith("Repeat:"):
        return "That was already done, so I have not done it again."
    try:
        found = json.loads(result.splitlines()[-1])
    except ValueError:
        return _apology(result.removeprefix("Error: "))
    rows = found if isinstance(found, list) else [found]
    return "\n".join(map(_sentence, rows)) or "I found nothing. Ask me to open a ticket."


def _apology(result: str) -> str:
    """A result is worded for a model, which would put it in its own words for the customer."""
    if "only once" in result:
        return "That was already done for this order, so I have not done it again."
    if "already waiting" in result:
        return "That is already waiting for approval."
    if "the limit 'refunds'" in result:
        return "Sorry, that would go over the daily limit on refunds."
    if "a person denied" in result:
        return f"Sorry, that was declined. {result.partition('Reason: ')[2]}".strip()
    if "were undone" in result or "No step had" in result:
        why = re.sub(r"Its step \w+ is \w+\. | (These steps|No step had).*", "", result)
        return f"Sorry, I could not make the exchange, and you have not been charged. {why}"
    if re.search("Invalid arguments|Do not try|Another try|confirmation expired", result):
        return "Sorry, I could not do that."
    return "Sorry: " + result.removeprefix("Not run: ").replace("This customer has", "You have")


def _sentence(row: dict[str, str]) -> str:
    if "item" in row:
        return "{id}: {item}, ${total}, {status}.".format(**row)
    if "refunded" in row:
        return "I have refunded ${refunded} for order {order_id}.".format(**row)
    if "exchanged_for" in row:
        return "Your {exchanged_for} is on its way, and I have charged ${charged}.".format(**row)
    if "body" in row:
        return row["body"]
    return "Ticket {id} is open: {title}".format(**row)
