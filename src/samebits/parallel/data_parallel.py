"""`samebits.InvariantDataParallel`."""

from __future__ import annotations

import functools
import logging
import weakref
from collections.abc import Generator, Iterator, Sized
from typing import Any, SupportsFloat

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.utils.data import DataLoader

from ..model.errors import ParallelError, UsageError
from ..model.numbers import positive_number, whole_number
from . import misuse
from .loop import Fetch, Loop, Pass
from .ranks import Ranks, size_of_job
from .sampler import Feed, InvariantSampler
from .schedule import AUDIT_EVERY, Schedule
from .tallies import scalar

_log = logging.getLogger("samebits")
_instances: weakref.WeakSet[InvariantDataParallel] = weakref.WeakSet()


class InvariantDataParallel:
    """Data parallelism that gives the same bits on any number of ranks, and with no process group at all.

    It takes the place of DistributedDataParallel, but wraps nothing: go on calling `model`. Every rank must make it,
    and gets rank 0's weights. The options are explained in docs/reference/parallel.md.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        microbatches: int,
        seed: int = 0,
        *,
        threads: int | None = None,
        audit_every: int = AUDIT_EVERY,
        bucket_mib: float = 8,
        group: Any = None,
        timeout: float = 1800,
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise UsageError(f"the model must be a Module, not a {type(model).__name__}; put several in a ModuleList")
        bucket_mib, timeout = positive_number(bucket_mib, "bucket_mib"), positive_number(timeout, "timeout")
        self._threads = whole_number(1 if threads is None else threads, "threads", least=1)
        numbers = {
            "microbatches": whole_number(microbatches, "microbatches", least=1, most=1 << 20),
            "seed": whole_number(seed, "seed"),
            "audit_every": whole_number(audit_every, "audit_every"),
        }
        misuse.require_plain(model)
        self._ranks = Ranks(group, timeout)
        self._agree(model, {**numbers, "threads": self._threads, "bucket_mib": bucket_mib})
        self._schedule = Schedule(ranks=self._ranks.size, rank=self._ranks.rank, **numbers)
        self._model, self._loop = model, Loop(model, self._schedule, self._ranks, int(bucket_mib * 2**20))
        self._running: weakref.ref[Generator[Any, None, None]] | None = None
        self._feeds: weakref.WeakKeyDictionary[DataLoader[Any], Feed] = weakref.WeakKeyDictionary()
        if threads is None and torch.get_num_threads() > 1 and all(weight.is_cpu for weight in model.parameters()):
            _log.warning(
                "samebits: torch now uses 1 thread in place of %d, since the count changes bits. To choose it, pass "
                "threads=N to InvariantDataParallel.",
                torch.get_num_threads(),
            )
        torch.set_num_threads(self._threads)
        _instances.add(self)
        _watch_optimizers()

    def microbatches(self, step: int) -> Iterator[int]:
        """The indices of this rank's share of `step`. Call backward() once or more for each, and finish the loop.

        The global generators are keyed by (seed, step, index). Afterwards, the gradients are the mean over all.
        """
        return self._run(whole_number(step, "the step"), lambda index: index)

    def batches(self, step: int, loader: DataLoader[Any]) -> Iterator[Any]:
        """As `microbatches`, but gives each one's batch, from a loader whose batch_sampler came from `sampler`."""
        step = whole_number(step, "the step")
        if not isinstance(loader, DataLoader) or loader not in self._feeds:
            self._feeds[loader] = Feed(self._schedule, loader)
        return self._run(step, functools.partial(self._feeds[loader].fetch, loader, step))

    def sampler(self, dataset: Sized, batch_size: int, *, shuffle: bool = True) -> InvariantSampler:
        """A DataLoader's `batch_sampler`, with `batch_size` examples in each microbatch."""
        return InvariantSampler(self._schedule, dataset, batch_size, shuffle)

    def count(self, items: SupportsFloat) -> None:
        """Say that this microbatch's loss, and what it logs, are sums over so many items, such as tokens.

        Gradients and means are then divided by the step's items, in place of its microbatches.
        """
        self._pass("count").tally.counts.append(scalar(items, "the count"))

    def log(self, **values: SupportsFloat) -> None:
        """Give numbers of this microbatch, such as `loss=loss`, whose `means` are wanted."""
        self._pass("log").tally.logged += [(name, scalar(value, name)) for name, value in values.items()]

    @property
    def means(self) -> dict[str, float]:
        """Of what the last step has logged, over all microbatches. They are the same on every rank."""
        if self._loop.means is None:
            raise ParallelError("the means are known only after a step's loop has ended")
        return self._loop.means

    @property
    def is_audit(self) -> bool:
        """Whether this microbatch is only being computed again. Its gradients, buffers and logs are dropped."""
        return self._loop.now is not None and self._loop.now.is_audit

    def _agree(self, model: torch.nn.Module, settings: dict[str, Any]) -> None:
        tensors = {name: tensor.detach() for name, tensor in (*model.named_parameters(), *model.named_buffers())}
        forms = {f"tensor {n}": f"{name} {t.dtype} {list(t.shape)}" for n, (name, t) in enumerate(tensors.items(), 1)}
        misuse.require_alike(self._ranks.gather(settings | forms), "These must be the same on every rank")
        misuse.warn_of_other_platforms(self._ranks.gather(misuse.platform_of({t.device for t in tensors.values()})))
        self._ranks.broadcast(list(tensors.values()), 0)

    def _run(self, step: int, fetch: Fetch) -> Iterator[Any]:
        self._require_ended("another loop began", unless_step=step)
        if self._ranks.size == 1 < size_of_job(self._ranks.group):
            raise ParallelError("make InvariantDataParallel after init_process_group(), not before")
        if torch.get_num_threads() != self._threads:
            torch.set_num_threads(self._threads)
        running = self._loop.run(step, fetch, [other._model for other in _instances if other._model is not self._model])
        self._running = weakref.ref(running)
        return running

    def _pass(self, method: str) -> Pass:
        if self._loop.now is None:
            raise ParallelError(f"{method}() belongs within the loop over a step's microbatches")
        return self._loop.now

    def _require_ended(self, event: str, unless_step: int | None = None) -> None:
        """A step that was left may be begun again, as after running out of memory."""
        is_open = self._loop.now is not None
        if is_open and self._running is not None and (running := self._running()) is not None:
            running.close()  # which tells the other ranks
        if (left := self._loop.left) is not None and (is_open or left.step != unless_step):
            self._loop.left = None
            raise ParallelError(
                f"{event}, but the loop of step {left.step} had only come to microbatch {left.index}. The gradients "
                "are made as it ends, so let it run out, without break; in zip(), put it first"
            )

    def _before_update(self, weights: list[torch.Tensor]) -> None:
        if self._loop.weights and not set(map(id, self._loop.weights.values())).isdisjoint(map(id, weights)):
            self._require_ended("optimizer.step() was called")
            ours = {id(weight) for instance in _instances for weight in instance._loop.weights.values()}
            if strays := [w for w in weights if id(w) not in ours and w.requires_grad and w.grad is not None]:
                raise ParallelError(
                    f"the optimizer also trains a weight of shape {list(strays[0].shape)} that is not in the model, so "
                    "each rank has its own gradient for it. Put all that is trained in one ModuleList"
                )


def running_pass() -> Pass | None:
    """For the probe."""
    return next((instance._loop.now for instance in _instances if instance._loop.now is not None), None)


@functools.cache
def _watch_optimizers() -> None:
    def before_update(optimizer: Optimizer, *_: object) -> None:
        if not torch.compiler.is_compiling():
            for instance in _instances:
                instance._before_update([weight for group in optimizer.param_groups for weight in group["params"]])

    register_optimizer_step_pre_hook(before_update)
