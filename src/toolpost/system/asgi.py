"""Running an ASGI app from the command line."""

import gc
import ipaddress
import socket
from collections.abc import Callable
from typing import Any

from toolpost.basics.errors import UsageError


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def serve(
    app: Any, host: str, port: int, drain_seconds: int, announce: Callable[[str], None]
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
    uvicorn.Server(config).run([listener])
