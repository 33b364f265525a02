"""Turns the lines of a kernel log into faults. A burst of lines is one."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from ...model.findings import Location
from ...model.wording import as_facts
from ..catalogue import Catalogue, Signature
from ..evidence import ACTIONS, HARDWARE, Fault, Gpu, cite, pci_address
from ..text.patterns import Pattern
from ..text.prefixes import Said, parse
from ..text.scanning import Cue
from ..text.windows import Line

MOST_BURSTS = 2000  # of a file, for each kind of burst
_BURST_SECONDS, _BOOT_SECONDS = 120, 600
_DOUBTFUL_LINES = 3
_XID_CUE = r"Xid \([^)]{1,30}\): (?:%s)\b"
# Each has a cue of its own, so that a flood of one hides no other.
_FLOODING_XIDS = (13, 31, 43, 45, 63, 74, 92, 94, 109, 119)
_OTHER_XIDS = "|".join(str(code) for code in range(1000) if code not in _FLOODING_XIDS)
_XID = re.compile(r"\bXid \((?:PCI:)?([0-9a-fA-F:]*)[^)]*\): (\d{1,4})\b(?:, pid=(\d{1,9}))?(.*)")
_UPTIME = re.compile(r"\[ *(\d{1,10}\.\d+)\] |^\d+,\d+,(\d{1,16}),")
_LINE = re.compile(
    r"(?:<\d+>)?\[ *\d+\.\d{3,}\]|\[\w{3} \w{3} +\d+ \d\d:\d\d:\d\d \d{4}\]|\[(?:\w{3} ?\d+ \d\d:\d\d| *\+\d+\.\d+)\]"
    r"|\d{4}-\d\d-\d\dT[\d:]{8},\d{6}"
)
_SURE_LINE = re.compile(r"kernel: |kern +:\w+ *: |\d+,\d+,\d+,[-c+][^;]*;")
_WORDS = re.compile(
    r"NVRM|nvidia[-_ :]|nvswitch|Linux version|\bpci(?:eport)? \d|\busb \d|audit: |IPv6: |EXT4-fs|XFS \(|systemd\[1\]"
    r"|ACPI|mlx\d_|docker0|\bveth|\beth\d|nvme\d|amdgpu|perf: |Call Trace|promiscuous mode|overlayfs|\bBIOS|\bx86/"
)


def may_be_kernel_log(text: bytes) -> bool:
    return Pattern.of(f"kernel|{_SURE_LINE.pattern}|{_WORDS.pattern}").is_in(text)


def is_kernel_log(lines: list[Said]) -> bool:
    """A job's log can have the same stamps, so those need the kernel's words too."""
    if any(said.program == "kernel" for said in lines):
        return sum(said.program is not None or said.logged is not None for said in lines) > 0.5 * len(lines)
    if sum(_starts(_SURE_LINE, said) for said in lines) > 0.3 * len(lines):
        return True
    stamped = [said for said in lines if _starts(_LINE, said) or said.body.startswith(("NVRM:", "nvidia-"))]
    return len(stamped) > 0.6 * len(lines) and any(_WORDS.search(said.text) for said in stamped)


def _starts(pattern: re.Pattern[str], said: Said) -> bool:
    return any(pattern.match(text) for text in (said.body, said.text))


@dataclass(frozen=True)
class _Event:
    cause: str
    action: str
    says: str
    advice: str | None
    cited: Location
    code: int | None = None
    role: str = "fault"

    @property
    def weight(self) -> tuple[bool, bool, bool, int]:
        """XID 154 says what to do about another error."""
        is_cause = self.action != "none" and self.code != 154
        return is_cause, self.role != "vague", self.cause in HARDWARE, ACTIONS.index(self.action)


@dataclass
class _Burst:
    host: str | None
    first: float | None  # on the wall's clock if the log has it, and else since the boot
    last: float | None
    is_since_boot: bool
    events: dict[tuple[int | None, str], _Event] = field(default_factory=dict)
    addresses: dict[str, dict[tuple[int | None, str], None]] = field(default_factory=dict)
    pids: set[int] = field(default_factory=set)
    processes: dict[str, None] = field(default_factory=dict)
    lines: int = 0


class KernelReader:
    def __init__(self, file: str, catalogue: Catalogue) -> None:
        self._file, self._catalogue = file, catalogue
        self._open: dict[tuple[str | None, str], _Burst] = {}
        self._bursts: dict[str, list[_Burst]] = {}
        self._host: str | None = None
        self._booted: dict[str | None, float] = {}
        self._boot_time: float | None = None  # when the uptime was 0
        self._boots = 0
        self._boot_lines: dict[str | None, int] = {}
        self.dropped = 0
        self.cues = self._cues(catalogue)

    @classmethod
    @functools.lru_cache(maxsize=2)
    def _cues(cls, catalogue: Catalogue) -> Sequence[Cue]:
        xids = [Cue(f"XID {code}", _XID_CUE % code, cls._take_xid) for code in _FLOODING_XIDS]
        xids.append(Cue("XID", _XID_CUE % _OTHER_XIDS, cls._take_xid))
        signatures = catalogue.cues_of("kernel", cls._take)
        site = [cue for cue, s in zip(signatures, catalogue.of_log("kernel"), strict=True) if s.role == "harmless"]
        return [*site, *xids, *(cue for cue in signatures if cue not in site)]

    def faults(self) -> list[Fault]:
        bursts = [burst for bursts in self._bursts.values() for burst in bursts]
        return sorted(map(self._fault, bursts), key=lambda fault: fault.cited[0].line)

    def _take_xid(self, line: Line) -> None:
        said = parse(line.data)
        if match := _XID.search(said.text):
            address, code, pid, details = match.groups()
            meaning = self._catalogue.meaning(int(code), details)
            cited = cite(self._file, line.number, said.text)
            event = _Event(meaning.cause, meaning.action, meaning.says, meaning.advice, cited, int(code))
            self._add("device", said, event, {"pci": address, "pid": pid or ""})

    def _take(self, line: Line, signature: Signature) -> None:
        said, fields = parse(line.data), signature.fields_in(line.data)
        (time, is_since_boot), role = _time_of(said), signature.role
        if role == "start":
            if "Linux version" in said.text:
                self._boots, self._boot_lines[said.host] = self._boots + 1, line.number
            self._booted[said.host] = time or 0
        elif role == "fact":
            self._host = fields.get("host", self._host)
            if "epoch" in fields and time is not None and is_since_boot:
                self._boot_time = float(fields["epoch"]) - time
        elif role != "harmless":
            booted = 0 if is_since_boot else self._booted.get(said.host)
            if signature.usual_at_boot and booted is not None and (time or 0) - booted < _BOOT_SECONDS:
                return
            cited = cite(self._file, line.number, said.text)
            code = int(fields["code"][:9]) if fields.get("code", "").isdecimal() else None
            says = signature.says or "logged a line that the site knows as a fault"
            event = _Event(signature.cause, signature.what_to_do, says, signature.advice, cited, code, role)
            self._add(
                "device" if signature.cause in HARDWARE or signature.no_device else signature.name, said, event, fields
            )

    def _add(self, family: str, said: Said, event: _Event, fields: dict[str, str]) -> None:
        time, is_since_boot = _time_of(said)
        burst = self._open.get((said.host, family))
        if burst is None or (time is not None and burst.last is not None and abs(time - burst.last) > _BURST_SECONDS):
            burst = self._open[said.host, family] = _Burst(said.host, time, time, is_since_boot)
            kind = self._bursts.setdefault(event.says, [])
            kind.append(burst)
            if len(kind) > MOST_BURSTS:
                self.dropped += 1
                del kind[1]
        key = event.code, event.says
        burst.events.setdefault(key, event)
        burst.last, burst.lines = time if time is not None else burst.last, burst.lines + 1
        if (
            re.fullmatch(r"[0-9a-fA-F]{1,8}(:[0-9a-fA-F]{1,2}){1,2}", fields.get("pci", ""))
            and len(burst.addresses) < 100
        ):
            burst.addresses.setdefault(pci_address(fields["pci"]), {})[key] = None
        if fields.get("pid", "").isdecimal() and len(burst.pids) < 1000:
            burst.pids.add(int(fields["pid"][:9]))
            burst.processes.update({fields["process"]: None} if "process" in fields else {})

    def _fault(self, burst: _Burst) -> Fault:
        events, host = list(burst.events.values()), burst.host or self._host
        lead = max(events, key=lambda event: event.weight)
        stated = [event.action for event in events if event.code == 154 and event.action != "none"]
        action = max([lead.action, *stated], key=ACTIONS.index)
        struck = [address for address, keys in burst.addresses.items() if (lead.code, lead.says) in keys]
        offset = 0.0 if not burst.is_since_boot else self._boot_time if self._boots <= 1 else None
        first, last = (None if offset is None or time is None else time + offset for time in (burst.first, burst.last))
        facts = {
            "process": ", ".join(list(burst.processes)[:5]),
            "lines": str(burst.lines) * (burst.lines > 1),
            "then": "the node was rebooted" * (self._boot_lines.get(burst.host, 0) > lead.cited.line),
            "uptime": f"{burst.first:.0f} s" if burst.first is not None and first is None else "",
        }
        return Fault(
            lead.cause,
            action,
            lead.says if struck or lead.cause != "gpu-fault" else f"has a GPU that {lead.says}",
            tuple(dict.fromkeys([lead.cited, *(event.cited for event in events[:4])]))[:4],
            host,
            tuple(Gpu(host, address) for address in struck),
            first,
            last,
            is_logged=True,
            xids=tuple(sorted({event.code for event in events if event.code is not None})),
            pids=frozenset(burst.pids),
            is_minor=lead.role == "hint" or action == "none",
            is_doubtful=lead.role == "vague" and burst.lines >= _DOUBTFUL_LINES,
            advice=lead.advice,
            facts=as_facts(facts),
        )


def _time_of(said: Said) -> tuple[float | None, bool]:
    """And whether it counts from the boot."""
    if (time := said.time) is not None:
        return time, False
    match = _UPTIME.search(said.text[:120])
    return (None, False) if match is None else (float(match[1] or int(match[2]) / 1e6), True)
