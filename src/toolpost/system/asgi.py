"""Running an ASGI app from the command line."""

import gc
import ipaddress
import os
import signal
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from toolpost.basics.errors import ToolpostError, UsageError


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
        _in_workers(lambda: uvicorn.Server(config).run([listener]), workers)


def _in_workers(run: Callable[[], None], count: int) -> None:
    """Uvicorn's own workers are spawned, and so could share no memory.

    They stop together, so that one which dies holding a shared lock cannot hang the others.
    """
    import multiprocessing.connection

    def work() -> None:
        def stop_with_parent() -> None:
            if parent := multiprocessing.parent_process():
                parent.join()
                os.kill(os.getpid(), signal.SIGTERM)

        threading.Thread(target=stop_with_parent, daemon=True).start()
        with suppress(KeyboardInterrupt):
            run()

    if "fork" not in multiprocessing.get_all_start_methods():
        raise UsageError("--workers needs a system that can fork. Run several gateways instead.")
    workers = [multiprocessing.get_context("fork").Process(target=work) for _ in range(count)]
    for worker in workers:
        worker.start()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with suppress(KeyboardInterrupt):
            multiprocessing.connection.wait([worker.sentinel for worker in workers])
            raise ToolpostError("A worker ended, so the others were stopped.")
    finally:
        for worker in workers:
            worker.terminate()
        for worker in workers:
            worker.join()
