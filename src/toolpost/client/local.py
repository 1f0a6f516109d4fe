"""`local/` models: a GGUF file served inside this process by llama.cpp."""

import atexit
import secrets
import socket
import threading
from pathlib import Path
from typing import Any

from toolpost.protocols.errors import ProviderError
from toolpost.system.extras import MissingExtraError, needs

_CONTEXT_TOKENS = 8192

_servers: dict[str, tuple[Any, str]] = {}
_loading = threading.Lock()
atexit.register(_servers.clear)  # llama.cpp's threads must stop before the interpreter does


def serve(name: str) -> tuple[str, str]:
    """The server's address and key, for a path or Hugging Face's `owner/repository/file.gguf`."""
    with _loading:
        if name not in _servers:
            try:
                _servers[name] = _start(_file(name))
            except MissingExtraError as error:
                raise _cannot_load(str(error)) from None
        server, key = _servers[name]
        return server.listening_address, key


def _cannot_load(problem: str) -> ProviderError:
    return ProviderError(problem, 400, "local_model")


def _file(name: str) -> Path:
    path = Path(name).expanduser()
    if path.is_file():
        return path
    pieces = name.split("/", 2)
    if len(pieces) < 3 or name.startswith(("/", ".", "~")) or not name.endswith(".gguf"):
        raise _cannot_load(
            f"There is no file {path}. Write local/PATH.gguf or local/OWNER/REPOSITORY/FILE.gguf."
        )
    with needs("local"):
        from huggingface_hub import hf_hub_download
    try:
        return Path(hf_hub_download("/".join(pieces[:2]), pieces[2]))  # shows its own progress bar
    except Exception as error:
        cause = type(error).__name__
        raise _cannot_load(
            f"{name} is not a file here, and downloading it from the hub failed ({cause})."
        ) from None


def _start(path: Path) -> tuple[Any, str]:
    with needs("local"):
        import xllamacpp
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    key = secrets.token_urlsafe()  # with no key, the server takes requests from any web page
    settings: Any = xllamacpp.CommonParams()
    settings.model.path = str(path)
    settings.hostnames, settings.port, settings.api_keys = ["127.0.0.1"], port, [key]
    settings.n_ctx, settings.use_jinja, settings.verbosity = _CONTEXT_TOKENS, True, 0
    try:
        return xllamacpp.Server(settings), key
    except RuntimeError:
        raise _cannot_load(
            f"llama.cpp cannot load {path}. Check that it is a whole GGUF file."
        ) from None
