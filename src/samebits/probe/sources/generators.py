"""Draws and seeds of the generators of Python, NumPy and torch."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable
from typing import Any

from ...intercept.callers import is_called_by, users_call
from ...intercept.draws import draws_of_class, draws_of_numpy, draws_of_python, state_of_numpy
from ...intercept.imports import when_imported
from ...intercept.patching import wrap_function, wrap_method
from ...model.sources import Place, Seeding, Source
from .digests import digest, digest_of_state
from .log import EventLog, calling_lines


class Generators:
    def __init__(self, log: EventLog) -> None:
        self._log = log
        self._seeding = dict.fromkeys(("python", "numpy", "torch"), Seeding.NEVER)  # of the global generators
        self._reseeded: dict[int, tuple[Place, ...]] = {}  # private generators, by their address

    def install(self) -> None:
        wrap_function(os, "urandom", self._entropy)
        when_imported("random", self._watch_python)
        when_imported("numpy.random", self._watch_numpy)
        when_imported("torch", self._watch_torch)
        os.register_at_fork(after_in_child=lambda: self._seeding.update(python=Seeding.FORK))

    def note_draw(self, library: str, name: str, private: int, state: Callable[[], object]) -> None:
        def details() -> dict[str, Any]:
            seeding = Seeding.PRIVATE if private else self._seeding[library]
            whose = {"library": library, "generator": private, "reseeded_at": self._reseeded.get(private)}
            return {**whose, "seeding": seeding, "value": digest_of_state(state())}

        self._log.note(Source.DRAW, name, details)

    def _note_seed(self, library: str, name: str, is_global: bool, seed: object) -> None:
        if is_global:
            self._seeding[library] = Seeding.SYSTEM if seed is None else Seeding.GIVEN
        source = Source.RESEED if seed is None else Source.SEED
        self._log.note(
            source, name, lambda: {"library": library, "generator": int(not is_global), "value": digest(seed)}
        )

    def _follow(self, address: int, is_from_system: bool) -> None:
        self._reseeded.pop(address, None)
        if is_from_system:
            self._reseeded[address] = calling_lines()

    def _restoring(self, library: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._seeding[library] = Seeding.GIVEN
        return original(*args, **kwargs)

    def _entropy(self, original: Callable[[int], bytes], size: int) -> bytes:
        data = original(size)
        if users_call("random", "secrets", "uuid"):
            self._log.note(Source.ENTROPY, "os.urandom", lambda: {"value": digest(data)})
        return data

    def _watch_python(self, random: Any) -> None:
        shared = random._inst

        def draw(name: str, generator: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            drawing = generator or args[0]
            if not isinstance(drawing, random.SystemRandom) and not is_called_by("random", "tempfile"):
                private = id(drawing) * (drawing is not shared)
                self.note_draw("python", f"random.{name}", private, lambda: hash(drawing.getstate()[1]))
            return original(*args, **kwargs)

        def seed(original: Callable[..., None], a: object = None, version: int = 2) -> None:
            self._note_seed("python", "random.seed", True, a)
            original(a, version)

        def seed_private(original: Callable[..., None], generator: Any, a: object = None, version: int = 2) -> None:
            if not is_called_by("tempfile", through=("random",)):
                self._note_seed("python", "random.Random", generator is shared, a)
                self._follow(id(generator), a is None)
            original(generator, a, version)

        for name in draws_of_python(random):
            wrap_function(random, name, functools.partial(draw, name, shared))
            wrap_method(random.Random, name, functools.partial(draw, name, None))
        wrap_function(random, "seed", seed)
        wrap_function(random, "setstate", functools.partial(self._restoring, "python"))
        wrap_function(random, "_urandom", self._entropy)
        wrap_method(random.Random, "seed", seed_private)

    def _watch_numpy(self, random: Any) -> None:
        shared = random.mtrand._rand
        taken = threading.local()  # NumPy takes entropy just before it sets up the generator that gets it

        def draw(name: str, generator: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            drawing = generator or args[0]
            private = id(drawing) * (drawing is not shared)
            self.note_draw("numpy", name, private, lambda: state_of_numpy(drawing))
            return original(*args, **kwargs)

        def seed(name: str, skipped: int, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            given = next(iter((*args[skipped:], *kwargs.values())), None)
            is_global = name == "np.random.seed"
            if given is not None or is_global:  # else the taking of entropy is noted, whoever asks for it
                self._note_seed("numpy", name, is_global, given)
            result = original(*args, **kwargs)
            if is_global:
                taken.entropy = False
            return result

        def set_up(original: Callable[..., None], generator: Any, /, *args: Any, **kwargs: Any) -> None:
            original(generator, *args, **kwargs)
            self._follow(id(generator), vars(taken).pop("entropy", False))

        def take_entropy(original: Callable[[int], int], bits: int) -> int:
            taken.entropy = True
            self._note_seed("numpy", "a NumPy generator", False, None)
            return original(bits)

        for name in draws_of_numpy(random):
            wrap_function(random, name, functools.partial(draw, f"np.random.{name}", shared))
        for kind in (random.RandomState, random.Generator):
            for name in draws_of_class(kind):
                wrap_method(kind, name, functools.partial(draw, f"{kind.__name__}.{name}", None))
        for name in ("seed", "default_rng"):
            wrap_function(random, name, functools.partial(seed, f"np.random.{name}", 0))
        for name in ("__init__", "seed"):
            wrap_method(random.RandomState, name, functools.partial(seed, "np.random.RandomState", 1))
        for kind, name in (
            (random.RandomState, "__init__"),
            (random.RandomState, "seed"),
            (random.Generator, "__init__"),
        ):
            wrap_method(kind, name, set_up)
        wrap_function(random, "set_state", functools.partial(self._restoring, "numpy"))
        wrap_function(random.bit_generator, "randbits", take_entropy)

    def _watch_torch(self, torch: Any) -> None:
        from ...torch_private import generator_address

        def manual_seed(original: Callable[..., Any], generator: Any, seed: int) -> Any:
            self._note_seed("torch", "manual_seed", generator is torch.default_generator, seed)
            self._follow(generator_address(generator), False)
            return original(generator, seed)

        def seed(original: Callable[..., Any], generator: Any) -> Any:
            is_global = generator is torch.default_generator
            self._note_seed("torch", "torch.seed" if is_global else "Generator.seed", is_global, None)
            self._follow(generator_address(generator), True)
            return original(generator)

        wrap_method(torch.Generator, "manual_seed", manual_seed)
        wrap_method(torch.Generator, "seed", seed)
