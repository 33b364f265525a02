"""Fingerprints what it is shown, and writes each step to the record."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import sys
import threading
from collections.abc import Iterable
from dataclasses import asdict, replace
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import torch

from .. import torch_private
from ..fingerprints import native
from ..fingerprints.quick import ordinary_fingerprints
from ..fingerprints.tensors import has_data, is_plain
from ..fingerprints.values import Batch
from ..intercept import tasks
from ..intercept.callers import module_of, stack
from ..model.plan import Plan
from ..model.records import Frame, Kind, Slot, Trainer, encode_json
from . import timing
from .modules import Named
from .writer import Writer

if TYPE_CHECKING:
    from .tracing.tracer import Tracer

_name, _value = itemgetter(0), itemgetter(1)
_SAMPLE_ELEMENTS = 4096
_DRIFT_TENSORS, _DRIFT_ELEMENTS = 8, 256
_DRIFT_EVERY = 32  # a run may end at any step, so each early one is sampled, and after that one in so many
_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_POOL_MODULES = ("multiprocessing.pool", "concurrent.futures.process", "loky.process_executor")


class Reading:
    """Fingerprints taken at one moment. Those of GPU tensors stay there until they are asked for."""

    def __init__(self, groups: dict[Kind, Named]) -> None:
        self.names = [(kind, tuple(map(_name, named))) for kind, named in groups.items()]
        self.samples: dict[str, torch.Tensor] = {}
        values = list(map(_value, itertools.chain.from_iterable(groups.values())))
        self._fingerprints = ordinary_fingerprints(values)
        if self._fingerprints is None:
            self._batch = Batch(observing=True)
            self._batch.add_all(values)
            self._batch.read()

    def fingerprints(self) -> list[int]:
        if self._fingerprints is None:
            self._fingerprints = self._batch.finish()
        return self._fingerprints


def fingerprints_of(values: Iterable[object]) -> list[int]:
    return Reading({Kind.MARKED: [("", value) for value in values]}).fingerprints()


class Recorder:
    def __init__(self, plan: Plan, writer: Writer, tracer: Tracer | None) -> None:
        self._writer, self._tracer = writer, tracer
        self._sampled = frozenset(plan.window.samples if plan.window else ())
        self._trainer: Trainer | None = None
        self._thread: threading.Thread | None = None  # that made the last step
        self._devices: set[str] = set()
        self._last_step = plan.steps
        self._late_weights: tuple[int, dict[str, torch.Tensor]] | None = None

    def read(self, groups: dict[Kind, Named], mark: str | None = None) -> Reading:
        """Fingerprint values now, and leave a mark in the trace that ties them to the ops that made them."""
        reading = Reading(groups)
        if self._trainer is None:
            self._devices |= {weight.device.type for _, weight in groups.get(Kind.WEIGHT, ())}
        if self._tracer is not None and self._tracer.active:
            for kind, named in groups.items():
                self._tracer.mark(mark or kind.value, named)
                if self._sampled:
                    keyed = ((Slot(kind, name).key, value) for name, value in named)
                    reading.samples |= {key: sample_of(value) for key, value in keyed if key in self._sampled}
        return reading

    def write(
        self, number: int, readings: list[Reading], steps_from: str, turn: int, loss: torch.Tensor | None = None
    ) -> None:
        """`turn` counts the steps of the task that made this one."""
        frames = []
        trainer = self._trainer or _trainer(sorted(self._devices), steps_from)
        if timing.has_workers and not trainer.delayed:
            trainer = replace(trainer, delayed=True)
        if (task := tasks.current()) is not None:
            frames.append(encode_json(Frame.TASK, [task.name, turn]))
            trainer = replace(trainer, tasks_overlap=trainer.tasks_overlap or tasks.has_company(task))
        else:
            previous, self._thread = self._thread, threading.current_thread()
            if previous is not None and previous is not self._thread and previous.is_alive():
                trainer = replace(trainer, threaded=True)
        if trainer != self._trainer:
            self._trainer = trainer
            frames.append(encode_json(Frame.TRAINER, asdict(trainer)))
        if samples := {key: values.tolist() for reading in readings for key, values in reading.samples.items()}:
            frames.append(encode_json(Frame.SAMPLES, {"step": number, "values": samples}))
        fingerprints = [value for reading in readings for value in reading.fingerprints()]
        value = math.nan if loss is None else loss.item()
        names = tuple(group for reading in readings for group in reading.names)
        self._writer.write_step(b"".join(frames), number, names, fingerprints, value, torch.get_num_threads())

    def sample_weights(self, number: int, weights: Named) -> None:
        """Keep a few values, to show later how far two runs had drifted."""
        if self._tracer is None and (number < _DRIFT_EVERY or not number % _DRIFT_EVERY or number == self._last_step):
            chosen = weights[:: len(weights) // _DRIFT_TENSORS | 1]
            with contextlib.suppress(RuntimeError):  # a dtype that cannot be copied
                self._late_weights = number, {name: sample_of(value, _DRIFT_ELEMENTS) for name, value in chosen}
        if number == self._last_step:
            self.write_weights()

    def write_weights(self) -> None:
        if self._late_weights is not None:
            (number, samples), self._late_weights = self._late_weights, None
            values = {name: sample.tolist() for name, sample in samples.items() if sample.dtype in _FLOATS}
            self._writer.write(encode_json(Frame.WEIGHTS, {"step": number, "values": values}))


def _readable(value: Any) -> torch.Tensor | None:
    tensor = torch_private.local_part(value)
    readable = isinstance(tensor, torch.Tensor) and is_plain(tensor) and has_data(tensor) and not tensor.is_complex()
    return tensor.detach() if readable else None


def copy_of_loss(loss: Any) -> torch.Tensor | None:
    """A scalar loss, to be fetched from its device when the step ends."""
    tensor = _readable(loss)
    return tensor.clone() if tensor is not None and tensor.numel() == 1 else None


def sample_of(value: Any, elements: int = _SAMPLE_ELEMENTS) -> torch.Tensor:
    """Evenly spread elements. An odd stride avoids keeping to one column."""
    tensor = _readable(value)
    if tensor is None or tensor.layout is not torch.strided or tensor.is_quantized:
        return torch.zeros(0, device="cpu")
    return tensor.reshape(-1)[:: (tensor.numel() - 1) // elements + 1 | 1].clone()


def rank_and_world_size() -> tuple[int | None, int | None]:
    if torch_private.is_in_group():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    if "TORCHELASTIC_RUN_ID" in os.environ and all(os.environ.get(n, "").isdecimal() for n in ("RANK", "WORLD_SIZE")):
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    task = os.environ.get("SLURM_PROCID", "")
    return int(task) if task.isdigit() else None, None


def _trainer(devices: list[str], steps_from: str) -> Trainer:
    rank, world_size = rank_and_world_size()
    multiprocessing = sys.modules.get("multiprocessing")
    worker = tuple(multiprocessing.current_process()._identity) if multiprocessing else ()
    kernel = native.KERNEL.isa if native.KERNEL else "portable"
    fresh = set(torch.empty(4096, dtype=torch.uint8, device="cpu")[64:-64].tolist())
    fill = fresh.pop() if len(fresh) == 1 and os.environ.get("MALLOC_PERTURB_") else None
    version = str(torch.__version__)
    modules = map(module_of, stack())
    in_pool = any(name.endswith(_POOL_MODULES) for name in modules)
    return Trainer(
        rank, world_size, worker, version, tuple(devices), kernel, steps_from, hash("samebits"), fill, in_pool
    )
