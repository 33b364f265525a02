"""A module's own tables, and hooks."""

from __future__ import annotations

import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

MODULE_CALL_CODE = torch.nn.Module._wrapped_call_impl.__code__
# Under these, torch.compile, FSDP and activation checkpointing hold the module that they wrap.
WRAPPED_ATTRIBUTES = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_HOOK_KEY = -0x5A3EB175  # a fixed key, because compiled code guards on the keys of the hook table


def own_tensors(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """A module's parameters, buffers and children, without running any code of its class."""
    fields = vars(module)
    return fields.get("_parameters", {}), fields.get("_buffers", {}), fields.get("_modules", {})


def set_module_call_hook(hook: Callable[..., None] | None, slot: int = 0) -> None:
    """Set or clear one of our global forward pre-hooks. Slots are independent of each other."""
    hooks = torch.nn.modules.module._global_forward_pre_hooks
    if hook is None:
        hooks.pop(_HOOK_KEY - slot, None)
    else:
        hooks[_HOOK_KEY - slot] = hook


def silence_global_hook_warning() -> None:
    warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hooks")


def keywords_of_module_call(caller: types.FrameType) -> object:
    """A global pre-hook is not given the call's keywords, so take them from the frame that calls it."""
    return caller.f_locals.get("kwargs")


def transient_buffers(module: torch.nn.Module) -> set[str]:
    """The names of its own buffers that state_dict() leaves out."""
    return getattr(module, "_non_persistent_buffers_set", set())


def run_first(hook: Any) -> None:
    """Of the handle that registering a hook has returned."""
    hook.hooks_dict_ref().move_to_end(hook.id, last=False)


def persistent_buffers(module: torch.nn.Module) -> Iterator[tuple[dict[str, Any], str]]:
    """Each of its own, as the table that holds it and its key."""
    for key, buffer in module._buffers.items():
        if buffer is not None and key not in module._non_persistent_buffers_set:
            yield module._buffers, key
