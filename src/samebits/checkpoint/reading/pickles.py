"""Parses a pickle without importing or calling anything: a call that it asks for becomes a description of that call.

The standard unpickler, even with an allow-list, lets a file choose what is allocated and hashed, which can crash it.
"""

from __future__ import annotations

import _compat_pickle
import itertools
import pickletools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import IO, Any

from ...model.errors import FormatError
from .allowed import require_allowed
from .regions import Region


@dataclass(frozen=True)
class Name:
    """A class, function or constant."""

    text: str

    def __repr__(self) -> str:
        return self.text


@dataclass(eq=False, repr=False)
class Call:
    """An object, as the steps that would make it. Dicts and sets are also kept like this, so that nothing is hashed."""

    name: str
    arguments: tuple[Any, ...] = ()
    state: Any = None
    items: list[Any] = field(default_factory=list)
    entries: list[Any] = field(default_factory=list)  # keys and values in turn

    def pairs(self) -> list[tuple[Any, Any]]:
        return list(zip(self.entries[::2], self.entries[1::2], strict=True))

    def named(self) -> dict[str, Any]:
        """Its entries under text. To hash another key, such as a nested tuple, could take for ever or crash."""
        return {key: value for key, value in self.pairs() if isinstance(key, str)}

    def fields(self) -> dict[str, Any]:
        """Its attributes, from its __dict__ and its slots."""
        parts = self.state if isinstance(self.state, tuple) else (self.state,)
        return {key: value for part in parts if part for key, value in part.named().items()}


DICT, SET = "a dict", "a set"  # no call has these names
_SPARE_STEPS, _STEPS_PER_BYTE = 1_000_000, 20
_LITERALS = frozenset(
    opcode.name
    for opcode in pickletools.opcodes
    if opcode.arg is not None and not opcode.stack_before and opcode.stack_after not in ([], [pickletools.anyobject])
)
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_TUPLES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_PUTS, _GETS = frozenset({"BINPUT", "LONG_BINPUT", "PUT"}), frozenset({"BINGET", "LONG_BINGET", "GET"})


def steps_for(region: Region) -> Iterator[object]:
    """The instructions that its pickles may have in all. Each can make an object, and a packed file holds millions."""
    return itertools.repeat(None, _SPARE_STEPS + _STEPS_PER_BYTE * region.packed_size)


def parse_pickle(stream: IO[bytes], steps: Iterator[object], persistent: Callable[[Any], Any] | None = None) -> Any:
    """The next pickle of the stream. `persistent` resolves references to data that is kept outside it."""
    stack: list[Any] = []
    below: list[list[Any]] = []  # the stacks under each mark
    memo: dict[int, Any] = {}
    argument: Any
    step = ""
    for (opcode, argument, _), _ in zip(pickletools.genops(stream), steps, strict=False):
        step = opcode.name
        if step in _LITERALS:
            stack.append(argument)
        elif step in _PUTS:
            memo[argument] = stack[-1]
        elif step in _GETS:
            stack.append(memo[argument])
        elif step == "MEMOIZE":
            memo[len(memo)] = stack[-1]
        elif step == "MARK":
            below.append(stack)
            stack = []
        elif pickletools.markobject in opcode.stack_before:
            marked, stack = stack, below.pop()
            _take_marked(step, argument, marked, stack)
        elif step == "BINPERSID" and persistent is not None:
            stack.append(persistent(stack.pop()))
        elif step not in ("PROTO", "FRAME", "STOP"):
            _take(step, argument, stack)
    if step != "STOP":
        raise FormatError("it unpacks to far more values than its size suggests; unpack it first")
    (value,) = stack
    return value


def _take_marked(step: str, argument: Any, marked: list[Any], stack: list[Any]) -> None:
    if step == "TUPLE":
        stack.append(tuple(marked))
    elif step == "LIST":
        stack.append(marked)
    elif step == "DICT":
        stack.append(Call(DICT, entries=marked))
    elif step == "FROZENSET":
        stack.append(Call(SET, items=marked))
    elif step == "SETITEMS":
        stack[-1].entries.extend(marked)
    elif step in ("APPENDS", "ADDITEMS"):
        _items_of(stack[-1]).extend(marked)
    elif step == "INST":
        stack.append(_call(_name(*argument.split(" ", 1)), tuple(marked)))
    elif step == "OBJ":
        stack.append(_call(marked[0], tuple(marked[1:])))


def _take(step: str, argument: Any, stack: list[Any]) -> None:
    if step in _CONSTANTS:
        stack.append(_CONSTANTS[step])
    elif step in _TUPLES:
        stack.append(tuple(_pop(stack, _TUPLES[step])))
    elif step in ("REDUCE", "NEWOBJ"):
        stack.append(_call(*_pop(stack, 2)))
    elif step == "EMPTY_LIST":
        stack.append([])
    elif step in ("EMPTY_DICT", "EMPTY_SET"):
        stack.append(Call(DICT if step == "EMPTY_DICT" else SET))
    elif step == "BUILD":
        target, state = _pop(stack, 2)
        if not isinstance(target, Call) or target.state is not None:
            raise ValueError("a state for what takes none")
        target.state = state
        stack.append(target)
    elif step == "SETITEM":
        stack[-3].entries.extend(_pop(stack, 2))
    elif step == "APPEND":
        _items_of(stack[-2]).append(stack.pop())
    elif step == "GLOBAL":
        stack.append(_name(*argument.split(" ", 1)))
    elif step == "STACK_GLOBAL":
        stack.append(_name(*_pop(stack, 2)))
    elif step == "NEWOBJ_EX":
        function, arguments, keywords = _pop(stack, 3)
        stack.append(_call(function, (*arguments, keywords)))
    elif step == "POP":
        stack.pop()
    elif step == "DUP":
        stack.append(stack[-1])
    elif step != "READONLY_BUFFER":
        raise FormatError(f"its pickle refers to something outside the file ({step})")


def _pop(stack: list[Any], count: int) -> list[Any]:
    return [stack.pop() for _ in range(count)][::-1]


def _items_of(target: Any) -> list[Any]:
    items: list[Any] = target if isinstance(target, list) else target.items
    return items


def _name(module: str, name: str) -> Name:
    module, name = _compat_pickle.NAME_MAPPING.get((module + "", name + ""), (module, name))  # both must be text
    text = f"{_compat_pickle.IMPORT_MAPPING.get(module, module)}.{name}"
    require_allowed(text, is_called=False)
    return Name(text)


def _call(function: Any, arguments: Any) -> Call:
    if not isinstance(function, Name) or not isinstance(arguments, tuple):
        raise ValueError("a call of what is no function")
    require_allowed(function.text, is_called=True)
    return Call(function.text, arguments)
