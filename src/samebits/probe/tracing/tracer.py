"""Records every op of a window of steps, with the fingerprints of its inputs and outputs."""

from __future__ import annotations

import functools
import json
import os
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from ... import torch_private
from ...fingerprints.sums import finish_sums
from ...model.plan import Capture, Window
from ...model.traces import INITIAL, Operator, Role, encode_chunk
from ..modules import Named
from ..state import graph_nodes, tensors_in, weights_of
from ..writer import Writer
from .capture import capture
from .operands import Operands, Words
from .operators import Handling, handling_of
from .sites import Sites

_SIMPLE = frozenset({int, float, bool, str, complex, type(None), torch.dtype, torch.layout, torch.memory_format})
_CHUNK_OPS = 50_000
_LARGEST_GATHERED_BYTES = 64 << 20
# Autograd computes these by another formula while any mode is active, which would change the run's bits.
_MODE_SENSITIVE_NODES = frozenset(
    {
        *("ProdBackward0", "ProdBackward1", "CumprodBackward0", "MaskedFillBackward1"),
        *("MaxBackward1", "MinBackward1", "MedianBackward0", "NanmedianBackward0", "AminmaxBackward0"),
    }
)


class Tracer(torch_private.TransparentMode):
    def __init__(self, window: Window, writer: Writer) -> None:
        super().__init__()
        self.active = False
        self.module_names: Mapping[int, str] = {}
        self.on_source: Callable[[Operator, Any, Any], None] | None = None
        self.on_first_step: Callable[[], None] = lambda: None
        self._window, self._writer = window, writer
        self._wanted = window.capture
        self._reset()
        torch_private.on_worker_batch(self._note_batch)
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._step = 1
        self._lock = threading.RLock()
        self._rows: list[Any] = []
        self._in_update = False
        self._sites, self._operands = Sites(), Operands()
        self._handlings: dict[int, Handling] = {}  # by id, because hashing an operator runs Python code
        self._functions: list[Any] = []
        self._operators: dict[Operator, int] = {}
        self._scalars: dict[str, int] = {"": 0}
        self._operators_written = self._scalars_written = 0
        self._next_check = 16
        self._ops_written = self._calls_of_wanted = 0

    def position(self) -> tuple[int, int]:
        """The step, and how many ops have been traced."""
        return self._step, self._ops_written + len(self._rows)

    def follow(self, steps_done: int) -> None:
        """Switch on or off for the step that is beginning, on whichever thread the training runs."""
        if self._in_update and self._step <= steps_done:
            self._in_update = False
        if self._step == 1 and steps_done:
            self.on_first_step()
        self._step = steps_done + 1
        self.active = self._window.first <= self._step <= self._window.last
        is_needed = self.active or self._window.sources
        if is_needed and not self._in_update and not torch_private.in_backward():
            torch_private.enter_at_bottom(self)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # let DTensor and its like turn this into ops on plain tensors
        handling = self._handlings.get(id(func)) or self._learn(func)
        call = handling.call
        kwargs = kwargs or {}
        if handling.is_source and self.on_source is not None:
            self.on_source(handling.operator, args, kwargs)  # type: ignore[arg-type]
        if not self.active:
            return call(*args, **kwargs)
        if handling.operator is None:
            self._sites.note_view(sys._getframe(1))
            return call(*args, **kwargs)
        if self._wanted is not None:
            self._capture_if_wanted(self._wanted, handling.operator, func, args, kwargs)

        try:
            words: Words = [handling.number, self._sites.here(sys._getframe(1)), 0, 0, 0]
            scalars = self._take_inputs(handling, args, kwargs, words)
            inputs_end = len(words)
        except Exception as error:
            self._fail(error)
            return call(*args, **kwargs)
        result = call(*args, **kwargs)
        try:
            if type(result) is Tensor and not handling.written:
                self._operands.describe(result, words, handling.reads_outputs)
            else:
                self._take_outputs(handling, args, kwargs, result, words)
            self._append(words, inputs_end, repr(scalars) if scalars else "")
        except Exception as error:
            self._fail(error)
        return result

    def _capture_if_wanted(self, wanted: Capture, operator: Operator, func: Any, args: Any, kwargs: Any) -> None:
        if (operator.name, self._step) == (wanted.operator, wanted.step):
            self._calls_of_wanted += 1
            in_group = torch_private.is_in_group()
            if self._calls_of_wanted > wanted.call and (not in_group or torch.distributed.get_rank() == wanted.rank):
                self._wanted = None
                capture(self._writer, func, args, kwargs)

    def _learn(self, function: Any) -> Handling:
        handling = self._handlings[id(function)] = handling_of(function)
        self._functions.append(function)
        if handling.operator is not None:
            handling.number = self._number_of(handling.operator)
        return handling

    def _number_of(self, operator: Operator) -> int:
        with self._lock:
            return self._operators.setdefault(operator, len(self._operators))

    def _take_inputs(self, handling: Handling, args: Any, kwargs: Any, words: Words) -> list[Any]:
        scalars: list[Any] = []
        describe = self._operands.describe
        unread = handling.unread
        if handling.is_broadcast and torch_private.rank_in_group(args[1]) != args[2]:
            unread = frozenset([0])
        elif handling.gathers and _is_huge(args[0]):
            self._operands.describe_any(args[0], words, False)
            unread = frozenset([0])
        for value in [value for i, value in enumerate(args) if i not in unread] if unread else args:
            kind = type(value)
            if kind is Tensor or kind is Parameter:
                describe(value, words, True)
            elif kind in _SIMPLE:
                scalars.append(value)
            else:
                self._take(value, words, scalars, True)
        for keyword, value in kwargs.items():
            if type(value) in _SIMPLE:
                scalars.append(value)
            elif keyword not in unread:
                self._take(value, words, scalars, True)
        return scalars

    def _take_outputs(self, handling: Handling, args: Any, kwargs: Any, result: Any, words: Words) -> None:
        written = [
            kwargs.get(key) if isinstance(key, str) else args[key] if key < len(args) else None
            for key in handling.written
        ]
        if result is not None and not (written and result is written[0]):
            self._take(result, words, [], handling.reads_outputs)
        for value in written:
            if type(value) is Tensor:
                self._operands.describe(value, words, handling.reads_outputs)
            else:
                self._take(value, words, [], handling.reads_outputs)

    def _take(self, value: Any, words: Words, scalars: list[Any], read: bool) -> None:
        """Objects of other classes are left out: their text holds addresses, which differ between runs."""
        kind = type(value)
        if kind is Tensor or kind is Parameter:
            self._operands.describe(value, words, read)
        elif kind in _SIMPLE:
            scalars.append(value)
        elif isinstance(value, list | tuple):
            if value and type(value[0]) is int and type(value[-1]) is int:
                scalars.append(value)
            else:
                for item in value:
                    self._take(item, words, scalars, read)
        elif isinstance(value, Tensor):
            self._operands.describe_any(value, words, read)

    def _append(self, words: Words, inputs_end: int, scalars: str) -> None:
        words[2], words[3], words[4] = scalars, (inputs_end - 5) // 4, (len(words) - inputs_end) // 4  # type: ignore[call-overload]
        self._rows.append(words)
        if len(self._rows) > self._next_check:
            self._next_check = _CHUNK_OPS
            if torch.utils.data.get_worker_info() is not None:  # only what a loader's worker delivers matters
                self.active, self._rows = False, []
            elif len(self._rows) > _CHUNK_OPS:
                self.flush()

    def _add(
        self, operator: Operator, inputs: Iterable[Any], outputs: Iterable[Any], scalars: str = "", read: bool = True
    ) -> None:
        """Record something that did not pass through the dispatcher."""
        words: Words = [self._number_of(operator), self._sites.here(sys._getframe(1)), 0, 0, 0]
        self._take(list(inputs), words, [], read)
        inputs_end = len(words)
        self._take(list(outputs), words, [], read)
        self._append(words, inputs_end, scalars)

    def mark(self, kind: str, named: Named) -> None:
        """Note where the tensors of a record's slots lie. The record has their bits."""
        if self._in_update:
            return
        if tensors := {name: value for name, value in named if isinstance(value, Tensor)}:
            self._add(Operator(kind, Role.MARK), tensors.values(), (), json.dumps(list(tensors)), kind == INITIAL)

    def before_update(self) -> None:
        """An optimizer's ops are most of a small step, and are of no interest if its inputs differ already."""
        if self.active and not self._window.optimizer and not torch_private.in_backward():
            self._in_update = torch_private.suspend(self) or self._in_update

    def after_update(self, optimizer: torch.optim.Optimizer) -> None:
        if self._in_update and self.active:
            try:
                operator = Operator(f"{type(optimizer).__name__}.step", Role.UPDATE)
                self._add(operator, (), weights_of(optimizer), read=False)
            except Exception as error:
                self._fail(error)

    def _note_batch(self, batch: object) -> None:
        if self.active:
            try:
                self._add(Operator("DataLoader", Role.LOADER), (), (tensor for _, tensor in tensors_in(batch)))
            except Exception as error:
                self._fail(error)

    def prepare_backward(self, outputs: Iterable[Any]) -> None:
        """Step aside for the nodes that a mode would change, and trace each of them as a single op."""
        if self._step < self._window.first and not self._window.sources:
            return
        for node in graph_nodes(outputs):
            if type(node).__name__ in _MODE_SENSITIVE_NODES:
                suspended: list[bool] = []
                node.register_prehook(functools.partial(self._before_node, suspended))
                node.register_hook(functools.partial(self._after_node, type(node).__name__, suspended))

    def _before_node(self, suspended: list[bool], _gradients: Any) -> None:
        suspended.append(torch_private.suspend(self))

    def _after_node(self, name: str, suspended: list[bool], results: Any, gradients: Any) -> None:
        if suspended.pop():
            if self.active:
                self._add(Operator(name, Role.COMPUTE), gradients, results)
            torch_private.resume(self)

    def flush(self) -> None:
        with self._lock:
            rows, self._rows = self._rows, []
            if not rows:
                return
            self._ops_written += len(rows)
            words: Words = []
            for row in rows:
                row[2] = self._scalars.setdefault(row[2], len(self._scalars))
                words += row
            if self._operands.has_pending:
                with torch_private.unobserved():
                    words = [*finish_sums(words)]
            tables: dict[str, list[Any]] = {
                "operators": list(self._operators)[self._operators_written :],
                "scalars": list(self._scalars)[self._scalars_written :],
                "sites": self._sites.take_new(self.module_names),
                "layouts": self._operands.take_new_layouts(),
            }
            self._operators_written, self._scalars_written = len(self._operators), len(self._scalars)
            self._writer.write(encode_chunk(self._step, tables, words))  # type: ignore[arg-type]

    def _fail(self, error: Exception) -> None:
        self.active = False
        self._writer.fail(error)


torch_private.never_compile(Tracer.__torch_dispatch__)


def _is_huge(value: Any) -> bool:
    return isinstance(value, Tensor) and value.numel() * value.element_size() > _LARGEST_GATHERED_BYTES
