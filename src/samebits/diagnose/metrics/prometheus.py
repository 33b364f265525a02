"""Asks a live Prometheus. It only reads, and follows no redirect, so that the token goes nowhere else."""

from __future__ import annotations

import base64
import concurrent.futures
import contextlib
import http.client
import json
import math
import re
import threading
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Mapping
from dataclasses import dataclass, field

from ...model.errors import FormatError, UsageError
from ...model.wording import duration
from ..text.windows import windows
from .files import MAX_QUERY_BYTES, is_scrape, read_query, read_scrape
from .series import METRICS, NEWER_NAMES, Metrics

DEFAULT_TIMEOUT = 30.0
_MOST_PORT = 65_535
_POINTS, _SHORTEST_STEP, _LONGEST_STEP, _MOST_POINTS = 360, 30, 300, 10_000
_PAGES = ("/graph", "/query", "/api/v1", "/api/v1/query", "/api/v1/query_range")  # that people copy from a browser


@dataclass(frozen=True)
class Asking:
    since: float | None = None
    until: float | None = None
    token: str | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    timeout: float = DEFAULT_TIMEOUT


def is_url(source: str) -> bool:
    return source.lower().startswith(("http://", "https://"))


def shown(url: str) -> str:
    """Without a password or a query."""
    scheme, _, rest = url.partition("://")
    return f"{scheme}://{rest.rpartition('@')[2].partition('?')[0].partition('#')[0]}"


def fetch_metrics(url: str, start: float, end: float, asking: Asking, metrics: Metrics) -> list[str]:
    """Returns the server's warnings. An exporter's own /metrics is read as one scrape."""
    base, headers = shown(url).rstrip("/"), _headers(url, asking.token)
    if (port := re.match(r"\w+://[^/]*:(\d+)(?:/|$)", base)) and int(port[1][:9]) > _MOST_PORT:
        raise UsageError(f"{base} has a port over {_MOST_PORT}")
    if base.endswith("/metrics"):
        if is_scrape(data := _get(base, base, headers, asking.timeout)):
            read_scrape(windows([data]), base, metrics)
        return []
    base = next(
        (base.removesuffix(page) for page in sorted(_PAGES, key=len, reverse=True) if base.endswith(page)), base
    )
    step = math.ceil(max(min((end - start) / _POINTS, _LONGEST_STEP), _SHORTEST_STEP, (end - start) / _MOST_POINTS))
    selector = ",".join(f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in asking.labels.items())
    warnings = []
    for name in METRICS:
        # The maximum misses no short spike, and ends where the samples do, without Prometheus's five minutes of grace.
        names = filter(None, (name, NEWER_NAMES.get(name)))
        query = " or ".join(f"max_over_time({each}{{{selector}}}[{step}s])" for each in names)
        first = end - step * math.floor((end - start) / step)
        arguments = urllib.parse.urlencode(
            {"query": query, "start": f"{first:.3f}", "end": f"{end:.3f}", "step": step}, errors="replace"
        )
        data = _get(f"{base}/api/v1/query_range?{arguments}", base, headers, asking.timeout)
        if not data.strip():
            raise FormatError(f"{base} gave an empty reply")
        warnings += read_query(data, base, metrics, name)
    return list(dict.fromkeys(warnings))


def _headers(url: str, token: str | None) -> dict[str, str]:
    if token:
        return {"Authorization": f"Bearer {token}"}
    user, at, _ = url.partition("://")[2].rpartition("@")
    return {"Authorization": f"Basic {base64.b64encode(urllib.parse.unquote_to_bytes(user)).decode()}"} if at else {}


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: object, **__: object) -> None:
        return None


def _get(url: str, name: str, headers: dict[str, str], timeout: float) -> bytes:
    """In a thread, since a socket's timeout does not end a reply that trickles."""
    reply = concurrent.futures.Future[bytes]()

    def ask() -> None:
        try:
            reply.set_result(_ask(url, name, headers, timeout + 1))
        except BaseException as error:
            reply.set_exception(error)

    threading.Thread(target=ask, daemon=True).start()
    try:
        return reply.result(timeout)
    except concurrent.futures.TimeoutError:
        advice = "raise --timeout, or ask for less with --since or --label"
        raise UsageError(f"{name} is too slow: it gave no whole reply within {duration(timeout)}; {advice}") from None


def _ask(url: str, name: str, headers: dict[str, str], timeout: float) -> bytes:
    try:
        request = urllib.request.Request(url, headers=headers)
        with urllib.request.build_opener(_NoRedirects).open(request, timeout=timeout) as response:
            data: bytes = response.read(MAX_QUERY_BYTES + 1)
    except urllib.error.HTTPError as error:
        raise UsageError(f"{name} answered {error.code} {error.reason}: {_explanation(error)}") from None
    except (OSError, http.client.HTTPException, ValueError, OverflowError) as error:
        raise UsageError(f"cannot ask {name}: {getattr(error, 'reason', error)}") from None
    if len(data) > MAX_QUERY_BYTES:
        raise UsageError(f"{name} replied with over {MAX_QUERY_BYTES >> 20} MiB; ask for less with --since or --label")
    return data


def _explanation(error: urllib.error.HTTPError) -> str:
    if error.code in (401, 403):
        return "it wants a token that it accepts, in --token-file or SAMEBITS_PROMETHEUS_TOKEN"
    if error.code in range(300, 400):
        with contextlib.suppress(ValueError):
            target = urllib.parse.urljoin(error.url, error.headers.get("Location", ""))
            return f"if {shown(target)[:200]} is the right address, give that"
    try:
        text = error.read(2000).decode(errors="replace")
        return (
            str(json.loads(text)["error"])[:300] if text.startswith('{"status"') else text.strip()[:200] or "no reason"
        )
    except (OSError, http.client.HTTPException, ValueError, OverflowError, KeyError, RecursionError):
        return "no reason"
