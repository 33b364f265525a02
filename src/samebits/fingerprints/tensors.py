"""Takes each kind of torch tensor apart into plain strided ones, and fingerprints those together."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from .. import torch_private
from ..model.errors import NoDataError, UnsupportedValueError
from .definition import MASK, header
from .sums import WHOLE, Pending, Piece, finish_sums, start_sums

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


class TensorQueue:
    """Collects plain tensors, so that one call reads them all."""

    def __init__(self, local: bool = False) -> None:
        self._local = local  # a DTensor stands for its local part, not for the whole
        self._waiting: list[Piece] = []
        self._started: list[int | Pending] = []
        self._headers: list[int] = []
        self._sharded: dict[tuple[Any, int], list[int]] = defaultdict(list)

    def add(self, tensor: torch.Tensor) -> int | tuple[str, list[Any]]:
        """Queue a tensor and return the index of its fingerprint; or the tag and the parts that it is made of."""
        if is_plain(tensor):
            return self._add_whole(tensor)
        if not torch_private.is_dtensor(tensor):
            return _take_apart(tensor)
        return self.add(torch_private.local_tensor(tensor)) if self._local else self._add_dtensor(tensor)

    def add_plain(self, values: Sequence[Any]) -> list[int | None]:
        """Queue those of `values` that need no special care, as nearly all weights do. None stands for the others."""
        indices: list[int | None] = []
        waiting, headers = self._waiting, self._headers
        for value in values:
            if type(value) in _PLAIN_TYPES and is_ordinary(value):
                indices.append(len(headers))
                waiting.append((value, WHOLE))
                headers.append(header(value.dtype, value.shape))
            else:
                indices.append(None)
        return indices

    def _add_whole(self, tensor: torch.Tensor) -> int:
        return self._add(tensor, WHOLE, header(tensor.dtype, tensor.shape))

    def add_shard(self, tensor: torch.Tensor, offsets: Sequence[int], whole: Sequence[int]) -> int:
        """Queue a box within a larger tensor. Its result is its keyed sum, without a header."""
        return self._add(tensor, run_positions(tensor.shape, offsets, whole, tensor.element_size()), 0)

    def _add_dtensor(self, dtensor: Any) -> int:
        """Queue a DTensor. Its result is that of the whole, so `finish` is a collective."""
        from torch.distributed.tensor import Replicate, Shard

        if dtensor.device_mesh.get_coordinate() is None:
            raise NoDataError("this rank is not in the DTensor's mesh; fingerprint it on the ranks that are")
        boxes = all(type(placement) in (Shard, Replicate) for placement in dtensor.placements)
        local = torch_private.local_tensor(dtensor) if boxes else dtensor.full_tensor()
        local = local.wait() if hasattr(local, "wait") else local
        if not is_plain(local):
            raise UnsupportedValueError(f"cannot fingerprint a DTensor made of {type(local).__name__}")
        if not boxes:
            return self._add_whole(local)
        index = self.add_shard(local, torch_private.shard_offsets(dtensor), dtensor.shape)
        self._headers[index] = header(dtensor.dtype, dtensor.shape)
        for dim, placement in enumerate(dtensor.placements):
            if placement.is_shard():
                self._sharded[dtensor.device_mesh, dim].append(index)
        return index

    def _add(self, tensor: torch.Tensor, positions: Sequence[int], addend: int) -> int:
        if tensor.is_conj() or tensor.is_neg():
            with torch_private.unobserved():
                tensor = tensor.resolve_conj().resolve_neg()
        if not has_data(tensor):
            raise NoDataError(f"a tensor of shape {list(tensor.shape)} on {tensor.device} has no data to fingerprint")
        self._waiting.append((tensor, positions))
        self._headers.append(addend)
        return len(self._headers) - 1

    def read(self) -> None:
        """Take the bits of everything queued so far; the tensors may change afterwards."""
        if self._waiting:
            with torch_private.unobserved():
                self._started += start_sums(self._waiting)
            self._waiting = []

    def finish(self) -> list[int]:
        self.read()
        with torch_private.unobserved():
            sums = finish_sums(self._started)
            for (mesh, dim), indices in sorted(self._sharded.items(), key=lambda item: item[0][1]):
                signed = [(sums[index] + 2**63 & MASK) - 2**63 for index in indices]
                parts = torch.tensor(signed, dtype=torch.int64, device=mesh.device_type)
                torch.distributed.all_reduce(parts, group=mesh.get_group(dim))
                for index, total in zip(indices, parts.tolist(), strict=True):
                    sums[index] = total
        return [(total + addend) & MASK for total, addend in zip(sums, self._headers, strict=True)]


def is_ordinary(tensor: torch.Tensor) -> bool:
    """A quick test that implies `is_plain` and `has_data`, and that no conjugation or negation is pending."""
    try:
        storage = tensor.untyped_storage()
        start = storage.data_ptr()
        fits = start != 0 and tensor.data_ptr() + tensor.nbytes <= start + storage.nbytes()
    except RuntimeError:
        return False
    unusual = tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg()
    return fits and tensor.is_contiguous() and not unusual


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a tensor is nothing more than strided elements in its own storage."""
    return (
        (type(tensor) in _PLAIN_TYPES or not (is_lazy(tensor) or torch_private.overrides_dispatch(tensor)))
        and tensor.layout is torch.strided
        and not tensor.is_quantized
        and not tensor.is_nested
    )


def has_data(tensor: torch.Tensor) -> bool:
    """False for a plain tensor on the meta device, or one whose storage was freed, as FSDP does."""
    size = tensor.nbytes
    if size == 0:
        return True
    if tensor.is_meta or torch_private.is_transform_wrapper(tensor):
        return False
    if not tensor.is_contiguous():
        size = extent(tensor.shape, tensor.stride()) * tensor.element_size()
    storage = tensor.untyped_storage()
    try:
        return storage.nbytes() >= tensor.storage_offset() * tensor.element_size() + size and storage.data_ptr() != 0
    except RuntimeError:  # autograd's placeholder for zeros
        return False


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements of storage lie from a non-empty tensor's first element to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _take_apart(tensor: torch.Tensor) -> tuple[str, list[Any]]:
    """A tag and the values that define a tensor which is not plain."""
    if is_lazy(tensor):
        raise NoDataError("a lazy module's tensor has no data to fingerprint before the first call")
    with torch_private.unobserved():
        if tensor.is_nested:
            return "nested", list(tensor.unbind())
        shape = list(tensor.shape)
        if torch_private.overrides_dispatch(tensor):
            inner = torch_private.inner_tensors(tensor)
            if inner is None:
                raise UnsupportedValueError(f"cannot see the data of the tensor subclass {type(tensor).__name__}")
            return "subclass", [shape, *(part for part in inner if isinstance(part, torch.Tensor))]
        if tensor.is_quantized:
            return "quantized", [str(tensor.dtype), tensor.int_repr(), *_quantization(tensor)]
        tag = str(tensor.layout).removeprefix("torch.")
        if tensor.layout is torch.sparse_coo:
            coalesced = tensor.coalesce()
            return tag, [shape, coalesced.indices(), coalesced.values()]
        if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
            return tag, [shape, tensor.crow_indices(), tensor.col_indices(), tensor.values()]
        if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
            return tag, [shape, tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
        return "opaque", [tensor.to_dense()]


def _quantization(tensor: torch.Tensor) -> list[Any]:
    if tensor.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
        return [tensor.q_scale(), tensor.q_zero_point()]
    return [tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points(), tensor.q_per_channel_axis()]


def run_positions(shape: Sequence[int], offsets: Sequence[int], whole: Sequence[int], item_size: int) -> list[int]:
    """Where each unbroken run of a box starts among the bytes of the whole tensor."""
    strides = [item_size * math.prod(whole[dim + 1 :]) for dim in range(len(whole))]
    start = sum(offset * stride for offset, stride in zip(offsets, strides, strict=True))
    last_cut = max((dim for dim in range(len(whole)) if shape[dim] != whole[dim]), default=0)
    steps = (range(0, shape[dim] * strides[dim], strides[dim] or 1) for dim in range(last_cut))
    return [start + sum(parts) for parts in itertools.product(*steps)]
