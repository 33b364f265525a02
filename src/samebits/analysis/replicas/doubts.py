"""Says why ranks that show no difference have still not been shown to be the same."""

from __future__ import annotations

from collections.abc import Sequence

from ...model.findings import Finding
from ...model.records import Record
from ...model.sharing import Use
from .advice import advice_on
from .holders import LeftOut, Reason
from .parting import Comparison
from .wording import left_out_texts, locations_of, names_of, some_names

_NOTHING_SHARED = {
    Reason.SHARDED: "Replicas exist with DDP, HSDP or Replicate placements. For a fully sharded job, check the rerun "
    "guarantee instead.",
    Reason.OWN: "If these are meant to be replicas, nothing makes them so: wrap the model in DistributedDataParallel. "
    "If they are averaged only at a later step, raise --steps.",
}
_OTHERWISE = "Check a job in which some ranks hold the same weights, or check the rerun guarantee instead."


def unranked(trainers: Sequence[Record]) -> Finding | None:
    ranks = [record.rank for record in trainers]
    advice = "Check the command that starts several ranks, such as torchrun --nproc-per-node 3 train.py."
    if len(ranks) == 1:
        return Finding("unknown", "Only one process trained, so there are no replicas to compare.", advice=advice)
    if len(set(ranks)) < len(ranks):
        summary = f"{len(ranks)} processes trained, but not as the ranks of one process group."
        return Finding("unknown", summary, advice="Check the command that starts one distributed job by itself.")
    return None


def doubt_about(
    comparison: Comparison, left_out: Sequence[LeftOut], framework: str | None, base: str
) -> Finding | None:
    if comparison.unaveraged:
        summary = "The ranks train apart, as local SGD does, and their weights were not averaged within these steps."
        return Finding("unknown", summary, advice="Raise --steps beyond the warm-up and the period of averaging.")
    if names := names_of(left_out, Reason.DOUBTFUL):
        summary = (
            f"{some_names(names)} began equal on the ranks and then parted, under an optimizer of their own. "
            "Nothing synchronises them, and nothing shows whether that is meant. All else agrees."
        )
        held = next(entry.held for entry in left_out if entry.name == names[0])
        made = locations_of([(held.lines, f"{held.name} is made here")], base)
        return Finding("unknown", summary, locations=made, advice=advice_on("outside", framework, held.name))
    if any(share.held.use is Use.TRAINED for share in comparison.compared):
        return None
    trained = [entry for entry in left_out if entry.held.use is Use.TRAINED]
    reasons = "; ".join(left_out_texts(trained)) or "the ranks train no weight that the probe can see"
    advice = next((text for reason, text in _NOTHING_SHARED.items() if names_of(trained, reason)), _OTHERWISE)
    return Finding("unknown", f"No two ranks share a trained weight: {reasons}.", advice=advice)
