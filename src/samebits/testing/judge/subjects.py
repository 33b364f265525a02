"""Calls a kernel or its reference, each time from the same state and on copies of the arguments."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch

from ... import torch_private
from ...model.kernels import BACKWARD, FORWARD, Input
from ..kernels.request import CANDIDATE, JUDGE
from . import generators
from .cases import Case
from .serial import serially
from .values import (
    Arguments,
    Results,
    Tensor,
    argument_leaves,
    bits,
    copied,
    is_float,
    kept,
    leaves,
    tensors_in,
    with_leaves,
)

Around = Callable[[], AbstractContextManager[Any]]
Announce = Callable[[str, str, Input | None], None]
OUTPUT = "the output"
_COTANGENT_SEED = 0x5A3E
_CALL_SEED = 0xB175  # not one under which inputs are made


class CallError(Exception):
    """The user's code raised `error`."""

    def __init__(self, actor: str, direction: str, given: Input | None, error: BaseException) -> None:
        super().__init__(f"{type(error).__name__}: {error}".strip().removesuffix(":"))
        self.actor, self.direction, self.input, self.error = actor, direction, given, error


@dataclass
class Subject:
    function: Callable[..., Any]
    actor: str = CANDIDATE
    announce: Announce = lambda *_: None
    setting: Around = contextlib.nullcontext
    is_inference: bool = False  # its forward pass runs without gradients
    differentiates_all: bool = True  # its arguments, if none asks for a gradient
    aliases: dict[str, str] = field(default_factory=dict)  # the candidate's names for the reference's parameters
    through: set[str] | None = None  # the outputs that both it and its peer can differentiate
    history: dict[int, Input] = field(default_factory=dict)  # for which input it first gave each result
    arrays: set[str] = field(default_factory=set)  # the arguments that it takes as NumPy arrays
    captured: Results = field(default_factory=dict)  # tensors with a gradient that it uses but is not given
    characters: dict[str, Any] = field(default_factory=dict)  # by direction, once they are known
    is_reentrant: bool = False  # such a checkpoint refuses autograd.grad
    overwritten: tuple[str, ...] = ()  # the arguments that its last call changed
    calls: int = 0
    seconds: float = 0.0  # of the last call
    _buffers: Results | None = None

    @functools.cached_property
    def module(self) -> torch.nn.Module | None:
        owner = getattr(self.function, "__self__", self.function)
        return owner if isinstance(owner, torch.nn.Module) else None

    def parameters(self) -> Results:
        named = self.module.named_parameters() if self.module is not None else ()
        return {self.aliases.get(name, name): tensor for name, tensor in named if tensor.requires_grad}

    def buffers(self) -> Results:
        return dict(self.module.named_buffers()) if self.module is not None else {}

    def hold_buffers(self) -> None:
        """From now on each call starts with the buffers as they are."""
        buffers = {name: buffer for name, buffer in self.buffers().items() if not torch.nn.parameter.is_lazy(buffer)}
        self._buffers = {name: buffer.detach().clone() for name, buffer in buffers.items()}

    def has_unheld_buffers(self) -> bool:
        return bool(self.buffers().keys() - (self._buffers or {}).keys())

    def restore_buffers(self) -> None:
        for name, buffer in self.buffers().items():
            held = (self._buffers or {}).get(name)
            if held is not None and held.shape == buffer.shape and bits(held) != bits(buffer):
                buffer.detach().copy_(held)

    @contextlib.contextmanager
    def calling(self, case: Case, direction: str = FORWARD, draws: int = 0) -> Iterator[None]:
        self.restore_buffers()
        generators.seed_all(_CALL_SEED + draws)
        self.calls += 1
        self.announce(self.actor, direction, case.input)
        began = time.monotonic()
        try:
            with self.setting(), torch.set_grad_enabled(direction == BACKWARD or not self.is_inference):
                yield
            wait_for_devices()
        except (Exception, SystemExit) as error:
            raise CallError(self.actor, direction, case.input, error) from None
        finally:
            self.seconds = time.monotonic() - began
            self.announce(JUDGE, direction, case.input)

    def run(
        self,
        case: Case,
        direction: str = FORWARD,
        around: Around = contextlib.nullcontext,
        *,
        draws: int = 0,
        nudge: Callable[[Tensor], Tensor] | None = None,
        precision: torch.dtype | None = None,
    ) -> Results:
        """Forward, its outputs and the arguments that it changed. Backward, the gradients."""
        arguments = self.arguments_for(case, direction)
        with self.calling(case, direction, draws), around():
            results = leaves(self.function(*self.as_given(arguments)), OUTPUT)
            if direction == BACKWARD:
                with torch_private.unobserved(), serially(results.values()):
                    outputs = self.differentiable(results)
                    weights = cotangents(outputs, precision or case.precision)
                    weights = [*map(nudge, weights)] if nudge else weights
                results = self.gradients(arguments, outputs, weights)
        changed = changed_arguments(case, arguments)
        self.overwritten = tuple(changed)
        return self.keep(case, results | changed if direction == FORWARD else results)

    def as_given(self, arguments: Arguments) -> Arguments:
        """The judge holds NumPy's arrays as tensors, which share their memory."""
        if not self.arrays:
            return arguments
        return with_leaves(lambda name, leaf: leaf.detach().numpy() if name in self.arrays else leaf, arguments)

    def call(self, case: Case, arguments: Arguments, around: Around = contextlib.nullcontext) -> dict[str, Any]:
        """On the very `arguments`, and with the very objects that it returned."""
        with self.calling(case), around():
            return leaves(self.function(*self.as_given(arguments)), OUTPUT)

    def keep(self, case: Case, results: dict[str, Any]) -> Results:
        copies = kept(results)
        if self.actor == CANDIDATE:
            self.history.setdefault(bits(copies), case.input)
        return copies

    def differentiable(self, results: dict[str, Any]) -> Results:
        wanted = (name for name in results if self.through is None or name in self.through)
        return {name: results[name] for name in wanted if getattr(results[name], "requires_grad", False)}

    def arguments_for(self, case: Case, direction: str) -> Arguments:
        arguments = copied(case.arguments)
        if direction == BACKWARD and self.differentiates_all and not asks_for_gradients(case):
            for tensor in filter(is_float, tensors_in(arguments).values()):
                tensor.requires_grad_()
        return arguments

    def gradients(self, arguments: Arguments, outputs: Results, weights: list[Tensor]) -> dict[str, Any]:
        sources = {name: tensor for name, tensor in tensors_in(arguments).items() if tensor.requires_grad}
        sources |= self.parameters() | self.captured
        if not outputs or not sources:
            return {}
        differentiate = _accumulated if self.is_reentrant else functools.partial(torch.autograd.grad, allow_unused=True)
        found = differentiate([*outputs.values()], [*sources.values()], weights)
        return {f"the gradient of {name}": gradient for name, gradient in zip(sources, found, strict=True)}


def _accumulated(outputs: list[Tensor], sources: list[Tensor], weights: list[Tensor]) -> list[Tensor | None]:
    with gradients_set_aside(sources):
        torch.autograd.backward(outputs, weights)
        with torch_private.unobserved():
            return [source.grad for source in sources]


@contextlib.contextmanager
def gradients_set_aside(tensors: list[Tensor]) -> Iterator[None]:
    with torch_private.unobserved():
        before = [(tensor, tensor.grad) for tensor in tensors if tensor.is_leaf]
        for tensor, _ in before:
            tensor.grad = None
    try:
        yield
    finally:
        with torch_private.unobserved():
            for tensor, gradient in before:
                tensor.grad = gradient


def wait_for_devices() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def asks_for_gradients(case: Case) -> bool:
    return any(tensor.requires_grad for tensor in case.tensors.values())


def cotangents(outputs: Results, precision: torch.dtype) -> list[Tensor]:
    """Random, since ones would hide a backward pass that ignores them. Equal in float64 and in `precision`."""
    made = []
    for name, output in outputs.items():
        generator = torch.Generator().manual_seed((_COTANGENT_SEED + bits(name)) % 2**63)
        shape = (*output.shape, 2) if output.is_complex() else output.shape
        values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(precision)
        values = torch.view_as_complex(values.double()) if output.is_complex() else values
        made.append(values.to(output.device, output.dtype))
    return made


def changed_arguments(case: Case, arguments: Arguments) -> dict[str, Any]:
    before = argument_leaves(case.arguments)
    after = {name: leaf for name, leaf in argument_leaves(arguments).items() if hasattr(leaf, "dtype")}
    return {name: leaf for name, leaf in after.items() if name in before and bits(leaf) != bits(before[name])}
