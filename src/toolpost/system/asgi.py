"""Running an ASGI app from the command line."""

import gc
import ipaddress
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from toolpost.basics.errors import ToolpostError, UsageError

_SHUTDOWN_SECONDS = 30  # after a worker's requests have drained, for what it must still store


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def serve(
    app: Any,
    host: str,
    port: int,
    drain_seconds: int,
    announce: Callable[[str], None],
    workers: int = 1,
) -> None:
    """Serve until SIGINT or SIGTERM, then let open requests finish. Stalled clients are cut."""
    import uvicorn

    from toolpost.system.slow_clients import ImpatientProtocol

    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        raise UsageError(
            f"Cannot listen on {host}:{port}: {error}. Choose another --port."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    announce(f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}")
    config = uvicorn.Config(
        app,
        log_level="warning",
        access_log=False,
        server_header=False,
        http=ImpatientProtocol,
        ws="none",
        timeout_keep_alive=75,
        timeout_graceful_shutdown=drain_seconds,
    )
    gc.freeze()  # what was loaded stays, so collections need not look at it
    if workers == 1:
        uvicorn.Server(config).run([listener])
    else:
        _in_workers(uvicorn.Server(config).run, listener, workers, drain_seconds)


def _in_workers(
    run: Callable[[list[socket.socket]], None], listener: socket.socket, count: int, drain: int
) -> None:
    """Uvicorn's own workers are spawned, and so could share no memory.

    They stop together, since one may have died holding a lock that they share.
    """
    import multiprocessing.connection

    parent = os.getpid()

    def stop_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGTERM)

    def work() -> None:
        threading.Thread(target=stop_with_parent, daemon=True).start()
        with suppress(KeyboardInterrupt):
            run([listener])

    if "fork" not in multiprocessing.get_all_start_methods():
        raise UsageError("--workers needs a system that can fork. Run several gateways instead.")
    workers = [multiprocessing.get_context("fork").Process(target=work) for _ in range(count)]
    for worker in workers:
        worker.start()
    listener.close()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with suppress(KeyboardInterrupt):
            multiprocessing.connection.wait([worker.sentinel for worker in workers])
            raise ToolpostError("A worker ended, so the others were stopped.")
    finally:
        for worker in workers:
            worker.terminate()
        give_up = time.monotonic() + drain + _SHUTDOWN_SECONDS
        for worker in workers:
            worker.join(max(0, give_up - time.monotonic()))
            worker.kill()
