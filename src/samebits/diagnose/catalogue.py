"""Signatures and the meanings of XIDs, from our TOML files and those of a site (docs/reference/signatures.md)."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec

from ..model.errors import UsageError
from ..model.files import decode_text
from .text.patterns import Pattern
from .text.scanning import Cue

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_MAX_FILE_BYTES = 1 << 20
_OURS = ("launchers", "errors", "peers", "kernel", "nvidia-smi", "xids")
_FORMS = {
    "pci": re.compile(r"[0-9a-fA-F]+(?::[0-9a-fA-F]+){0,2}|[0-9a-fA-F]+(?::[0-9a-fA-F]+){1,2}\.\w+"),
    "index": re.compile(r"[0-9]+"),
    "absent": re.compile(r"[0-9]+(?:, [0-9]+)*"),
    "epoch": re.compile(r"[0-9]{1,10}(?:\.[0-9]*)?"),
}

Cause = Literal[
    "user-code", "environment", "out-of-memory", "hang", "crash", "killed", "cancelled", "time-limit", "storage",
    "gpu-fault", "link-fault", "throttling", "straggler", "idle", "corruption", "collective", "unknown",
]  # fmt: skip
Action = Literal["none", "fix-job", "restart", "reset-gpu", "reboot-node", "exclude-node", "reclaim"]
Role = Literal[
    "fault", "vague", "timeout", "echo", "outside", "exit", "ended", "hint", "harmless", "start", "finished", "fact"
]

_USUAL_ACTIONS: dict[str, Action] = {
    **dict.fromkeys(("user-code", "environment", "out-of-memory", "storage", "time-limit", "collective"), "fix-job"),
    **dict.fromkeys(("gpu-fault", "link-fault"), "reset-gpu"),
    "throttling": "exclude-node",
}


def usual_action(cause: str) -> Action:
    return _USUAL_ACTIONS.get(cause, "restart")


class Signature(msgspec.Struct, frozen=True, forbid_unknown_fields=True, rename="kebab"):
    name: str
    pattern: str
    cause: Cause = "unknown"
    log: Literal["job", "kernel", "nvidia-smi"] = "job"
    role: Role = "fault"
    says: str = ""
    action: Action | None = None
    advice: str | None = None
    source: str = ""
    may_be_hardware: bool = False
    no_device: bool = False
    usual_at_boot: bool = False
    often_survived: bool = False

    @property
    def what_to_do(self) -> Action:
        return self.action or usual_action(self.cause)

    def fields_in(self, line: bytes) -> dict[str, str]:
        """Its named groups, but for those in which a site's pattern has caught something of another form."""
        fields = Pattern.of(self.pattern).fields(line).items()
        return {name: text for name, text in fields if name not in _FORMS or _FORMS[name].fullmatch(text)}


class Xid(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    codes: tuple[int, ...]
    says: str
    cause: Cause = "gpu-fault"
    action: Action = "reset-gpu"
    when: str = ""  # a pattern that the rest of the line must have
    advice: str | None = None
    source: str = ""


class _File(msgspec.Struct, forbid_unknown_fields=True):
    format: Literal[1] = 1
    source: str = ""
    signature: tuple[Signature, ...] = ()
    xid: tuple[Xid, ...] = ()


_UNLISTED = Xid((), "reported an error that samebits has no entry for", "unknown", "restart")


@dataclass(frozen=True, eq=False)
class Catalogue:
    """Of the entries that match a line, the first counts."""

    signatures: tuple[Signature, ...]
    xids: tuple[Xid, ...]

    def of_log(self, log: str) -> tuple[Signature, ...]:
        return tuple(signature for signature in self.signatures if signature.log == log)

    def cues_of(self, log: str, take: Callable[..., object]) -> list[Cue]:
        """`take` is a method of their reader, with the arguments `line` and `signature`."""
        return [Cue(s.name, s.pattern, functools.partial(take, signature=s)) for s in self.of_log(log)]

    def meaning(self, code: int, details: str = "") -> Xid:
        entries = (entry for entry in self.xids if code in entry.codes)
        return next((e for e in entries if not e.when or Pattern.of(e.when).is_in(details.encode())), _UNLISTED)


@functools.cache
def _ours() -> tuple[_File, ...]:
    folder = Path(__file__).with_name("data")
    return tuple(msgspec.convert(tomllib.loads((folder / f"{name}.toml").read_text("utf-8")), _File) for name in _OURS)


def load_catalogue(site_files: Sequence[str] = ()) -> Catalogue:
    """A site's entries come first, and replace ours of the same name."""
    files = [*map(_read_site_file, site_files), *_ours()]
    named: dict[str, Signature] = {}
    for file in files:
        for signature in file.signature:
            named.setdefault(signature.name, signature)
    return Catalogue(tuple(named.values()), tuple(entry for file in files for entry in file.xid))


def _read_site_file(path: str) -> _File:
    try:
        with open(path, "rb") as opened:
            data = opened.read(_MAX_FILE_BYTES + 1)
        if len(data) > _MAX_FILE_BYTES:
            raise UsageError(f"the signatures in {path} are larger than 1 MiB")
        text = decode_text(data)
        file = msgspec.convert(tomllib.loads(text), _File)
    except OSError as error:
        raise UsageError(f"cannot read the signatures in {path}: {error.strerror}") from None
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise UsageError(f"the signatures in {path} are not valid: {error}") from None
    for pattern in [*(entry.pattern for entry in file.signature), *(entry.when for entry in file.xid if entry.when)]:
        if problem := Pattern.problem_of(pattern):
            raise UsageError(f"the pattern {pattern!r} in {path} {problem}")
    return file
