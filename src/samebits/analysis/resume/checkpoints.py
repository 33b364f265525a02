"""Finds the checkpoints in what a run did with files, and chooses those to resume from."""

from __future__ import annotations

import enum
import math
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...model.resume import Act, Approach, Happening
from ...model.sources import Place

# A folder that holds one of these is a checkpoint as a whole.
_FOLDER_MARKS = re.compile(r"\.metadata|trainer_state\.json|random_states_\d+\.pkl|.*\.distcp")
_STEPS_TO_SHOW = 2  # a lost scheduler shows only on the second resumed step


class Moment(str, enum.Enum):
    MID_EPOCH = "in mid-epoch"
    EPOCH_END = "at an epoch's end"
    UNKNOWN = ""  # the data comes from no DataLoader


@dataclass(frozen=True)
class Checkpoint:
    step: int  # how many had been made
    passes: int
    moment: Moment
    lines: tuple[Place, ...]  # that save it
    framework: str | None
    files: tuple[Happening, ...]  # each under its last name; empty if they are written in the background
    in_accumulation: bool  # gradients for the next step have been gathered already
    before_update: bool  # all of them have, and only the update is left
    grade: int  # how surely it is meant for resuming

    @property
    def description(self) -> str:
        return f"after step {self.step}" + (f" ({self.moment.value})" if self.moment.value else "")


def checkpoints_in(lead: Sequence[Happening], others: Sequence[Happening], steps_lag: bool) -> list[Checkpoint]:
    """From the happenings of the first trainer, and of all other processes.

    With `steps_lag`, the loop has no optimizer, so a step is noticed only at the next backward pass.
    """
    ends = [happening.passes for happening in lead if happening.act is Act.STEP]
    epochs = {happening.passes for happening in lead if happening.act is Act.EPOCH}
    gaps: dict[tuple[int, int], list[Happening]] = defaultdict(list)
    for happening in (*lead, *others):
        if happening.passes and not happening.background and happening.act in (Act.SAVE, Act.WRITE, Act.SNAPSHOT):
            step = sum(end <= happening.passes for end in ends) if steps_lag else happening.step
            gaps[step, happening.passes].append(happening)
    moves = [happening for happening in (*lead, *others) if happening.act is Act.MOVE]
    in_background = saves_in_background([*lead, *others])
    found = []
    for (step, passes), seen in sorted(gaps.items()):
        files = _under_last_names([happening for happening in seen if happening.path], moves)
        snapshots = [happening for happening in seen if happening.act is Act.SNAPSHOT]
        if not any(file.act is not Act.SNAPSHOT for file in files) and not (in_background and snapshots):
            continue
        saves = [happening for happening in seen if happening.act is Act.SAVE]
        first = max(saves or files or snapshots, key=lambda happening: happening.optimizer)
        moment = Moment.UNKNOWN if not epochs else Moment.EPOCH_END if passes in epochs else Moment.MID_EPOCH
        grade = 2 if any(happening.optimizer for happening in seen) else int(bool(saves or snapshots))
        is_between = passes > (ends[step - 1] if 0 < step <= len(ends) else 0)
        found.append(
            Checkpoint(
                step, passes, moment, first.lines, first.framework, files, is_between, passes in ends[step:], grade
            )
        )
    return found


def saves_in_background(happenings: Sequence[Happening]) -> bool:
    begins = min((happening.time for happening in happenings if happening.act is Act.SNAPSHOT), default=math.inf)
    return any(happening.is_written_in_background and happening.time >= begins for happening in happenings)


def background_files(happenings: Sequence[Happening]) -> tuple[Happening, ...]:
    """The last that was written in the background, and those beside it."""
    written = [happening for happening in happenings if happening.is_written_in_background]
    files = _under_last_names(written, [happening for happening in happenings if happening.act is Act.MOVE])
    last = [file for file in files if file.act is Act.SAVE][-1:] or files[-1:]
    marked = [file for file in files if _FOLDER_MARKS.fullmatch(os.path.basename(file.path))]
    return tuple(marked[-1:] or last)


def _under_last_names(files: Sequence[Happening], moves: Sequence[Happening]) -> tuple[Happening, ...]:
    renamed = []
    for file in sorted(files, key=lambda file: file.time):
        path = file.path
        for move in sorted((move for move in moves if move.time >= file.time), key=lambda move: move.time):
            is_rotation = not move.background and move.passes > file.passes  # a later save moves this one aside
            if not is_rotation and (path + os.sep).startswith(move.source + os.sep):
                path = move.path + path.removeprefix(move.source)
        renamed.append(Happening(**{**vars(file), "path": path}))
    return tuple(renamed)


def path_to_resume_from(files: Sequence[Happening]) -> str:
    """What `{checkpoint}` stands for: the file that holds everything, or else the folder."""
    if marked := [file.path for file in files if _FOLDER_MARKS.fullmatch(os.path.basename(file.path))]:
        return os.path.dirname(marked[-1])
    preferences = (
        [file for file in files if file.path.endswith(".ckpt")][-1:],
        [file for file in files if file.optimizer],
        [file for file in files if file.act is not Act.WRITE],
        files,
    )
    chosen = next(filter(None, preferences), ())
    paths = list(dict.fromkeys(file.path for file in chosen))
    is_one_of_copies = all(file.optimizer for file in chosen) and len({file.lines for file in chosen}) == len(paths)
    return "" if not paths else paths[0] if len(paths) == 1 or is_one_of_copies else os.path.commonpath(paths)


def in_order_of_trial(
    found: Sequence[Checkpoint], last_step: int, ways: Mapping[int, Approach]
) -> list[list[Checkpoint]]:
    """For each kind of checkpoint that is worth a trial, those of that kind, best first."""
    usable = [checkpoint for checkpoint in found if 0 < checkpoint.step < last_step]
    best = max((checkpoint.grade for checkpoint in usable), default=0)
    usable = [checkpoint for checkpoint in usable if checkpoint.grade == best]
    # State that has only just begun to move may still equal its initial value.
    usable.sort(key=lambda c: (c.step + _STEPS_TO_SHOW > last_step, c.step < min(3, last_step // 2), c.step))
    kinds: dict[object, list[Checkpoint]] = defaultdict(list)
    for checkpoint in usable:
        earliest = _earliest_line(ways.get(checkpoint.passes)) if checkpoint.moment is Moment.UNKNOWN else 0
        kinds[checkpoint.moment, checkpoint.in_accumulation, earliest].append(checkpoint)
    return list(kinds.values())


def _earliest_line(way: Approach | None) -> object:
    """After an epoch's last batch, the program goes back to the head of an outer loop."""
    return min(((p.name, p.line) for p in way.arrivals[0].lines), default=0) if way and way.arrivals else 0


def a_late_one(kinds: Sequence[Sequence[Checkpoint]], tried: Sequence[Checkpoint], last_step: int) -> Checkpoint | None:
    """Some state, such as the number of the epoch, is lost to no effect until the run has gone on for a while."""
    latest = max(checkpoint.step for checkpoint in tried)
    later = [c for kind in kinds for c in kind if latest < c.step <= last_step - _STEPS_TO_SHOW]
    roomy = [checkpoint for checkpoint in later if checkpoint.step <= last_step - 2 * _STEPS_TO_SHOW]
    return max(roomy or later, key=lambda checkpoint: checkpoint.step, default=None)
