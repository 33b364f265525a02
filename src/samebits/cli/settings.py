"""Options from `[tool.samebits]` in pyproject.toml, beneath the flags."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated, Any

import msgspec

from ..diagnose import DEFAULT_IDLE_MINUTES, DEFAULT_IDLE_PERCENT
from ..model.errors import UsageError
from ..model.files import decode_text
from ..runs.store import DEFAULT_LIMIT_BYTES, DEFAULT_NAME, Store
from ..watch import DEFAULT_GRACE, DEFAULT_HANG_TIMEOUT, DEFAULT_RESTARTS
from .values import parse_duration, parse_size

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_MAX_FILE_BYTES = 1 << 20
_DURATIONS = ("timeout", "max-time", "hang-timeout", "grace")


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True, rename="kebab"):
    guarantee: str | None = None  # rerun, unless there is a baseline
    resume_with: str = ""
    local: tuple[str, ...] = ()
    nproc: str | tuple[int, ...] = (1, 2, 3)
    against: str | None = None
    update: bool = False
    versus: str | tuple[str, ...] | None = None
    revisions: str | None = None
    vary: str | tuple[str, ...] | None = None
    steps: Annotated[int, msgspec.Meta(ge=1, le=2**31)] = 20
    runs: Annotated[int, msgspec.Meta(ge=2)] = 2
    timeout: Annotated[float, msgspec.Meta(gt=0)] | None = None
    pin: str | tuple[str, ...] = ()
    max_launches: Annotated[int, msgspec.Meta(ge=2)] | None = None
    max_time: Annotated[float, msgspec.Meta(gt=0)] | None = None
    max_restarts: Annotated[int, msgspec.Meta(ge=0)] = DEFAULT_RESTARTS
    hang_timeout: Annotated[float, msgspec.Meta(gt=0)] = DEFAULT_HANG_TIMEOUT
    grace: Annotated[float, msgspec.Meta(gt=0)] = DEFAULT_GRACE
    replay: bool = False
    no_replicas: bool = False
    on_incident: str | None = None
    events: str | None = None
    metrics: str | None = None
    exclude_file: str | None = None
    leader: str | None = None
    signatures: str | tuple[str, ...] = ()
    kernel_log: str | None = None
    token_file: str | None = None
    idle_percent: Annotated[float, msgspec.Meta(gt=0)] = DEFAULT_IDLE_PERCENT
    idle_minutes: Annotated[float, msgspec.Meta(gt=0)] = DEFAULT_IDLE_MINUTES
    require: str | tuple[str, ...] = ()
    skip: str | tuple[str, ...] = ()
    compile: bool = False
    factor: Annotated[float, msgspec.Meta(gt=0)] | None = None
    memory: str | int | None = None
    keep: tuple[str, ...] = ()
    store: str = DEFAULT_NAME
    store_limit: str | int = DEFAULT_LIMIT_BYTES
    quiet: bool = False
    json: bool = False
    html: str | None = None
    junit: str | None = None
    github: bool | None = None

    @property
    def signature_files(self) -> tuple[str, ...]:
        return (self.signatures,) if isinstance(self.signatures, str) else self.signatures

    def open_store(self) -> Store:
        try:
            path = Path(self.store).expanduser()
        except RuntimeError:
            raise UsageError(f"the store {self.store} is in a home folder that is not known") from None
        return Store(path, Path.cwd(), parse_size(str(self.store_limit), "--store-limit"))


def load_settings(flags: dict[str, Any]) -> Settings:
    given = {name: value for name, value in flags.items() if value not in (None, ())}
    return msgspec.structs.replace(_from_file(Path("pyproject.toml")), **given)


def _from_file(path: Path) -> Settings:
    if not path.is_file():
        return Settings()
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise UsageError(f"{path} is larger than 1 MiB")
    data = path.read_bytes()
    text = decode_text(data)
    if "samebits" not in text:  # then its faults are none of our business
        return Settings()
    try:
        tools = tomllib.loads(text).get("tool")
        table = tools.get("samebits", {}) if isinstance(tools, dict) else {}
        for key in _DURATIONS if isinstance(table, dict) else ():
            if isinstance(table.get(key), str):
                table[key] = parse_duration(table[key], f"[tool.samebits] in {path}: {key}")
        settings = msgspec.convert(table, Settings)
    except msgspec.ValidationError as error:
        keys = ", ".join(Settings.__struct_encode_fields__)
        raise UsageError(f"[tool.samebits] in {path}: {error}. The keys are {keys}.") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from None
    for key, value in table.items():
        if any("\0" in str(part) for part in (value if isinstance(value, list) else [value])):
            raise UsageError(f"[tool.samebits] in {path}: {key} holds a null character, which no path or command can")
    return settings
