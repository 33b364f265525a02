"""Fingerprints of whole values: tensors, arrays, scalars, and containers of those."""

from __future__ import annotations

import enum
import os
import struct
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from ..model.errors import NoDataError, UnsupportedValueError
from .arrays import fingerprint_array
from .definition import digest, digest_of_parts

if TYPE_CHECKING:
    from .tensors import TensorQueue

MAX_DEPTH = 100


@dataclass(frozen=True)
class Fingerprint:
    """The 64-bit digest of a value's exact bits. Compare with ==; `str` gives stable text."""

    value: int

    def __str__(self) -> str:
        return f"{self.value:016x}"

    def __repr__(self) -> str:
        return f"Fingerprint(0x{self})"


def fingerprint(value: object) -> Fingerprint:
    """The fingerprint of a tensor, a NumPy array, a scalar, or a nested state dict of them.

    For a DTensor it is that of the whole tensor, and every rank of its mesh must make the call.
    """
    batch = Batch()
    batch.add(value)
    return Fingerprint(batch.finish()[0])


class _Known(NamedTuple):
    value: int


class _Container(NamedTuple):
    tag: str
    parts: list[_Node]
    ordered: bool = True


_Node = int | _Known | _Container  # an int is an index into the tensor queue


class Batch:
    """Fingerprints many values with one call into each kernel, and one wait for each device.

    With `observing`, it is fit for use on a program that has not asked for it: a DTensor is its local part,
    so nothing is communicated; a tensor without memory and an object of an unknown class are placeholders.
    """

    def __init__(self, observing: bool = False) -> None:
        self._observing = observing
        self._nodes: list[_Node] = []
        self._queue: TensorQueue | None = None

    def add(self, value: object) -> int:
        """Queue a value, and return the index of its fingerprint."""
        self._nodes.append(self._node(value, 0))
        return len(self._nodes) - 1

    def add_all(self, values: Sequence[object]) -> None:
        """As `add` for each, but faster for a long list of plain tensors."""
        indices = self._tensors().add_plain(values) if "torch" in sys.modules else [None] * len(values)
        self._nodes += [self._node(v, 0) if index is None else index for v, index in zip(values, indices, strict=True)]

    def read(self) -> None:
        """Take the bits of everything queued so far; the values may change afterwards."""
        if self._queue is not None:
            self._queue.read()

    def finish(self) -> list[int]:
        tensors = [] if self._queue is None else self._queue.finish()
        return [tensors[node] if type(node) is int else _evaluate(node, tensors) for node in self._nodes]

    def _node(self, value: Any, depth: int) -> _Node:
        torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
        if torch is not None and isinstance(value, torch.Tensor):
            return self._tensor_node(value, depth)
        if depth > MAX_DEPTH:
            raise UnsupportedValueError(f"the value contains itself, or is nested more than {MAX_DEPTH} deep")
        if numpy is not None and isinstance(value, numpy.ndarray | numpy.generic):
            if hasattr(value, "mask"):
                return self._container("masked", [value.data, numpy.ma.getmaskarray(value)], depth)
            if value.dtype.names is not None:
                return self._container("fields", [(name, value[name]) for name in value.dtype.names], depth)
            if value.dtype.hasobject:
                return self._container("objects", [value.shape, *value.flat], depth)
            return _Known(fingerprint_array(numpy.asarray(value)))
        if (scalar := _scalar_digest(value)) is not None:
            return _Known(scalar)
        if isinstance(value, Mapping):
            return _Container("mapping", [self._container("item", item, depth) for item in value.items()], False)
        if isinstance(value, list | tuple):
            return self._container("sequence", value, depth)
        if isinstance(value, set | frozenset):
            return self._container("set", value, depth)._replace(ordered=False)
        if torch is not None and isinstance(value, torch.dtype | torch.device):
            return _Known(digest("torch", str(value).encode()))
        if self._observing:
            return _Known(digest("unknown"))
        hint = "; pass its state_dict()" if hasattr(value, "state_dict") else ""
        raise UnsupportedValueError(f"cannot fingerprint a value of type {type(value).__name__}{hint}")

    def _container(self, tag: str, values: Any, depth: int) -> _Container:
        return _Container(tag, [self._node(value, depth + 1) for value in values])

    def _tensors(self) -> TensorQueue:
        if self._queue is None:
            from .tensors import TensorQueue  # torch is imported only once a tensor has been seen

            self._queue = TensorQueue(local=self._observing)
        return self._queue

    def _tensor_node(self, tensor: Any, depth: int) -> _Node:
        try:
            queued = self._tensors().add(tensor)
        except NoDataError:
            if not self._observing:
                raise
            return _Known(digest("no data"))
        return queued if isinstance(queued, int) else self._container(*queued, depth)


def _scalar_digest(value: object) -> int | None:
    match value:
        case None:
            return digest("none")
        case bool():
            return digest("bool", bytes([value]))
        case int():
            return digest("int", int.__format__(value, "x").encode())
        case float():
            return digest("float", struct.pack("<d", value))
        case complex():
            return digest("complex", struct.pack("<dd", value.real, value.imag))
        case str():
            return digest("str", value.encode(errors="surrogatepass"))
        case bytes() | bytearray():
            return digest("bytes", bytes(value))
        case enum.Enum():
            return digest("str", value.name.encode())
        case os.PathLike():
            return _scalar_digest(os.fspath(value))
    return None


def _evaluate(node: _Node, tensors: list[int]) -> int:
    if isinstance(node, int):
        return tensors[node]
    if isinstance(node, _Known):
        return node.value
    parts = [_evaluate(part, tensors) for part in node.parts]
    return digest_of_parts(node.tag, parts if node.ordered else sorted(parts))
