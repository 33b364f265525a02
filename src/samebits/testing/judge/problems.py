"""Finds the candidate, the reference and the inputs in the user's files, KernelBench's among them."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch

from ...model.errors import UsageError
from ...model.kernels import Input
from ...model.wording import first_few
from ..kernels.request import CANDIDATE, JUDGE, LOADING, PROBLEM, REFERENCE, Request
from . import generators
from .cases import Case, case_of
from .channel import Channel
from .files import load_file
from .subjects import CallError, Subject
from .tampering import Guard, Switches
from .values import Arguments, Results, bits, is_array, with_leaves, with_tensors

_USUAL_NAMES = ("ModelNew", "kernel", "operation")
_REPRODUCER_NAMES = ("operation", "saved_inputs", "THREADS", "DETERMINISTIC_ALGORITHMS")


@dataclass(frozen=True)
class Problem:
    candidate: Subject
    reference: Subject | None
    make: Callable[[int], Case]
    guard: Guard
    switches: Switches
    is_kernelbench: bool  # which asks for the forward pass only


class Loader:
    def __init__(self, request: Request, channel: Channel) -> None:
        self._request, self._channel = request, channel
        self._used: set[str] = set()
        self._arrays: set[str] = set()
        self._device = request.device

    @contextlib.contextmanager
    def _running(self, actor: str, doing: str = LOADING, given: Input | None = None) -> Iterator[None]:
        self._channel.announce(actor, doing, given)
        generators.seed_all(given.seed if given else self._request.seed)
        try:
            yield
        except UsageError:
            raise
        except (Exception, SystemExit) as error:
            raise CallError(actor, doing, given, error) from None
        self._channel.announce(JUDGE, doing, given)

    def load(self) -> Problem:
        request, guard = self._request, Guard()
        with self._running(PROBLEM if request.problem else CANDIDATE):
            home = load_file(request.problem or request.file, request.constants, self._used)
        _set_up_reproducer(home)
        switches, solution = Switches(), home
        is_kernelbench = not hasattr(home, "inputs") and hasattr(home, "get_inputs")
        if not callable(inputs := getattr(home, "get_inputs" if is_kernelbench else "inputs", None)):
            hint = "" if request.problem else ". If another file has it, name that with --problem"
            raise UsageError(f"{request.problem or request.file} defines no inputs() that returns the arguments{hint}")
        if is_kernelbench and self._device is None and torch.cuda.is_available():
            self._device = "cuda"
        reference = getattr(home, "reference", getattr(home, "Model", None) if is_kernelbench else None)
        theirs = None if reference is None else self._subject(reference, "reference", REFERENCE, home, is_kernelbench)
        if request.problem:
            guard = Guard(home)
            with self._running(CANDIDATE):
                solution = load_file(request.file, request.constants, self._used)
        if unused := sorted(set(request.constants) - self._used):
            raise UsageError(f"--set {unused[0]}: {request.problem or request.file} assigns no {unused[0]} at its top")
        name = request.function or next((name for name in _USUAL_NAMES if hasattr(solution, name)), None)
        ours = self._subject(_find(solution, name, request.file), str(name), CANDIDATE, home, is_kernelbench)
        if theirs is not None:
            theirs.aliases = _aliases(theirs.parameters(), ours.parameters())
            for subject in (ours, theirs):
                subject.setting = functools.partial(switches.restored, in_earnest=subject is theirs)
        return Problem(ours, theirs, lambda seed: self._case(inputs, seed), guard, switches, is_kernelbench)

    def _subject(self, found: Any, name: str, actor: str, home: ModuleType, is_inference: bool) -> Subject:
        if type(found).__module__.startswith("triton"):
            raise UsageError(f"{name} is a bare Triton kernel; name the function that allocates and launches it")
        if not callable(found):
            raise UsageError(f"{name} is a {type(found).__name__}, not a function or a module")
        if actor == CANDIDATE:
            self._channel.send("candidate_line", definition(found))
        if isinstance(found, type) and issubclass(found, torch.autograd.Function):
            found = found.apply
        elif isinstance(found, type):
            with self._running(PROBLEM):
                settings = self._placed(tuple(getattr(home, "get_init_inputs", tuple)()))
            with self._running(actor):  # under the same seed, both get the same weights
                found = found(*settings)
        if isinstance(found, torch.nn.Module) and self._device:
            with self._running(actor):
                found.to(self._device)
        return Subject(found, actor, self._channel.announce, is_inference=is_inference, arrays=self._arrays)

    def _case(self, inputs: Callable[[], Any], seed: int) -> Case:
        with self._running(PROBLEM, "inputs()", Input(seed)):
            arguments = inputs()
            if not isinstance(arguments, tuple | list):
                hint = ", as in `return (x,)`" * isinstance(arguments, torch.Tensor)
                raise UsageError(f"inputs() must return a tuple of arguments{hint}, not a {type(arguments).__name__}")
            return case_of(with_leaves(self._as_tensor, self._placed(tuple(arguments))), Input(seed))

    def _as_tensor(self, name: str, leaf: Any) -> Any:
        if is_array(leaf) and leaf.ndim:
            with contextlib.suppress(TypeError, ValueError):  # it holds text, say
                leaf = torch.from_numpy(leaf.copy("K"))
                self._arrays.add(name)
        return leaf

    def _placed(self, arguments: Arguments) -> Arguments:
        return with_tensors(lambda _, tensor: tensor.to(self._device), arguments) if self._device else arguments


def _find(module: ModuleType, name: str | None, file: str) -> Any:
    found: Any = module
    with contextlib.suppress(AttributeError):
        for part in (name or "").split("."):
            found = getattr(found, part)
        return found
    own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
    known = f"It defines {first_few(own, 12)}" if own else "It defines no function"
    raise UsageError(f"{file} has no {name}. {known}" if name else f"name the kernel, as {file}:FUNCTION. {known}")


def definition(found: Any) -> tuple[str, int] | None:
    with contextlib.suppress(Exception):
        code = inspect.unwrap(getattr(found, "forward", found)).__code__
        return code.co_filename, code.co_firstlineno
    return None


def _set_up_reproducer(module: ModuleType) -> None:
    """One that `samebits check` wrote says how the job ran the op."""
    if all(hasattr(module, name) for name in _REPRODUCER_NAMES):
        torch.set_num_threads(module.THREADS)
        if module.DETERMINISTIC_ALGORITHMS:
            torch.use_deterministic_algorithms(True, warn_only=True)


def _aliases(theirs: Results, ours: Results) -> dict[str, str]:
    """Parameters go together if their values are equal, and their names too or else no others have those values."""
    is_lazy = torch.nn.parameter.is_lazy
    their_bits, our_bits = ({n: bits(t) for n, t in named.items() if not is_lazy(t)} for named in (theirs, ours))
    aliases = {}
    for name, value in their_bits.items():
        equals = [other for other, its in our_bits.items() if its == value]
        is_unique = len(equals) == 1 and list(their_bits.values()).count(value) == 1
        aliases[name] = name if name in equals else equals[0] if is_unique else f"the reference's {name}"
    return aliases
