"""A provider on a loopback socket, which plays a script and records what it is sent."""

import asyncio
import json
import threading
from dataclasses import dataclass, field

from aiohttp import web

from support import wire
from toolpost import Model


@dataclass
class Raw:
    body: bytes | str | dict | list = (
        b""  # in a list, a number is a pause and an Event is waited for
    )
    status: int = 200
    content_type: str | None = "text/event-stream"
    headers: dict = field(default_factory=dict)
    then: str = "end"  # or "hang", or "cut"


def error(status, message="no", **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return Raw({"error": {"message": message}}, status, "application/json", headers)


def paused(first, rest, go_on):
    """A streamed Chat Completions reply that stops after its first words, until `go_on` is set."""
    ending = wire.sse([wire.chunk({"content": rest}), wire.chunk({}, "stop")], done=True)
    return Raw([wire.sse([wire.chunk({"content": first})]), go_on, ending])


def recorded(row):
    return Raw(row["body"], row["status"], row["content_type"])


@dataclass
class Seen:
    protocol: str
    path: str
    headers: dict
    raw: bytes
    left: threading.Event = field(
        default_factory=threading.Event
    )  # the client closed the connection early
    sent: int = 0

    @property
    def body(self):
        return json.loads(self.raw)

    @property
    def exchanges(self):
        return wire.exchanges(self.protocol, self.body)

    @property
    def results(self):
        return [result for *_, result in self.exchanges]


class Provider:
    def __init__(self):
        self.requests = []
        self.checks_requests = True
        self.script("Done.")
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.url = asyncio.run_coroutine_threadsafe(self._start(), self._loop).result()

    def script(self, *turns):
        """Play these in order. The last one repeats."""
        queue = list(turns)
        self.answer = lambda seen: queue.pop(0) if len(queue) > 1 else queue[0]

    def by_results(self, turns):
        """Choose each turn by how many results the request holds, so that runs can share it."""
        self.answer = lambda seen: turns.get(len(seen.exchanges), "Done.")

    def model(self, protocol="chat", name="m", **options):
        return Model(name, protocol=protocol, base_url=self.url, **{"retries": 0} | options)

    @property
    def last(self):
        return self.requests[-1]

    def close(self):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        for seen in self.requests if self.checks_requests else ():
            if seen.protocol:
                wire.exchanges(seen.protocol, seen.body)

    async def _start(self):
        app = web.Application(client_max_size=2**27)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(
            app, handler_cancellation=True, shutdown_timeout=0.05, access_log=None
        )
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=2048).start()
        return f"http://127.0.0.1:{self._runner.addresses[0][1]}"

    async def _handle(self, request):
        protocol = {"completions": "chat", "messages": "messages", "responses": "responses"}.get(
            request.path.split("/")[-1]
        )
        headers = {name.lower(): value for name, value in request.headers.items()}
        self.requests.append(
            seen := Seen(protocol, request.raw_path, headers, await request.read())
        )
        try:
            turn = self.answer(seen)
            turn = await turn if asyncio.iscoroutine(turn) else turn
            if not isinstance(turn, Raw):
                stream = bool(seen.body.get("stream"))
                body = wire.WRITE[protocol](
                    wire.Turn(turn) if isinstance(turn, str) else turn, stream
                )
                turn = Raw(body, content_type="text/event-stream" if stream else "application/json")
            return await self._play(request, seen, turn)
        except (asyncio.CancelledError, ConnectionError):
            seen.left.set()
            raise

    async def _play(self, request, seen, turn):
        typed = {"content-type": turn.content_type} if turn.content_type else {}
        response = web.StreamResponse(status=turn.status, headers=turn.headers | typed)
        await response.prepare(request)
        for part in turn.body if isinstance(turn.body, list) else [turn.body]:
            if isinstance(part, int | float):
                await asyncio.sleep(part)
            elif isinstance(part, threading.Event):
                while not part.is_set():
                    await asyncio.sleep(0.01)
            elif part:
                data = json.dumps(part) if isinstance(part, dict) else part
                await response.write(data.encode() if isinstance(data, str) else data)
                seen.sent += len(data)
        if turn.then == "hang":
            await asyncio.Future()
        if turn.then == "cut":
            await asyncio.sleep(0.05)
            request.transport.abort()
        return response
