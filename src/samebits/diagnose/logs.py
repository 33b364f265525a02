"""Reads one text. Every reader of lines listens to the same pass, since people paste all kinds into one file."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

from ..model.wording import count, listed
from .catalogue import Catalogue
from .evidence import Evidence
from .jobs.episodes import JobLog
from .jobs.reader import JobReader
from .jobs.signs import Episode
from .jobs.tone import alarm_at_end
from .nodes.kernel import KernelReader, is_kernel_log, may_be_kernel_log
from .nodes.smi import SmiReader, is_smi_output, may_be_smi_output
from .text.clocks import has_year
from .text.prefixes import Said, parse
from .text.scanning import FLOOD_LINES, scan
from .text.windows import LINE_BYTES, cleaned, windows

_SAMPLED_LINES, _SAMPLED_BYTES, _DATED_LINES = 150, 32 << 10, 3
_NOT_TEXT = bytes([*range(8), *range(14, 27), *range(28, 32)])


def read_log(
    head: bytes, pieces: Iterable[bytes], name: str, catalogue: Catalogue, evidence: Evidence
) -> list[Episode]:
    if b"<nvidia_smi_log" in head[:_SAMPLED_BYTES]:  # it may be all on one line
        head, pieces = head.replace(b"><", b">\r<"), (piece.replace(b"><", b">\r<") for piece in pieces)
    kernel, smi, reader = KernelReader(name, catalogue), SmiReader(name, catalogue), JobReader(name, catalogue)
    job = reader.log
    scanned = scan(windows(pieces), [kernel, smi, reader], job.on_window)
    job.finish()
    first, last = _samples(cleaned(head[:_SAMPLED_BYTES]), scanned.last.data[-_SAMPLED_BYTES:])
    episodes, faults = job.episodes, [*kernel.faults(), *smi.faults()]
    if is_kernel_log(first) or is_kernel_log(last):
        evidence.kinds.append("kernel log")
        episodes = [episode for episode in episodes if episode.ranks or episode.has_launcher]  # not the daemons'
    elif is_smi_output([*first, *last], head):
        evidence.kinds.append("nvidia-smi output")
        evidence.notes += [f"{name} shows {count(len(smi.gpus), 'GPU')} of {smi.attached}."] * (
            len(smi.gpus) < smi.attached
        )
        evidence.gaps += [f"{name} shows no GPU."] * (not smi.gpus)
    elif job.is_job_log or episodes:
        evidence.kinds.append("job log")
        _note_ending(job, scanned.last.data[-_SAMPLED_BYTES:], name, evidence)
    elif faults:
        evidence.kinds.append("kernel log" if kernel.faults() else "nvidia-smi output")
        evidence.gaps += [f"{name} may be only a part of a log."]
    else:
        evidence.gaps.append(f"{name} {_what_else(head)}.")
    evidence.faults += faults
    evidence.gpus |= smi.gpus
    outermost = (*first[:_DATED_LINES], *last[-_DATED_LINES:])
    evidence.dates += [time for said in outermost if (time := said.time) and has_year(time)][:1]
    if scanned.floods:
        floods = listed(scanned.floods)
        evidence.notes.append(
            f"{name} has over {FLOOD_LINES:,} lines of {floods}. Only its first and last such lines were read."
        )
    if dropped := job.dropped + kernel.dropped:
        evidence.notes.append(f"{name} has too many incidents to keep, so {dropped:,} earlier ones are left out.")
    return episodes


def _samples(start: bytes, end: bytes) -> tuple[list[Said], list[Said]]:
    """The first and last lines. A job may have a log for each rank, so few are parsed where the kind is plain."""
    first = list(itertools.islice(filter(bytes.strip, start.splitlines()), _SAMPLED_LINES))
    last = list(itertools.islice(filter(bytes.strip, reversed(end.splitlines())), _SAMPLED_LINES))[::-1]
    if not (may_be_smi_output([*first, *last]) or may_be_kernel_log(b"\n".join([*first, *last]))):
        first, last = first[:_DATED_LINES], last[-_DATED_LINES:]
    return [parse(row[:LINE_BYTES]) for row in first], [parse(row[:LINE_BYTES]) for row in last]


def _note_ending(job: JobLog, end: bytes, name: str, evidence: Evidence) -> None:
    if job.survived is not None:
        evidence.notes.append(
            f"The job went on after line {job.survived.line} of {name}: {job.survived.source[0][1][:150]}"
        )
    if job.doubted is not None:
        place, text = f"line {job.doubted.line} of {name}", job.doubted.source[0][1][:150]
        evidence.gaps.append(f"The log does not show whether the job survived {place}: {text}")
    if any(episode.has_failed for episode in job.episodes):
        return
    hints = [sign for episode in job.episodes for sign in episode.of_role("hint")][:1]
    evidence.gaps += [f"{hint.signature.says or hint.text}, at line {hint.cited.line} of {name}." for hint in hints]
    if not job.has_finished:
        evidence.unended.append(f"{name} shows neither a failure nor an end. The job still runs, hangs, or was killed.")
    elif job.doubted is None and (alarm := alarm_at_end(end)):
        evidence.gaps.append(f"{name} says that training has finished, but also: {alarm[:150]}")


def _what_else(head: bytes) -> str:
    sample = head[:_SAMPLED_BYTES]
    if head[257:262] == b"ustar" or head.startswith((b"PK\3\4", b"\x28\xb5\x2f\xfd", b"7z\xbc\xaf")):
        return "is an archive, or packed in a way that samebits does not read; unpack it first"
    if head.startswith(b"LPKSHHRH"):
        return "is a binary journal; pipe `journalctl -k -o short-iso --file` of it in"
    if len(sample.translate(None, _NOT_TEXT)) < 0.95 * len(sample):
        return "is binary data of no kind that samebits knows"
    return "is of no kind that samebits knows"
