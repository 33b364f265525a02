"""The private parts of torch through which its kernels for indexed writes are replaced."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

from .hiding import never_compile

INDEX_PUT = "_index_put_impl_"  # every form of index_put ends here, and so does the backward pass of indexing
INDUCTOR_LOWERING = "torch._inductor.lowering"

_libraries: list[torch.library.Library] = []  # a kernel lasts as long as its library


def replace_kernel(operator: str, backend: str, around: Callable[..., Any]) -> None:
    """`around` is given torch's own kernel, then the dispatch keys and arguments that it takes."""
    original = torch.library.get_kernel(f"aten::{operator}", backend).call_boxed
    never_compile(around)
    _libraries.append(torch.library.Library("aten", "IMPL"))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        _libraries[-1].impl(operator, functools.partial(around, original), backend, with_keyset=True)


def keep_from_inductor(tag: str, lowering: Any) -> None:
    """Have Inductor call the kernel of index_put, as it does in deterministic mode, and not write atomics itself."""
    generate = lowering.index_put_impl_

    def lower(target: Any, indices: Any, values: Any, accumulate: bool, *args: Any, **kwargs: Any) -> Any:
        may_repeat = any(index is not None and index.get_dtype() not in (torch.bool, torch.uint8) for index in indices)
        order_matters = accumulate or (target.get_device().type == "cpu" and values.get_numel() != 1)
        if may_repeat and order_matters and target.get_size():
            return lowering.index_put_fallback(target, indices, values, accumulate)
        return generate(target, indices, values, accumulate, *args, **kwargs)

    lowering.index_put_impl_ = lower
    _tag_compiled_code(tag)


def _tag_compiled_code(tag: str) -> None:
    """Code that was cached without the pin must not be taken. A plain assignment would hold for this thread only."""
    config: Any = torch.compiler.config
    config._config["cache_key_tag"].env_value_force = config.cache_key_tag + tag
