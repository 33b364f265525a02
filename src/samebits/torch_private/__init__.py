"""Every private torch API that samebits uses, so that a new torch release means reading one folder.

There is a file for each part of torch. What most of the probe needs is also named here.
"""

from .autograd import current_backward_node, in_backward, next_sequence_number, sequence_number, wrap_backward
from .dispatch import TransparentMode, direct_call, enter_at_bottom, may_decompose, resume, schema_of, suspend
from .dtensors import is_dtensor, local_part, local_tensor, shard_offsets
from .generators import generator_address, generator_among
from .groups import is_in_group, rank_in_group
from .hiding import never_compile, unobserved
from .loaders import BatchFetcher, LoaderIterator, on_unordered_batch, on_worker_batch, on_worker_start
from .modules import (
    MODULE_CALL_CODE,
    keywords_of_module_call,
    own_tensors,
    set_module_call_hook,
    silence_global_hook_warning,
)
from .switches import EXTENSION_PATH, hold_cudnn, hold_deterministic_algorithms, register_for_script, sleep_on_gpu
from .tensors import inner_tensors, is_transform_wrapper, overrides_dispatch, tree_map

__all__ = [
    "EXTENSION_PATH",
    "MODULE_CALL_CODE",
    "BatchFetcher",
    "LoaderIterator",
    "TransparentMode",
    "current_backward_node",
    "direct_call",
    "enter_at_bottom",
    "generator_address",
    "generator_among",
    "hold_cudnn",
    "hold_deterministic_algorithms",
    "in_backward",
    "inner_tensors",
    "is_dtensor",
    "is_in_group",
    "is_transform_wrapper",
    "keywords_of_module_call",
    "local_part",
    "local_tensor",
    "may_decompose",
    "never_compile",
    "next_sequence_number",
    "on_unordered_batch",
    "on_worker_batch",
    "on_worker_start",
    "overrides_dispatch",
    "own_tensors",
    "rank_in_group",
    "register_for_script",
    "resume",
    "schema_of",
    "sequence_number",
    "set_module_call_hook",
    "shard_offsets",
    "silence_global_hook_warning",
    "sleep_on_gpu",
    "suspend",
    "tree_map",
    "unobserved",
    "wrap_backward",
]
