"""What can be said of a resume that differs, when nothing that was put back made it agree."""

from __future__ import annotations

from collections.abc import Sequence

from ...model.findings import Finding, Fix, Location
from ...model.resume import Gauge, Mismatch, Part
from ...model.wording import as_facts
from ..explain import measure
from ..locations import distinct_locations, relative_to
from .joining import Comparison
from .losses import Loss, Resumption, findings_for, first_to_differ, saving_and_loading

# If one of these differs, the resume has lost it, whatever else it has lost.
_EVIDENT = (Part.WEIGHTS, Part.BUFFERS, Part.OPTIMIZER)
_LISTED = 6
_NOT_PROVED = Fix("Not proved: this is plain to see, but no run in which it was put right agreed.")
_OUT_OF_REACH = (
    "Look for state that cannot be put back from outside: an iterator or a Python generator that is under way, a "
    "closure, a loader's workers, a library's own objects, files that the job appends to. "
    "samebits.Checkpointer can put back a DataLoader's epoch and its workers' generators."
)
_BOUNDS = (
    "Look at the loop's bounds: go on from the epoch or step after the saved one, and end where a whole run would."
)


def uncured(
    losses: Sequence[Loss] | None, plain: Comparison, resumption: Resumption, moved: Sequence[tuple[Gauge, str]]
) -> list[Finding]:
    """`losses` is all that differs after the resume, or None if no run has shown that."""
    checkpoint, first_batch = resumption.checkpoint, resumption.first_batch
    places = tuple(saving_and_loading(resumption))

    def finding(cause: str, summary: str, advice: str, *first: Location, **facts: str) -> Finding:
        rows = {"saved": checkpoint.description, **facts}
        return Finding(
            cause,
            summary,
            plain.step,
            locations=distinct_locations(iter((*first, *places))),
            fix=None if cause == "unknown" else _NOT_PROVED,
            size=measure(plain.found[0]) if plain.found else None,
            advice=advice,
            facts=as_facts(rows),
        )

    if not plain.found:
        summary = "The bits agree, but the resumed run ends at another step"
        for gauge, changes in (entry for entry in moved if entry[0].part is Part.POSITION):
            loop = (Location(relative_to(file, resumption.base), line, "this loop") for file, line in gauge.place)
            return [finding("state-data", f"{summary}: {changes}.", _BOUNDS, *loop)]
        return [finding("unknown", f"{summary}.", _BOUNDS)]
    if checkpoint.before_update and first_batch == checkpoint.step + 2:
        summary = f"The checkpoint is saved before the update of step {checkpoint.step + 1}, which is then never made."
        return [finding("state-other", summary, "Save after optimizer.step(), and after scheduler.step().")]
    evident = [loss for loss in losses or () if loss.mismatch.part in _EVIDENT]
    may_be_shuffled = losses is None or any(loss.mismatch.part is Part.GENERATOR for loss in losses)
    if first_batch not in (None, checkpoint.step + 1) and not may_be_shuffled:
        evident.append(Loss(Mismatch("", Part.POSITION, "the data"), (), plain))
    if evident:
        return findings_for(evident, resumption, _NOT_PROVED)
    names = dict.fromkeys(", ".join(loss.mismatch.keys[:1]) or loss.mismatch.holder for loss in losses or ())
    summary = f"What was lost was not found. It shows first in {first_to_differ(plain)}."
    return [finding("unknown", summary, _OUT_OF_REACH, differ=", ".join(list(names)[:_LISTED]))]
