"""Says why a job that was started again could not be compared."""

from __future__ import annotations

import dataclasses
import os

from ...model.findings import Finding
from ...model.runs import Ending, Run
from .advice import how_to_resume
from .losses import Resumption, saving_and_loading

_TRAINED_ON = "The uninterrupted run trained on. Look at how the loop finds its first epoch and step."
_FAILED = "It failed in loading the checkpoint, or after that. Mend that failure, then check again."


def why_not_resumed(
    resumed: Run, gap: Finding | None, offset: int | None, resumption: Resumption, was_told: bool
) -> Finding:
    """`offset` is the step after which it went on, if that is known."""
    advice = how_to_resume(resumption.checkpoint, was_told)
    places = tuple(saving_and_loading(resumption))[:2]
    has_loaded = bool(resumption.loaded_at)
    if gap is None:
        what = "started from scratch" if offset == 0 else "did not go on from a checkpoint that was seen being saved"
        what = f"read a checkpoint, and {what} all the same" if has_loaded and offset == 0 else what
    elif resumed.ending in (Ending.IDLE, Ending.TIMED_OUT) and has_loaded and not resumed.trainers:
        advice = f"It had begun to load the checkpoint. {_TRAINED_ON} {gap.advice}"
        return dataclasses.replace(gap, advice=advice, locations=(*gap.locations, *places))
    elif resumed.ending is not Ending.EXITED or gap.cause not in ("crash", "unknown"):
        return gap
    elif resumed.status == 0 and has_loaded and not resumed.trainers:
        what = "read a checkpoint and ended without a step"
        advice = _TRAINED_ON
    else:
        advice = _FAILED if has_loaded else advice
        return dataclasses.replace(gap, advice=advice, locations=gap.locations or places)
    file = "".join(f"{os.path.basename(file.path)} " for file in resumption.checkpoint.files[-1:])
    summary = f"The job saved {file}{resumption.checkpoint.description}, but when started again it {what}."
    return Finding("unknown", summary, locations=places, advice=advice)
