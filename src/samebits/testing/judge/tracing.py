"""The ops of one call, each with the user's lines, to say where a fault lies."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ... import torch_private
from ...fingerprints.values import Batch
from ...intercept.callers import OURS, kinds, stack, users_lines
from ...model.findings import Finding, Location
from ..provoking import ALLOCATING_OPS, op_name
from .cases import Case
from .subjects import CallError, Subject
from .values import Tensor, leaves

Lines = tuple[tuple[str, int], ...]
_COPYING_OPS = ("aten._to_copy", "aten.copy_", "aten.clone", "aten.cat", "aten.gelu", "aten.gelu_backward")
_SELECTING_OPS = tuple(
    f"aten.{name}"
    for name in ("sort", "topk", "argm", "max", "min", "kthvalue", "median", "mode", "cumm", "adaptive_max")
)


@dataclass(frozen=True)
class Op:
    name: str
    lines: Lines
    is_backward: bool  # then the lines are those of its forward call
    narrowest: torch.dtype | None  # among its results
    flops: int
    is_elementwise: bool
    inputs: int = 0  # fingerprints
    outputs: int = 0


def eps_of(dtype: torch.dtype | None) -> float:
    return torch.finfo(dtype).eps if dtype is not None else 0.0


class Tracing(torch_private.TransparentMode):
    def __init__(self, with_bits: bool = False, formulas: dict[Any, Any] | None = None) -> None:
        super().__init__()
        self.ops: list[Op] = []
        self._with_bits, self._formulas = with_bits, formulas or {}
        self._forward_lines: dict[int, Lines] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op_name(func)
        inputs = self._bits([args, kwargs])
        result = func(*args, **kwargs)
        node, lines = torch_private.current_backward_node(), _lines_in_call()
        is_backward = node is not None and not lines
        if is_backward:
            lines = self._forward_lines.get(torch_private.sequence_number(node), ())
        elif node is None:
            self._forward_lines.setdefault(torch_private.next_sequence_number() - 1, lines)
        made = [leaf for leaf in leaves(result, "").values() if isinstance(leaf, Tensor) and leaf.is_floating_point()]
        narrowest = max((tensor.dtype for tensor in made), key=eps_of, default=None)
        flops = 0
        if formula := self._formulas.get(getattr(func, "overloadpacket", None)):
            with contextlib.suppress(Exception):
                flops = int(formula(*args, **kwargs, out_val=result))
        outputs = 0 if name in ALLOCATING_OPS else self._bits(args if result is None else result)
        is_moving = getattr(func, "is_view", False) or name in ALLOCATING_OPS or name in _COPYING_OPS
        is_elementwise = is_moving or torch.Tag.pointwise in getattr(func, "tags", ())
        self.ops.append(Op(name, lines, is_backward, narrowest, flops, is_elementwise, inputs, outputs))
        return result

    def _bits(self, value: Any) -> int:
        if not self._with_bits:
            return 0
        batch = Batch(observing=True)
        batch.add(value)
        return batch.finish()[0]


torch_private.never_compile(Tracing.__torch_dispatch__)


def _lines_in_call() -> Lines:
    """Without those that called the judge, as a test does."""

    def frames() -> Iterator[Any]:
        for frame in stack():
            if frame.f_globals.get("__name__") == Subject.__module__:
                return
            if kinds[frame.f_code.co_filename] != OURS:
                yield frame

    return users_lines(frames())


def ops_of(subject: Subject, case: Case, direction: str, tracing: Tracing | None = None) -> list[Op]:
    """None at all if it does not run under a dispatch mode."""
    mode = tracing or Tracing()
    try:
        subject.run(case, direction, lambda: mode)
    except CallError:
        return []
    return mode.ops


@dataclass(frozen=True)
class Character:
    is_elementwise: bool
    selects: bool  # it sorts, or takes a maximum, so an index among its results can be tied


def character_of(subject: Subject, case: Case, direction: str) -> Character:
    if direction not in subject.characters:
        ops = ops_of(subject, case, direction)
        is_seen = any(op.name not in ("aten.detach", "aten.alias") for op in ops)
        is_elementwise = is_seen and all(op.is_elementwise for op in ops) and not _hides_work(ops)
        subject.characters[direction] = Character(is_elementwise, any(op.name.startswith(_SELECTING_OPS) for op in ops))
    character: Character = subject.characters[direction]
    return character


def _hides_work(ops: list[Op]) -> bool:
    """NumPy and extensions work unseen, and hand over a tensor or fill one."""
    return any(op.name in ALLOCATING_OPS or op.name == "aten.lift_fresh" for op in ops)


def blaming(finding: Finding, op: Op | None, note: str) -> Finding:
    if op is None:
        return finding
    notes = ["forward call of this backward op" if op.is_backward else note, *["called from here"] * len(op.lines)]
    locations = tuple(Location(*line, text) for line, text in zip(op.lines, notes, strict=False))
    return dataclasses.replace(finding, op=op.name, locations=locations)


def racing_op(subject: Subject, case: Case, direction: str, tries: int) -> Op | None:
    """The first op that differs between two calls, if it had the same inputs."""
    first = ops_of(subject, case, direction, Tracing(with_bits=True))
    for _ in range(tries if first else 0):
        other = ops_of(subject, case, direction, Tracing(with_bits=True))
        for ours, theirs in zip(first, other, strict=False):
            if ours != theirs:
                return ours if (ours.name, ours.inputs) == (theirs.name, theirs.inputs) else None
    return None


def narrowing_op(ours: list[Op], theirs: list[Op], precision: torch.dtype) -> Op | None:
    """The first of ours that gives a narrower type than the inputs have, or the reference ever does."""
    allowed = max(map(eps_of, [precision, *(op.narrowest for op in theirs)]))
    return next((op for op in ours if eps_of(op.narrowest) > allowed), None)
