"""The ranks of a job, deciding things together on a gloo group of their own.

It is apart from the job's groups, so a thread in the background can use it while the job trains.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ..model.errors import CheckpointError, DamagedCheckpointError, SamebitsError
from ..model.numbers import positive_number
from ..torch_private.groups import gloo_twin, is_in_group
from .state.values import as_bytes

_LONGEST_TIMEOUT = 1e8  # seconds
_Mine = TypeVar("_Mine")
_Answer = TypeVar("_Answer")


class Team:
    def __init__(self, group: Any, timeout: float) -> None:
        self.rank, self.size, self._group, self._timeout = 0, 1, None, timeout
        if is_in_group() and dist.get_world_size(group) < 1:  # else it would save alone, beside the group's ranks
            raise CheckpointError("this rank is not in the group that was given")
        if is_in_group() and dist.get_world_size(group) > 1:
            self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
            is_endless = isinstance(timeout, int | float) and timeout > _LONGEST_TIMEOUT
            self._timeout = positive_number(_LONGEST_TIMEOUT if is_endless else timeout, "timeout")
            try:
                self._group = gloo_twin(group, self._timeout)
            except RuntimeError as error:
                raise self._lost(error) from error

    def decide(self, contribute: Callable[[], _Mine], judge: Callable[[list[_Mine]], Sequence[_Answer]]) -> _Answer:
        """Each rank contributes, and the first rank gives each its answer. An error anywhere is raised everywhere."""
        mine = attempt(contribute)
        if self.rank:
            self._send(mine, 0)
            answer = self._receive(0)
        else:
            gathered = [mine, *map(self._receive, range(1, self.size))]
            answers = _worst(gathered) or attempt(lambda: judge(gathered))
            answer, *others = [answers] * self.size if isinstance(answers, Exception) else answers
            for rank, other in enumerate(others, 1):
                self._send(other, rank)
        if isinstance(answer, Exception):
            raise answer from (mine.__cause__ if isinstance(mine, Exception) else answer.__cause__)
        result: _Answer = answer
        return result

    def agree(self, contribute: Callable[[], _Mine], judge: Callable[[list[_Mine]], _Answer]) -> _Answer:
        """With one answer for all."""
        return self.decide(contribute, lambda gathered: [judge(gathered)] * self.size)

    def each(self, work: Callable[[], _Mine]) -> _Mine:
        """This rank's own result, if no rank has failed."""
        results: list[_Mine] = []
        self.agree(lambda: results.append(work()), lambda _: None)
        return results[0]

    def _send(self, message: object, rank: int) -> None:
        data = torch.frombuffer(bytearray(pickle.dumps(message)), dtype=torch.uint8)
        self._move("send", torch.tensor([len(data)], device="cpu"), rank)
        self._move("send", data, rank)

    def _receive(self, rank: int) -> Any:
        size = self._move("recv", torch.zeros(1, dtype=torch.int64, device="cpu"), rank)
        data = self._move("recv", torch.empty(int(size), dtype=torch.uint8, device="cpu"), rank)
        return pickle.loads(as_bytes(data))  # what this very class has written, on another rank

    def _move(self, direction: str, data: torch.Tensor, rank: int) -> torch.Tensor:
        try:
            getattr(self._group, direction)([data], rank, 0).wait()
        except RuntimeError as error:
            raise self._lost(error) from error
        return data

    def _lost(self, error: Exception) -> CheckpointError:
        return CheckpointError(
            f"another rank has died, or did not answer within {self._timeout:g} s. Every rank must make the same "
            f"calls of the Checkpointer ({str(error).splitlines()[0][-200:]})"
        )


def attempt(work: Callable[[], Any]) -> Any:
    """The result, or an error that is fit to be sent."""
    try:
        return work()
    except SamebitsError as error:
        return error
    except Exception as error:
        failure = CheckpointError(str(error) if isinstance(error, OSError) else f"{type(error).__name__}: {error}")
        failure.__cause__ = error
        return failure


def _worst(gathered: Sequence[object]) -> Exception | None:
    """Damage comes last, since it only makes a restore try the next checkpoint."""
    errors = [(rank, error) for rank, error in enumerate(gathered) if isinstance(error, Exception)]
    if not errors:
        return None
    rank, error = min(errors, key=lambda entry: isinstance(entry[1], DamagedCheckpointError))
    is_everywhere = sum(str(other) == str(error) for _, other in errors) == len(gathered)
    return error if is_everywhere else type(error)(f"{error} (on rank {rank})")
