"""Reads nvidia-smi's table, its -q form and its XML. All three are read as lines, so a cut-off one is no trouble."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from dataclasses import replace

from ..catalogue import Catalogue, Signature
from ..evidence import Fault, Gpu, cite, pci_address
from ..text.clocks import time_in
from ..text.patterns import Pattern
from ..text.prefixes import Said, parse
from ..text.scanning import Cue
from ..text.windows import MARGIN_BYTES, Line

_ADDRESS = r"[0-9A-Fa-f]{4,8}:[0-9A-Fa-f]{2}:[0-9A-Fa-f]{2}"
_GPU = (
    rf'(?:GPU |<gpu id=")(?P<pci>{_ADDRESS})\.\d(?:"|$)'
    rf"|\| +(?P<index>\d{{1,3}}) .{{5,45}}\| +(?P<pci2>{_ADDRESS})\.\d "
)
_BEGINNING = r"Timestamp {5,}: (?P<time>\w{3} \w{3} .{15,22})$|<timestamp>(?P<time2>[^<]{20,30})<|\| NVIDIA-SMI \d"
_ATTACHED = r"(?:Attached GPUs +: |<attached_gpus>)(?P<number>\d{1,4})"
_FIELD = re.compile(r"\s*(?:[|+<=]|[\w .()/-]{2,45} : |[A-Z][\w .()/-]{2,50}$|GPU [0-9A-F]{4})|\w{3} \w{3} +\d+ \d\d:")
_MARKS = ("NVSMI LOG", "NVIDIA-SMI", "<nvidia_smi_log")
_MARKED_LINES = 6
_SHOWS_HEALTH = re.compile(rb"HW Slowdown|_hw_slowdown|ECC Errors|<ecc_errors|Uncorr\. ECC")
_MOST_FAULTS = 20_000


def may_be_smi_output(lines: Sequence[bytes]) -> bool:
    text = b"\n".join(lines[:_MARKED_LINES])
    return any(mark.encode() in text for mark in _MARKS)


def is_smi_output(lines: list[Said], head: bytes) -> bool:
    """Many jobs print it first, so all of the sample must be of it."""
    is_marked = any(mark in said.body for said in lines[:_MARKED_LINES] for mark in _MARKS)
    is_all = sum(_FIELD.match(said.body) is not None for said in lines) > 0.93 * len(lines) - 1
    return is_marked and is_all and _SHOWS_HEALTH.search(head) is not None


class SmiReader:
    def __init__(self, file: str, catalogue: Catalogue) -> None:
        self._file = file
        self._time: float | None = None
        self._gpu, self._place = Gpu(), 0  # -q lists them in the order of their indices
        self._faults: dict[tuple[Gpu, str], Fault] = {}
        self.gpus: set[Gpu] = set()
        self.attached = 0
        self.cues = self._cues(catalogue)

    @classmethod
    @functools.lru_cache(maxsize=2)
    def _cues(cls, catalogue: Catalogue) -> Sequence[Cue]:
        return [
            *catalogue.cues_of("nvidia-smi", cls._take),
            Cue("nvidia-smi's GPUs", _GPU, cls._take_gpu),
            Cue("nvidia-smi", _BEGINNING, cls._take_beginning),
            Cue("nvidia-smi's counts", _ATTACHED, cls._take_count),
        ]

    def faults(self) -> list[Fault]:
        """The general word for a slowdown goes without saying beside a particular one."""
        slowed = {
            gpu for (gpu, name), fault in self._faults.items() if fault.cause == "throttling" and name != "smi-slowdown"
        }
        return [fault for (gpu, name), fault in self._faults.items() if name != "smi-slowdown" or gpu not in slowed]

    def _take_beginning(self, line: Line) -> None:
        above = " ".join(data.decode(errors="replace") for _, data in line.before(2))
        self._time, self._place = time_in(Pattern.of(_BEGINNING).fields(line.data).get("time", above)), 0

    def _take_count(self, line: Line) -> None:
        self.attached = int(Pattern.of(_ATTACHED).fields(line.data)["number"])

    def _take_gpu(self, line: Line) -> None:
        fields = Pattern.of(_GPU).fields(line.data)
        self._gpu = Gpu(parse(line.data).host, pci_address(fields["pci"]), int(fields.get("index", self._place)))
        self._place += 1
        if len(self.gpus) < _MOST_FAULTS:
            self.gpus.add(self._gpu)

    def _take(self, line: Line, signature: Signature) -> None:
        said, fields = parse(line.data), signature.fields_in(line.data)
        if signature.role == "harmless" or not _is_current(line, fields) or (not self.gpus and "Pending" in said.body):
            return
        gpus: tuple[Gpu, ...] = (self._gpu,) if self._gpu.pci and signature.cause != "environment" else ()
        if "pci" in fields:
            gpus = (
                Gpu(said.host, pci_address(fields["pci"]), int(fields["index"][:3]) if "index" in fields else None),
            )
            self._gpu = gpus[0]
        says = signature.says or "shows what the site knows as a fault"
        says = says if gpus or signature.cause == "environment" else f"has a GPU that {says}"
        key = gpus[0] if gpus else Gpu(said.host), signature.name
        if key in self._faults:
            self._faults[key] = replace(self._faults[key], until=self._time)
        elif len(self._faults) < _MOST_FAULTS:
            cited = (cite(self._file, line.number, " ".join(said.text.split())),)
            fault = Fault(signature.cause, signature.what_to_do, says, cited, said.host, gpus, self._time, self._time)
            self._faults[key] = replace(
                fault, is_state=True, advice=signature.advice, is_minor=signature.role == "hint"
            )


def _is_current(line: Line, fields: dict[str, str]) -> bool:
    """Errors are counted since the last reset, and again for the GPU's whole life. Only the former tell of now."""
    if "volatile" not in fields and "double" not in fields:
        return True
    above = line.window.data[max(line.start - MARGIN_BYTES // 32, 0) : line.start].lower()
    if above.rfind(b"volatile") <= max(above.rfind(b"aggregate"), above.rfind(b"</volatile")):
        return False
    return "double" not in fields or max(above.rfind(b"double bit"), above.rfind(b"<double_bit")) > above.rfind(
        b"single"
    )
