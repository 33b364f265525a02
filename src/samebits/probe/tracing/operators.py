"""What the tracer needs to know about each operator, worked out once from its schema."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from ... import torch_private
from ...model.traces import Operator, Role

# A position among the arguments, or a keyword.
Argument = int | str

ALLOCATING = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_ENTERING = {"lift_fresh", "lift_fresh_copy", "set_", "from_file"}
_SELECTING = {"select", "slice"}
# These take only the shape, or overwrite every element, of their first argument.
_IGNORING_FIRST = {
    *ALLOCATING,
    *_ENTERING,
    *("zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "randint_like"),
    *("new_zeros", "new_ones", "new_full", "copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_"),
    *("uniform_", "normal_", "bernoulli_", "random_", "exponential_", "cauchy_", "geometric_", "log_normal_"),
}
_NOT_DATA = {
    *("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "record_stream", "is_pinned", "is_same_size"),
    *("is_contiguous", "sym_size", "sym_stride", "sym_numel", "sym_storage_offset", "size", "stride", "dim", "numel"),
    *("barrier", "monitored_barrier_", "_has_compatible_shallow_copy_type", "_wrap_tensor_autograd", "wait_tensor"),
}
# Their schemas do not admit that they update the running statistics.
_BATCH_NORMS = {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"}
_SCRATCH_OUTPUTS = {
    "mkldnn_rnn_layer": (3,),
    "_cudnn_rnn": (3, 4),
    "miopen_rnn": (3, 4),
    "_ctc_loss": (1,),
    "_embedding_bag": (1, 2, 3),
    "_embedding_bag_forward_only": (1, 2, 3),
    "_scaled_dot_product_flash_attention": (2, 3, 4, 5, 6),
    "_scaled_dot_product_efficient_attention": (1, 2, 3),
    "_scaled_dot_product_cudnn_attention": (2, 3, 4, 5, 6),
}
# They read a few rows of what may be a whole dataset.
_GATHERING = {"index", "index_select", "embedding", "gather", "take"}
_COLLECTIVE_NAMESPACES = {"c10d", "_c10d_functional", "c10d_functional"}


@dataclass(slots=True)
class Handling:
    """How to trace one operator. `operator` is None for one that moves no data."""

    call: Callable[..., Any]
    operator: Operator | None = None
    number: int = 0
    unread: frozenset[Argument] = field(default_factory=frozenset)
    written: tuple[Argument, ...] = ()
    gathers: bool = False
    is_source: bool = False  # it draws or allocates
    is_broadcast: bool = False
    reads_outputs: bool = True  # a collective's outputs are not ready when it returns


def handling_of(function: Any) -> Handling:
    call, schema = torch_private.direct_call(function), torch_private.schema_of(function)
    if schema is None:
        return Handling(call, Operator(f"higher_order.{function.name()}", Role.COMPUTE))
    namespace, _, name = schema.name.partition("::")
    label = f"{namespace}.{name}"
    if namespace in ("profiler", "prim") or name in _NOT_DATA:
        return Handling(call)
    arguments = {argument.name if argument.kwarg_only else i: argument for i, argument in enumerate(schema.arguments)}
    if namespace in _COLLECTIVE_NAMESPACES:
        return _collective(call, label, arguments)
    if name in _SELECTING:
        return Handling(call, Operator(label, Role.SELECT), unread=frozenset([0]), reads_outputs=False)
    is_view = function.is_view or torch.Tag.inplace_view in function.tags
    if is_view and name not in _ENTERING and not torch_private.may_decompose(function):
        return Handling(call)

    written = [key for key, argument in arguments.items() if argument.alias_info and argument.alias_info.is_write]
    unread = {key for key in written if arguments[key].is_out}
    if name in _IGNORING_FIRST:
        unread.add(0)
    if name in _BATCH_NORMS:
        written += [3, 4]
    operator = Operator(label, _role(name, function), _SCRATCH_OUTPUTS.get(name, ()))
    is_source = operator.role in (Role.RANDOM, Role.ALLOCATE)
    return Handling(call, operator, 0, frozenset(unread), tuple(written), name in _GATHERING, is_source)


def _role(name: str, function: Any) -> Role:
    if name in ALLOCATING:
        return Role.ALLOCATE
    if name in _ENTERING:
        return Role.ENTER
    # Attention and recurrent kernels carry the tag for their dropout, but also have races of their own.
    draws = torch.Tag.nondeterministic_seeded in function.tags and "attention" not in name and "rnn" not in name
    return Role.RANDOM if draws else Role.COMPUTE


def _collective(call: Callable[..., Any], label: str, arguments: dict[Argument, Any]) -> Handling:
    receives = "recv" in label
    outputs = {key for key, argument in arguments.items() if argument.name.startswith("out")}
    unread = frozenset({0} if receives else outputs)
    in_place = label.startswith("c10d.") and not label.endswith("send")
    written = tuple(outputs or ([0] if in_place else []))
    operator = Operator(label, Role.COLLECTIVE)
    return Handling(call, operator, 0, unread, written, is_broadcast=label == "c10d.broadcast_", reads_outputs=False)
