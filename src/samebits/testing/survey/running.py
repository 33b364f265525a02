"""Takes each op through the experiments, forward and backward."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from ...fingerprints.definition import dtype_name
from ...model.errors import UsageError
from ...model.survey import BACKWARD, FORWARD, SurveyedOp
from ..provoking import host_garbage, threads
from .calls import Subject, make_inputs
from .documented import is_listed
from .entries import Op
from .experiments import Conditions, examine

_GARBAGE = 0x5A
_SEEDS, _FEW_ELEMENTS = 4, 16


def conditions_for(device_name: str, runs: int) -> Conditions:
    device = _device(device_name)
    usual = max(2, torch.get_num_threads())  # one thread cannot race
    others = [count for count in (1, 2, 3, 4) if count != usual] if device.type == "cpu" else []
    return Conditions(device, runs, usual, others)


def _device(name: str) -> torch.device:
    kind, colon, number = name.partition(":")
    if name != "cpu" and not (kind == "cuda" and (not colon or (number.isascii() and number.isdecimal()))):
        raise UsageError(f"--device must be cpu, cuda or cuda:N, not {name[:80]!r}")
    if kind == "cpu":
        return torch.device("cpu")
    if int(number[:9] or 0) >= torch.cuda.device_count():
        raise UsageError(
            f"there is no device {name[:80]}: torch {torch.__version__} sees {torch.cuda.device_count()} GPUs"
        )
    return torch.device("cuda", int(number or 0))


def describe(conditions: Conditions) -> str:
    device = conditions.device
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else torch.backends.cpu.get_cpu_capability()
    return f"torch {torch.__version__} on {device} ({name})"


def survey(ops: Sequence[Op], conditions: Conditions) -> list[SurveyedOp]:
    rows: list[SurveyedOp] = []
    # With the same garbage throughout, memory that an op leaves unwritten cannot pass for a race.
    with warnings.catch_warnings(), host_garbage(_GARBAGE):
        warnings.simplefilter("ignore")
        for op in ops:
            rows += _survey_op(op, conditions)
    return rows


def _survey_op(op: Op, conditions: Conditions) -> Iterator[SurveyedOp]:
    tries_batches = True
    for direction in (FORWARD, BACKWARD)[: 1 + op.has_backward]:
        listed = is_listed(torch.use_deterministic_algorithms.__doc__, op.name, direction, conditions.device.type)
        row = SurveyedOp(op.name, direction, op.group, listed=listed)
        try:
            row = _examine_enough(op, row, conditions, tries_batches)
        except Exception as error:  # this build or device lacks the op; the others can still be surveyed
            row = replace(row, error=f"{type(error).__name__}: {error}".splitlines()[0][:200])
        tries_batches = not row.varies_between_runs  # each batch size needs a forward pass of its own
        yield row


def _examine_enough(op: Op, blank: SurveyedOp, conditions: Conditions, tries_batches: bool) -> SurveyedOp:
    """Two orders of a sum often round alike, so an op with a small result is given several inputs."""
    found: list[SurveyedOp] = []
    for seed in range(_SEEDS):
        with threads(1):  # so that every survey has the same inputs
            subject = Subject(op, blank.direction, make_inputs(op, conditions.device, seed))
        shapes = tuple(f"{dtype_name(x.dtype)}{list(x.shape)}" for x in subject.inputs)
        found.append(examine(subject, replace(blank, inputs=shapes), conditions, tries_batches))
        if found[-1].varies_between_runs:
            return found[-1]
        if not seed and sum(result.numel() for result in subject.prepare()()) > _FEW_ELEMENTS:
            break
    with_threads = any(row.varies_with_threads for row in found) or found[0].varies_with_threads
    with_batch = any(row.varies_with_batch for row in found) or found[0].varies_with_batch
    return replace(found[0], varies_with_threads=with_threads, varies_with_batch=with_batch)
