"""The reports for when there is nothing to compare."""

from __future__ import annotations

from collections.abc import Mapping

from ...analysis.baseline import changes_between
from ...model.findings import Finding, Report, Verdict
from ...model.platforms import Platform
from ...model.wording import count
from .comparing import compare
from .snapshot import Snapshot

_STORE_IT = "Store it, and commit the file: pytest --samebits-update."


def no_baseline() -> Report:
    return _inconclusive("There is no baseline yet.", Finding("unknown", "Nothing was compared.", advice=_STORE_IT))


def other_platforms(others: Mapping[str, Snapshot], now: Snapshot) -> Report:
    """`others` are by the names of their files."""
    changes = {name: _changes(other.platform, now.platform) for name, other in others.items()}
    nearest = min(others, key=lambda name: len(changes[name]))
    parting = compare(others[nearest], now)
    facts = (
        ("nearest", nearest),
        ("changed", "; ".join(changes[nearest]) or "nothing that both have recorded"),
        ("against it", parting.summary if parting else "The bits are the same."),
    )
    advice = f"{_STORE_IT} To skip such tests instead, set samebits_unknown_platform = skip in pytest's configuration."
    if others[nearest].platform.threads != now.platform.threads:
        advice += " To have one thread count everywhere, call torch.set_num_threads() in conftest.py."
    finding = Finding(
        "platform", f"It is stored for {count(len(others), 'other platform')}.", facts=facts, advice=advice
    )
    return _inconclusive("There is no baseline for this platform.", finding)


def _changes(first: Platform, second: Platform) -> list[str]:
    changes = changes_between(first, second)
    battery = ["another release of samebits' test ops"] if first.battery != second.battery else []
    return [clause for clause in changes.clauses if clause not in changes.program] + battery


def no_step(passes: int) -> Report:
    summary = f"The block made {count(passes, 'backward pass', 'backward passes')}, and no optimizer's step."
    advice = (
        "Put the loop inside the block, in this process. If it has no torch.optim optimizer, or compiles the "
        "optimizer's step, call samebits.step() after each update."
    )
    return _inconclusive("No step was seen.", Finding("unknown", summary, advice=advice))


def no_value(advice: str) -> Report:
    return _inconclusive("There is nothing to compare.", Finding("unknown", "No value was given.", advice=advice))


def _inconclusive(summary: str, finding: Finding) -> Report:
    return Report(guarantee="baseline", verdict=Verdict.INCONCLUSIVE, summary=summary, findings=(finding,))
