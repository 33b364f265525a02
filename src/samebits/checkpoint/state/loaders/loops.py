"""What the program's frames and source say about the loop that uses a loader."""

from __future__ import annotations

import ast
import functools
import inspect
import linecache
import numbers
import sys
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from types import CodeType, FrameType

from ....intercept.callers import LIBRARY, USER, kinds, stack, users_frames

_FOR = ast.For | ast.AsyncFor


@dataclass(frozen=True)
class Site:
    """Where iter(loader) was called."""

    place: str
    call: tuple[int, int]  # the same for the loaders of one zip()
    counters: dict[str, int]  # the targets of the loops around it, and variables called epoch
    epoch_counters: list[str]  # those that cannot go up while the iterator is in use
    loop_counter: str | None  # of the nearest loop
    loop: tuple[CodeType, range] | None  # the nearest one's lines
    is_for_loop: bool  # whether the iterator ends with a for statement
    is_cycled: bool
    has_source: bool
    step_counters: frozenset[str] = frozenset()  # that were seen to go up while the iterator was in use

    def steps_seen(self) -> list[str]:
        """The step counters, with those that have gone up since."""
        if self.counters.keys() <= {*self.epoch_counters, *self.step_counters}:
            return sorted(self.step_counters)
        risen = {name for name, value in running_counters().items() if value > self.counters.get(name, value)}
        return sorted(self.step_counters | risen.difference(self.epoch_counters))

    def is_loop_running(self) -> bool:
        if self.loop is None:
            return False
        code, lines = self.loop
        return any(frame.f_code is code and frame.f_lineno in lines for frame in stack())


def site() -> Site:
    frames = users_frames()
    if not frames:
        return Site("", (0, 0), {}, [], None, None, False, False, True)
    while len(frames) > 1 and _only_passes_batches_on(frames[0], frames[1]):
        del frames[0]
    nearest, statements = frames[0], _statements(frames[0])
    is_for_loop = bool(statements) and isinstance(statements[-1], _FOR)
    counters: dict[str, int] = {}
    epoch_counters: list[str] = []
    loop, loop_counter, is_past_generator = None, None, False
    for frame in frames:
        loops = _loops(frame)
        for name, value in _integers(frame, ["epoch", *_targets(loops)]).items():
            counters.setdefault(_key(frame, name), value)
            if not is_past_generator and (is_for_loop or name == "epoch"):
                epoch_counters.append(_key(frame, name))
        if loops and loop is None:
            loop = frame.f_code, _lines(loops[-1])
            target = getattr(loops[-1], "target", None)
            loop_counter = _key(frame, target.id) if isinstance(target, ast.Name) else None
        is_past_generator |= _is_generator(frame)
    return Site(
        place=_key(nearest, linecache.getline(nearest.f_code.co_filename, nearest.f_lineno or 0).strip()),
        call=(id(nearest), nearest.f_lasti),
        counters=counters,
        epoch_counters=epoch_counters,
        loop_counter=loop_counter,
        loop=loop,
        is_for_loop=is_for_loop,
        is_cycled=_is_called_directly() and any(_callee(call) == "cycle" for call in _calls(statements)),
        has_source=bool(statements),
    )


def _only_passes_batches_on(frame: FrameType, caller: FrameType) -> bool:
    """Whether it is a generator for one pass, which the caller's for statement has made."""
    statements, name = _statements(caller), frame.f_code.co_name
    if not (_is_generator(frame) and not _loops(frame) and statements and isinstance(statements[-1], _FOR)):
        return False
    return name == "__iter__" or any(_callee(call) == name for call in _calls(statements))


def _is_generator(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR)


def running_counters() -> dict[str, int]:
    """The targets of the loops around this call."""
    found = ((frame, _integers(frame, _targets(_loops(frame)))) for frame in reversed(users_frames()))
    return {_key(frame, name): value for frame, values in found for name, value in values.items()}


def expects_a_batch() -> bool:
    """Whether the program is calling next() with no default, and with nothing to catch StopIteration."""
    frames = users_frames()
    calls = _calls(_statements(frames[0])) if frames and _is_called_directly() else []
    if not any((_callee(call), len(call.args)) in (("next", 1), ("__next__", 0)) for call in calls):
        return False
    return not any(_catches_the_end(_statements(frame), is_nearest=frame is frames[0]) for frame in frames)


def _catches_the_end(statements: list[ast.AST], is_nearest: bool) -> bool:
    for inner, outer in zip(reversed(statements), reversed(statements[:-1]), strict=False):
        is_nearest &= not isinstance(inner, _FOR | ast.While)  # a catch-all around a loop is there for errors
        if isinstance(outer, ast.Try) and inner in outer.body:
            caught = {name for h in outer.handlers for name in (_names(h.type) if h.type else ["Exception"])}
            if "StopIteration" in caught or (is_nearest and caught & {"Exception", "BaseException"}):
                return True
    return False


def _is_called_directly() -> bool:
    """By the program, and not by a library that may have a loop of its own."""
    for frame in stack():
        kind = kinds[frame.f_code.co_filename]
        if kind >= LIBRARY and not frame.f_globals.get("__name__", "").startswith("tqdm"):
            return kind == USER
    return False


def _key(frame: FrameType, name: str) -> str:
    return f"{frame.f_code.co_name}: {name}"


def _integers(frame: FrameType, names: Iterable[str]) -> dict[str, int]:
    code = frame.f_code
    is_function = bool(code.co_flags & inspect.CO_OPTIMIZED)
    own = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
    if is_function and own.isdisjoint(names):
        return {}
    variables = frame.f_locals
    found = {name: variables.get(name) for name in names}
    if is_function and sys.version_info < (3, 13):  # a copy, which would keep the frame's old values alive
        for name in own:
            variables.pop(name, None)
    return {name: int(value) for name, value in found.items() if isinstance(value, numbers.Integral)}


def _loops(frame: FrameType) -> list[ast.AST]:
    return [node for node in _statements(frame)[:-1] if isinstance(node, _FOR | ast.While)]


def _targets(loops: list[ast.AST]) -> list[str]:
    return [name for node in loops if isinstance(node, _FOR) for name in _names(node.target)]


def _statements(frame: FrameType) -> list[ast.AST]:
    """Those around the frame's line, within its function, from the outside in. Empty without source."""
    return _statements_at(frame.f_code.co_filename, frame.f_lineno)


@functools.lru_cache(maxsize=256)
def _statements_at(file: str, line: int) -> list[ast.AST]:
    around: list[ast.AST] = []
    node = _tree(file)
    while node is not None:
        inner = (part for part in _blocks(node) if line in _lines(part))
        node = next((part for part in inner if not (around and line == _lines(around[-1]).start)), None)
        if node is not None:
            around.append(node)
    functions = [i for i, part in enumerate(around[:-1]) if isinstance(part, ast.FunctionDef | ast.AsyncFunctionDef)]
    return around[functions[-1] + 1 :] if functions else around


@functools.lru_cache(maxsize=32)
def _tree(file: str) -> ast.AST | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python has said them when it compiled the file
            return ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return None


def _blocks(node: ast.AST) -> list[ast.AST]:
    parts = (part.body if isinstance(part, ast.match_case) else [part] for part in ast.iter_child_nodes(node))
    return [part for group in parts for part in group if isinstance(part, ast.stmt | ast.ExceptHandler)]


def _lines(node: ast.AST) -> range:
    return range(vars(node)["lineno"], vars(node)["end_lineno"] + 1)


def _calls(statements: list[ast.AST]) -> list[ast.Call]:
    """In the innermost statement, without its body."""
    parts = [part for last in statements[-1:] for part in ast.iter_child_nodes(last) if isinstance(part, ast.expr)]
    return [node for part in parts for node in ast.walk(part) if isinstance(node, ast.Call)]


def _callee(call: ast.Call) -> str | None:
    return getattr(call.func, "id", None) or getattr(call.func, "attr", None)


def _names(node: ast.AST) -> list[str]:
    return [part.id for part in ast.walk(node) if isinstance(part, ast.Name)]
