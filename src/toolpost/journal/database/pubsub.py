"""Passing messages between processes through PostgreSQL's NOTIFY. Nothing here is stored."""

import asyncio
import logging
from collections.abc import Callable, Sequence

from toolpost.journal.database.base import Transaction

_CHANNEL = "toolpost_live"
_CHECK_SECONDS = 15  # of silence, after which the connection must show that it still works
_RETRY_SECONDS = 1

logger = logging.getLogger("toolpost")


def send(transaction: Transaction, messages: Sequence[str]) -> None:
    """Each message must be under 8,000 bytes."""
    sql = f"SELECT pg_notify('{_CHANNEL}', message) FROM unnest(?::text[]) AS message"
    transaction.execute(sql, (list(messages),))


async def listen(url: str, receive: Callable[[str], None], tried: Callable[[], None]) -> None:
    """Receive messages until cancelled. Those that are sent while the server is away are lost.

    `tried` is called after each attempt to begin listening, whatever came of it.
    """
    import psycopg

    while True:
        try:
            connecting = psycopg.AsyncConnection.connect(
                url, autocommit=True, connect_timeout=5, client_encoding="utf8"
            )
            async with await connecting as connection:
                while True:
                    async with asyncio.timeout(_CHECK_SECONDS):
                        await connection.execute(f"LISTEN {_CHANNEL}".encode())
                    tried()
                    async for notice in connection.notifies(timeout=_CHECK_SECONDS):
                        receive(notice.payload)
        except (psycopg.Error, TimeoutError) as error:
            logger.info("Replies are not streamed for now (%s).", type(error).__name__)
        tried()
        await asyncio.sleep(_RETRY_SECONDS)
