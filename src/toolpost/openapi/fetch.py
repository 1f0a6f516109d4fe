"""Getting a description from a file, a URL or a dict."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from yarl import URL

from toolpost.basics.errors import UpstreamError, UsageError
from toolpost.openapi import yaml_loader
from toolpost.openapi.description import Description
from toolpost.openapi.http import NoReplyError, Request, exchange, web_address
from toolpost.system.config_files import read_text
from toolpost.system.threads import block_on

Source = str | os.PathLike[str] | Mapping[str, Any]

MAX_DESCRIPTION_BYTES = 128 * 2**20
_FETCH_SECONDS = 60


def read(source: Source, api: URL | None, headers: Mapping[str, str]) -> Description:
    """`headers` belong to `api`, and go with the request for a description only if it is there."""
    if isinstance(source, Mapping):
        return Description(dict(source), "The description")
    if not isinstance(source, str | os.PathLike) or "\n" in str(source):
        raise UsageError("A description is given as a file's path, a URL or a dict.")
    if not str(source).lower().startswith(("http://", "https://")):
        label = os.fspath(source)
        return Description(_parse(_read_file(label), label), label)
    url = web_address(str(source), "The description's URL")
    label = str(url.origin().with_path(url.path))  # the rest may hold a credential
    is_at_api = api is not None and api.origin() == url.origin()
    text = _fetch(url, headers if is_at_api else {}, label)
    return Description(_parse(text, label), label, url)


def _read_file(path: str) -> str:
    file = Path(path).expanduser()
    if os.path.isfile(file) and file.stat().st_size > MAX_DESCRIPTION_BYTES:
        raise UsageError(f"{path} is larger than {MAX_DESCRIPTION_BYTES >> 20} MiB.")
    return read_text(path)


def _fetch(url: URL, headers: Mapping[str, str], label: str) -> str:
    fetching = exchange(
        Request("GET", url, headers),
        connect_seconds=_FETCH_SECONDS,
        total_seconds=_FETCH_SECONDS,
        limit=MAX_DESCRIPTION_BYTES,
        follow_redirects=not headers,
    )
    try:
        reply = block_on(fetching)
    except NoReplyError as error:
        raise UpstreamError(f"{label} cannot be fetched: {error}.") from None
    if reply.status in (401, 403) and not headers:
        raise UpstreamError(
            f"{label} cannot be fetched: it answered {reply.status_line}. "
            "Save it to a file, or give load both headers and a base_url on the same server."
        )
    if not reply.is_success:
        raise UpstreamError(f"{label} cannot be fetched: it answered {reply.status_line}.")
    if reply.unread:
        raise UpstreamError(f"{label} cannot be fetched: {reply.unread}.")
    try:
        return reply.body.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError(f"{label} is not UTF-8.") from None


def _parse(text: str, label: str) -> Any:
    start = text.lstrip()[:1]
    if start == "<":
        raise UsageError(
            f"{label} is a web page, not a description. "
            "Give the JSON or YAML that the page shows, which is often /openapi.json."
        )
    suffix = Path(label).suffix.lower()
    is_json = suffix == ".json" or (start == "{" and suffix not in (".yaml", ".yml"))
    try:
        return json.loads(text) if is_json else yaml_loader.parse(text)
    except yaml.MarkedYAMLError as error:
        raise UsageError(f"{label} is not valid YAML{_yaml_fault(error, text)}.") from None
    except (yaml.YAMLError, ValueError) as error:
        kind, problem = "JSON" if is_json else "YAML", str(error).splitlines()[0]
        raise UsageError(f"{label} is not valid {kind}: {problem}.") from None
    except RecursionError:
        raise UsageError(f"{label} nests too deeply to be read.") from None


def _yaml_fault(error: yaml.MarkedYAMLError, text: str) -> str:
    mark = error.problem_mark
    if mark is None:
        return f": {error.problem}"
    if text[mark.index : mark.index + 1] == "\t":  # PyYAML does not say which character it was
        return f", at line {mark.line + 1}: it has a tab where only spaces are allowed"
    return f", at line {mark.line + 1}: {error.problem}"
