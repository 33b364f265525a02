"""Finds the secrets in a store's URL and options, which no message may show."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

_URL_PASSWORD = re.compile(r"(://[^/:@\s]*:)([^@\s]+)(?=@)")
_URL_QUERY = re.compile(r"(://[^?\s]*)\?[^\s\"']*")
_SECRET_OPTION = re.compile("key|secret|token|pass|credential|auth|header|connection_string", re.IGNORECASE)


def secrets_of(url: str, options: Mapping[str, Any]) -> list[str]:
    """The longest first, since one may be part of another."""
    passwords = [piece for match in _URL_PASSWORD.finditer(url) for piece in match[2].split("/")]
    return sorted(filter(None, [*passwords, *_secrets_in(options)]), key=len, reverse=True)


def without_url_secrets(text: str) -> str:
    return _URL_QUERY.sub(r"\1", _URL_PASSWORD.sub(r"\1***", text))


def _secrets_in(options: Mapping[str, Any], is_secret: bool = False) -> Iterator[str]:
    for name, value in options.items():
        holds_secret = is_secret or bool(_SECRET_OPTION.search(str(name)))
        if isinstance(value, Mapping):
            yield from _secrets_in(value, holds_secret)
        elif holds_secret and isinstance(value, str):
            yield value.strip()  # a stray newline is quoted as an escape
