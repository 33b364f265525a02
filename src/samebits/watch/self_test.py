"""A short test of this node. Only a wrong answer or a device's own error fails it; what cannot be tried is skipped."""

from __future__ import annotations

import errno
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from ..model.findings import Finding, Report, Verdict
from ..model.installing import install_command
from ..model.pulses import node_name
from ..model.wording import count, listed
from .nvml import gpu_problems

_KNOWN_ANSWERS = Path(__file__).parents[1] / "probe" / "known_answers.py"
_RUN = "import runpy, sys; del sys.path[0]; runpy.run_path(sys.argv[1], run_name='__main__')"
_SECONDS = 120
_DISK_BYTES = 16 << 20
_DISK_FAULTS = (errno.EIO, errno.ENOSPC, errno.EDQUOT, errno.ESTALE)


@dataclass(frozen=True)
class Result:
    name: str
    outcome: str  # "passed", "failed" or "skipped"
    text: str
    cause: str = "unknown"

    @property
    def has_failed(self) -> bool:
        return self.outcome == "failed"


def run_self_test(python: str = sys.executable, folders: Sequence[str] = ()) -> list[Result]:
    """`python` is the one that has torch."""
    return [*_computations(python), *map(_disk, folders or [tempfile.gettempdir()]), _gpu_health()]


def _computations(python: str) -> Iterator[Result]:
    """In a process of its own, which a broken device may hang or crash."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SAMEBITS_")}
    try:
        command = [python, "-c", _RUN, str(_KNOWN_ANSWERS)]
        ran = subprocess.run(command, capture_output=True, timeout=_SECONDS, env=environment, stdin=subprocess.DEVNULL)
    except subprocess.TimeoutExpired as error:
        has_begun = bool(error.stdout)  # else it may be a slow file system from which torch is imported
        yield Result("computation", "failed" if has_begun else "skipped", f"no answer in {_SECONDS} s", "hang")
        return
    except OSError as error:
        yield Result("computation", "skipped", f"cannot run {python}: {error.strerror}")
        return
    yield from (
        msgspec.json.decode(line, type=Result) for line in ran.stdout.splitlines() if line.startswith(b'{"name"')
    )
    if ran.returncode:
        last = "".join(ran.stderr.decode(errors="replace").strip().splitlines()[-1:])
        yield Result("computation", "skipped", last or f"it ended with status {ran.returncode}")


def _disk(folder: str) -> Result:
    name, data = f"disk {folder}", os.urandom(_DISK_BYTES)
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)  # so that it is read from the disk
            file.seek(0)
            is_intact = file.read() == data
    except OSError as error:
        return Result(name, "failed" if error.errno in _DISK_FAULTS else "skipped", str(error.strerror), "storage")
    if not is_intact:
        return Result(name, "failed", "other bytes were read than were written", "storage")
    return Result(name, "passed", f"{_DISK_BYTES >> 20} MiB written and read back")


def _gpu_health() -> Result:
    if not (gpus := gpu_problems()):
        return Result("GPU health", "skipped", "NVML finds no GPU")
    if sick := [f"GPU {index}: {listed(problems)}" for index, problems in gpus.items() if problems]:
        return Result("GPU health", "failed", "; ".join(sick), "gpu-fault")
    return Result("GPU health", "passed", f"NVML knows of no fault in {count(len(gpus), 'GPU')}")


def report_of_self_test(results: Sequence[Result]) -> Report:
    node, failed = node_name(), [result for result in results if result.has_failed]
    has_computed = all(result.outcome == "passed" for result in results if result.name == "computation")
    verdict = Verdict.FAULTY if failed else Verdict.HEALTHY if has_computed else Verdict.INCONCLUSIVE
    how = {Verdict.FAULTY: "failed", Verdict.HEALTHY: "passed", Verdict.INCONCLUSIVE: "could not do all of"}[verdict]
    findings = [Finding(r.cause, f"{r.name}: {r.text}.", action="exclude-node", node=node) for r in failed]
    if verdict is Verdict.INCONCLUSIVE:
        why = next(result.text for result in results if result.name == "computation" and result.outcome != "passed")
        how_to = f", or add it here: {install_command('torch')}" if why.endswith("named 'torch'") else "."
        advice = f"Run it where torch is installed{how_to}"
        findings = [Finding("environment", f"Nothing was computed: {why}.", advice=advice)]
    facts = tuple((result.name, f"{result.outcome}: {result.text}") for result in results)
    summary = f"{node} {how} its self-test."
    return Report(guarantee=None, verdict=verdict, summary=summary, findings=tuple(findings), facts=facts)
