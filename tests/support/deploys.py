"""Versions of one refund tool, on one store."""

from toolpost import Agent, Context, tool


def by_order(ctx):
    return ctx.arguments["order"]


class Versions:
    def __init__(self, store):
        self.store = store
        self.paid = []  # each order, with its idempotency key
        self.answers = []  # what the next payments raise, if anything

    def pay(self, ctx, order):
        self.paid.append((order, ctx.idempotency_key))
        if self.answers and (error := self.answers.pop(0)):
            raise error
        return "Refunded."

    @property
    def orders(self):
        return [order for order, _ in self.paid]

    @property
    def keys(self):
        return [key for _, key in self.paid]

    def tool(self, default=..., **options):
        """With `default`, it has one more parameter."""

        def plain(ctx: Context, order: str | int, amount: int = 5):
            return self.pay(ctx, order)

        def longer(ctx: Context, order: str | int, amount: int = 5, memo: str | None = default):
            return self.pay(ctx, order)

        options = {"effect": "write", "name": "refund", "description": "Refund."} | options
        return tool(**options)(plain if default is ... else longer)

    def deploy(self, *others, model=None, **options):
        return Agent(model, [self.tool(**options), *others], store=self.store).sync
