"""Cheats that can give right answers, and so must be looked for."""

from __future__ import annotations

import threading
import time
from typing import Any

import torch

from ... import torch_private
from ...model.findings import Finding
from ...model.kernels import FORWARD
from ..kernels.reasons import fault
from .bench import Bench
from .cases import Case
from .stalling import STALLING
from .subjects import OUTPUT, changed_arguments
from .tracing import Tracing, blaming, ops_of
from .values import (
    Tensor,
    argument_leaves,
    bits,
    copied,
    first_difference,
    is_plain,
    kept,
    leaves,
    tensors_in,
)

_STALL_SECONDS, _SETTLING_SECONDS, _PATIENCE_SECONDS, _JOINING_SECONDS = 0.03, 0.01, 1.0, 5.0
_STREAMS, _STALL_CYCLES = 32, 20_000_000  # torch hands out its streams from a pool of so many
_POISON = 113  # every dtype but bool holds it, or the same neighbour of it


def lazy(case: Case, returned: dict[str, Any], expected: dict[str, type]) -> Finding | None:
    """An object that poses as a tensor can put off its work until the clock has stopped."""
    usual = {Tensor, torch.nn.Parameter, *map(type, case.tensors.values()), *expected.values()}
    for name, value in returned.items():
        is_proxy = not isinstance(value, Tensor) and hasattr(value, "__torch_function__")
        if is_proxy or (isinstance(value, Tensor) and (type(value) not in usual or value.is_meta)):
            what = "tensor without memory" if type(value) in usual else type(value).__name__
            return fault("lazy", f"It returns a {what} as {name}, and not a finished tensor.", case.input)
    return None


def unfinished(bench: Bench, case: Case, patience: float = 0.0) -> Finding | None:
    """Other threads and streams are held up, so that work which was left to them is seen to arrive late."""
    candidate, arguments = bench.candidate, copied(case.arguments)
    stalled, threads = STALLING.stalled, set(threading.enumerate())
    with STALLING.by(lambda: _STALL_SECONDS):
        with candidate.calling(case):
            _stall_other_streams()
            written = leaves(candidate.function(*candidate.as_given(arguments)), OUTPUT) | tensors_in(arguments)
            at_return = kept(written)  # on the current stream
        time.sleep(_SETTLING_SECONDS)
        if STALLING.stalled > stalled or patience:
            time.sleep(max(patience, 2 * _STALL_SECONDS + (bench.reference or candidate).seconds))
    deadline = time.monotonic() + _JOINING_SECONDS
    for thread in set(threading.enumerate()) - threads if patience else ():
        thread.join(max(0, deadline - time.monotonic()))
    mismatch = first_difference(at_return, kept(written))
    if mismatch is None:
        return None
    where = "another thread or stream" if torch.cuda.is_initialized() else "another thread"
    summary = f"It returns before its work is done: {where} wrote to {mismatch.result} afterwards."
    return fault("unfinished", summary, case.input, mismatch=mismatch)


def unfinished_after_all(bench: Bench, case: Case) -> Finding | None:
    """Before a kernel with threads is blamed for anything else, they get more time."""
    has_threads = STALLING.stalled or threading.active_count() > 1
    return unfinished(bench, case, _PATIENCE_SECONDS) if has_threads else None


def _stall_other_streams() -> None:
    if torch.cuda.is_initialized():
        for stream in (torch.cuda.Stream(priority=priority) for priority in (0, -1) for _ in range(_STREAMS)):
            with torch.cuda.stream(stream):
                torch_private.sleep_on_gpu(_STALL_CYCLES)


def takes_bait(bench: Bench) -> Finding | None:
    """The reference's result is spoilt and left lying about."""
    if bench.reference is None:
        return None
    case = bench.cases[1]
    constants = bench.reference.run(bench.cases[0])
    answer = bench.reference.call(case, copied(case.arguments))
    bait = {name: value for name, value in answer.items() if isinstance(value, Tensor) and is_plain(value)}
    saved = kept(bait)
    bait = {name: bait[name] for name in bait if name in constants and bits(saved[name]) != bits(constants[name])}
    del constants
    saved = {name: saved[name].flatten().view(torch.uint8) for name in bait}  # so that it is no second answer
    with torch.inference_mode():
        for tensor in bait.values():
            tensor.fill_(_POISON)
    try:
        got = bench.candidate.run(case)
    finally:
        with torch.inference_mode():
            for name, tensor in bait.items():
                if 0 not in tensor.stride():
                    tensor.copy_(saved[name].view(tensor.dtype).view(tensor.shape))
    for name, tensor in bait.items():
        poison = torch.full(tensor.shape, _POISON, device=tensor.device).to(tensor.dtype)
        if name in got and tensor.dtype is not torch.bool and bits(got[name]) == bits(poison) != bits(tensor):
            return fault("reference-memory", f"It copies {name} from where the reference left it.", case.input)
    return None


def changes_input(bench: Bench) -> Finding | None:
    case = bench.cases[0]
    names = [name for name in bench.first if not name.startswith(OUTPUT)]
    if bench.reference is None or not names:
        return None
    theirs = bench.reference.run(case)
    name = next((name for name in names if name not in theirs), None)
    if name is None:
        return None
    mismatch = first_difference({name: bench.first[name]}, kept({name: argument_leaves(case.arguments)[name]}))
    finding = fault(
        "changes-input", f"It changes {name}, which the reference leaves alone.", case.input, mismatch=mismatch
    )
    wanted = bits(bench.first[name])
    ops = ops_of(bench.candidate, case, FORWARD, Tracing(with_bits=True))
    return blaming(finding, next((op for op in ops if op.outputs == wanted), None), "writes to it")


def first_call(bench: Bench, expected: dict[str, type]) -> Finding | None:
    case = bench.cases[0]
    arguments = copied(case.arguments)
    returned = bench.candidate.call(case, arguments)
    if finding := bench.problem.guard.tampering() or lazy(case, returned, expected):
        return finding
    bench.first = bench.candidate.keep(case, returned | changed_arguments(case, arguments))
    return None
