"""The change that makes a data-parallel script invariant, with the numbers and lines of the script at hand."""

from __future__ import annotations

import ast
from collections.abc import Callable

from ...model import work
from ...model.findings import Fix, Location
from .findings import Parting

_FRAMEWORKS = {"transformers": "the Transformers trainer", "lightning": "Lightning", "accelerate": "Accelerate"}
_FOR_CAUSE = {
    "data-order": "Give a step a fixed number of microbatches, and choose their examples by step and index.",
    "rng": "Draw within the loop over microbatches, or in a dataset behind its sampler. There generators are keyed.",
    "collective": "Let InvariantDataParallel combine the microbatches. It does so in one fixed order.",
}


def fix_for(cause: str, parting: Parting, source_of: Callable[[Location], str]) -> Fix | None:
    summary = _FOR_CAUSE.get("rng" if cause.startswith("rng-") else cause)
    if summary is None or (parting.lead.is_invariant and cause == "collective"):
        return None
    return Fix(summary, change=tuple(_change(parting, source_of)))


def limits_of_cure(parting: Parting) -> list[str]:
    notes = []
    if parting.lead.parts:
        notes.append("InvariantDataParallel does not shard: it cures this only if each rank can hold the whole model.")
    if name := _FRAMEWORKS.get(parting.lead.framework or ""):
        notes.append(f"The change needs a training loop of your own, in place of the one that {name} runs or wraps.")
    return notes


def _change(parting: Parting, source_of: Callable[[Location], str]) -> list[str]:
    lead, batches = parting.lead, parting.larger.microbatches(parting.step)
    has_loader = work.LOADER in lead.lines
    size = len(batches[0].rows) if batches and batches[0].rows else "B"

    def removed(*keys: str) -> list[str]:
        places = dict.fromkeys((place.file, place.line) for key in keys for place in parting.made(key))
        lines = () if lead.framework else (source_of(Location(*place)) for place in places)
        return [f"- {line}" for line in lines if line]

    lines = []
    if not lead.is_invariant:
        lines += removed(work.DDP, work.ALL_REDUCE)
        lines += [f"+ {kept}" for line in removed(work.DDP) if (kept := unwrapped(line.removeprefix("- ")))]
        lines.append(f"+ parallel = samebits.InvariantDataParallel(model, microbatches={max(len(batches), 1)}, seed=0)")
    if has_loader:
        lines += removed(work.SAMPLER, work.LOADER)
        lines.append(f"+ loader = DataLoader(dataset, batch_sampler=parallel.sampler(dataset, batch_size={size}))")
    inner = (
        ["+     for batch in parallel.batches(step, loader):", "+         loss_of(model, batch).backward()"]
        if has_loader
        else [
            "+     for index in parallel.microbatches(step):",
            "+         loss_of(model, get_batch(step, index)).backward()",
        ]
    )
    return [*lines, "  for step in range(steps):", "      optimizer.zero_grad()", *inner, "      optimizer.step()"]


def unwrapped(line: str) -> str | None:
    """What must stay of a line such as `model = DDP(Net())`, which makes the model as well as wrapping it."""
    try:
        statements = ast.parse(line := line.strip()).body
    except (SyntaxError, ValueError):  # it is one line of several
        return None
    match statements:
        case [ast.Assign(targets=[target], value=ast.Call(args=[inner, *_]))]:
            name, model = (ast.get_source_segment(line, part) for part in (target, inner))
            return None if name == model else f"{name} = {model}"
    return None
