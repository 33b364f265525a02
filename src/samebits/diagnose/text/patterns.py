"""Regular expressions over bytes, by RE2: linear in the text, whatever a log or a site's pattern holds."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import re2

_MEMORY_BYTES = 32 << 20  # for the automaton of all the signatures


def _options(captures: bool) -> re2.Options:
    options = re2.Options()
    options.encoding, options.log_errors = re2.Options.Encoding.LATIN1, False
    options.max_mem, options.never_capture = _MEMORY_BYTES, not captures
    return options


class Pattern:
    def __init__(self, text: str, captures: bool = True) -> None:
        self._compiled = re2.compile(text.encode(), _options(captures))
        self._names = {_as_text(name): number for name, number in self._compiled.groupindex.items()}

    @staticmethod
    @functools.cache
    def of(text: str) -> Pattern:
        return Pattern(text)

    @staticmethod
    def any_of(texts: Sequence[str]) -> Pattern:
        """To search many lines at once, so it captures nothing."""
        union = "|".join(f"(?:{text})" for text in texts)
        return Pattern(f"(?m){_without_names(union)}", captures=False)

    @staticmethod
    def problem_of(text: str) -> str | None:
        try:
            return "matches every line" if Pattern.of(text).is_in(b"") else None
        except re2.error as error:
            return f"is not a regular expression of RE2: {_as_text(error.args[0])}"

    def is_in(self, data: bytes) -> bool:
        return self._compiled.search(data) is not None

    def find(self, data: bytes, start: int, end: int) -> int | None:
        """Where the first match begins."""
        match = self._compiled.search(data, start, end)
        return None if match is None else int(match.start())

    def places(self, data: bytes, start: int, end: int) -> Iterator[int]:
        return (match.start() for match in self._compiled.finditer(data, start, end))

    def fields(self, data: bytes) -> dict[str, str]:
        """The named groups that took part. A name may end in digits, so that alternatives can share it."""
        match = self._compiled.search(data) if self._names else None
        values = ((name, match.group(number)) for name, number in self._names.items()) if match else ()
        return {name.rstrip("0123456789"): _as_text(value) for name, value in values if value is not None}


class PatternSet:
    def __init__(self, texts: Sequence[str]) -> None:
        self._set = re2.Set.SearchSet(_options(captures=False))
        for text in texts:
            self._set.Add(_without_names(text).encode())
        self._set.Compile()

    def matching(self, data: bytes) -> list[int]:
        return sorted(self._set.Match(data) or ())


def _without_names(text: str) -> str:
    return str(re2.sub(r"\(\?P<\w+>", "(?:", text))


def _as_text(value: bytes | str) -> str:
    return value if isinstance(value, str) else value.decode(errors="replace")
