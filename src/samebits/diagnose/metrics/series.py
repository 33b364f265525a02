"""DCGM's series, sorted by GPU. Equal columns are kept once, so a cluster's many zeros take no room."""

from __future__ import annotations

import itertools
import math
import statistics
from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ...model.errors import FormatError
from ...model.findings import Location
from ...model.numbers import is_time
from ..evidence import Gpu, cite, pci_address

MAX_SAMPLES = 12_000_000  # that differ

UTILISATION, ENGINE, MEMORY_USED = "DCGM_FI_DEV_GPU_UTIL", "DCGM_FI_PROF_GR_ENGINE_ACTIVE", "DCGM_FI_DEV_FB_USED"
XID, TEMPERATURE, CLOCK = "DCGM_FI_DEV_XID_ERRORS", "DCGM_FI_DEV_GPU_TEMP", "DCGM_FI_DEV_SM_CLOCK"
POWER, TIME_TOO_HOT = "DCGM_FI_DEV_POWER_USAGE", "DCGM_FI_DEV_THERMAL_VIOLATION"
SLOWDOWNS = ("DCGM_FI_DEV_CLOCK_THROTTLE_REASONS", "DCGM_FI_DEV_CLOCKS_EVENT_REASONS")
DOUBLE_BIT, SINGLE_BIT = "DCGM_FI_DEV_ECC_DBE_VOL_TOTAL", "DCGM_FI_DEV_ECC_SBE_VOL_TOTAL"
REMAP_FAILED, REMAPPED = "DCGM_FI_DEV_ROW_REMAP_FAILURE", "DCGM_FI_DEV_UNCORRECTABLE_REMAPPED_ROWS"
REPAIRS_PENDING = ("DCGM_FI_DEV_ROW_REMAP_PENDING", "DCGM_FI_DEV_RETIRED_PENDING")
LINK_RECOVERIES, PCIE_REPLAYS = "DCGM_FI_DEV_NVLINK_RECOVERY_ERROR_COUNT_TOTAL", "DCGM_FI_DEV_PCIE_REPLAY_COUNTER"
LINK_ERRORS = "DCGM_FI_DEV_NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL"
XID_COUNT, HEALTH = "DCGM_EXP_XID_ERRORS_COUNT", "DCGM_EXP_GPU_HEALTH_STATUS"
METRICS = (
    *(UTILISATION, ENGINE, MEMORY_USED, XID, TEMPERATURE, CLOCK, POWER, TIME_TOO_HOT, *SLOWDOWNS, DOUBLE_BIT),
    *(SINGLE_BIT, REMAP_FAILED, REMAPPED, *REPAIRS_PENDING, LINK_RECOVERIES, PCIE_REPLAYS, LINK_ERRORS),
    *(XID_COUNT, HEALTH),
)
NEWER_NAMES = {  # of DCGM 4.6, for the same fields in the same units. An exporter uses the name that it is given.
    UTILISATION: "DCGM_FI_DEV_GPU_UTIL_RATIO",
    ENGINE: "DCGM_FI_PROF_GR_ENGINE_UTIL_RATIO",
    XID: "DCGM_FI_DEV_XID_ERROR",
    TEMPERATURE: "DCGM_FI_DEV_GPU_TEMP_CELSIUS",
    POWER: "DCGM_FI_DEV_BOARD_POWER_WATTS",
    REMAP_FAILED: "DCGM_FI_DEV_ROW_REMAP_FAILED",
    REMAPPED: "DCGM_FI_DEV_ROW_REMAP_UNCORRECTABLE_TOTAL",
    REPAIRS_PENDING[1]: "DCGM_FI_DEV_PAGE_RETIRED_PENDING",
    LINK_RECOVERIES: "DCGM_FI_DEV_NVLINK_RECOVERY_ERROR_TOTAL",
    PCIE_REPLAYS: "DCGM_FI_DEV_PCIE_REPLAY_TOTAL",
    LINK_ERRORS: "DCGM_FI_DEV_NVLINK_CRC_FLIT_ERROR_TOTAL",
}
_OLDER_NAMES = {newer: older for older, newer in NEWER_NAMES.items()}
_HOSTS = ("Hostname", "hostname", "exported_hostname", "kubernetes_node", "node", "nodename")
_JOBS = ("hpc_job", "slurm_job_id", "jobid", "job_id")
_USUAL_INTERVAL = 60.0


def is_blank(value: float) -> bool:
    """DCGM writes "not known" as a number near the top of each of its types."""
    return not math.isfinite(value) or 0x7FFFFFF0 <= value < 2**31 or 2**47 <= value < 2**47 + 16 or abs(value) > 9.2e18


@dataclass(frozen=True)
class Series:
    name: str
    times: array[float]  # 0 for a scrape that has no time
    values: array[float]
    holder: str | None  # the pod or job
    part: str  # the MIG instance
    share: float  # of the GPU
    source: str
    line: int
    subject: str = ""  # the XID that it counts, or the error of its health check

    def cited(self, text: str) -> Location:
        return cite(self.source, self.line, f"{self.name} {text}")


@dataclass
class Device:
    gpu: Gpu
    model: str
    series: dict[str, list[Series]] = field(default_factory=dict)

    def points(self, name: str) -> list[tuple[float, float]]:
        """Over all its series: a new pod or a new XID begins a new one."""
        parts = [zip(series.times, series.values, strict=True) for series in self.series.get(name, ())]
        return list(parts[0]) if len(parts) == 1 else sorted(itertools.chain(*parts))

    def has_other_than_zero(self, name: str) -> bool:
        return any(any(series.values) for series in self.series.get(name, ()))

    def cited(self, name: str, text: str) -> Location:
        return max(self.series[name], key=lambda series: max(series.values)).cited(text)

    def every_series(self) -> Iterator[Series]:
        return itertools.chain.from_iterable(self.series.values())

    @property
    def last_seen(self) -> float:
        return max(series.times[-1] for series in self.every_series())


class Metrics:
    def __init__(self) -> None:
        self.devices: dict[tuple[str | None, str], Device] = {}
        self._columns: dict[int, array[float]] = {}
        self.size = 0  # in samples

    def add(
        self, labels: Mapping[str, str], times: Sequence[float], values: Sequence[float], source: str, line: int = 0
    ) -> None:
        name, identity = labels.get("__name__", ""), labels.get("gpu") or labels.get("UUID") or labels.get("device")
        name = _OLDER_NAMES.get(name, name)
        if not max(values, default=math.inf) + abs(sum(values)) < 0x7FFFFFF0:
            kept = [place for place, value in enumerate(values) if not is_blank(value)]
            times, values = [times[place] for place in kept], [values[place] for place in kept]
        if name not in METRICS or not values:
            return
        if not (is_time(min(times)) and is_time(max(times)) and math.isfinite(sum(times))):
            raise FormatError(f"{source} has a sample of {name} whose time is not in seconds since 1970")
        host = (
            next(filter(None, map(labels.get, _HOSTS)), None) or labels.get("instance", "").rpartition(":")[0] or None
        )
        key = host, identity or ""
        if key not in self.devices:
            index = int(labels["gpu"][:4]) if labels.get("gpu", "").isdecimal() else None
            self.devices[key] = Device(Gpu(host, _address(labels), index), labels.get("modelName", ""))
        slices, whole = labels.get("GPU_I_PROFILE", "")[:1], 4 if "A30" in labels.get("modelName", "").split() else 7
        share = min(int(slices) / whole, 1.0) if slices.isdecimal() else 1.0
        columns = self._shared(times), self._shared(values)
        subject = labels.get("xid") or labels.get("health_error_code", "")
        series = Series(name, *columns, _holder(labels), labels.get("GPU_I_ID", ""), share, source, line, subject[:80])
        self.devices[key].series.setdefault(name, []).append(series)
        self.size += 40  # what the series itself takes
        if self.size > MAX_SAMPLES:
            raise FormatError(f"{source} has too many samples; ask for a shorter time or fewer nodes")

    @property
    def interval(self) -> float:
        """Between two samples."""
        every = (series.times for device in self.devices.values() for series in device.every_series())
        some = itertools.islice((times for times in every if len(times) > 1), 50)
        gaps = [later - earlier for times in some for earlier, later in itertools.pairwise(times[:20])]
        return statistics.median(gaps) if any(gaps) else _USUAL_INTERVAL

    def _shared(self, numbers: Sequence[float]) -> array[float]:
        column = array("d", numbers)
        known = self._columns.setdefault(hash(column.tobytes()), column)
        if known is column or known != column:
            self.size += len(column)
            return column
        return known


def _address(labels: Mapping[str, str]) -> str | None:
    try:
        return pci_address(labels.get("pci_bus_id", "")[:20])
    except ValueError:
        return None


def _holder(labels: Mapping[str, str]) -> str | None:
    """Where Prometheus has put its own `pod`, the exporter's, the workload's is in `exported_pod`."""
    if job := next(filter(None, map(labels.get, _JOBS)), None):
        return f"job {job}"
    prefix = "exported_" * ("exported_pod" in labels)
    pod = labels.get(f"{prefix}pod") or labels.get("pod_name")
    container = labels.get(f"{prefix}container", "")
    if not pod or "dcgm" in pod or "dcgm" in container or container == "exporter":
        return None
    namespace = labels.get(f"{prefix}namespace") or labels.get("namespace") or labels.get("pod_namespace")
    return f"pod {namespace}/{pod}" if namespace else f"pod {pod}"
