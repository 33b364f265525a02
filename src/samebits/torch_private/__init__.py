"""Every private torch API that samebits uses, so that a new torch release means reading one folder."""

from __future__ import annotations

import sys
import types
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _python_dispatch, _pytree

Tensor = torch.Tensor
tree_map = _pytree.tree_map
TorchDispatchMode = _python_dispatch.TorchDispatchMode

current_backward_node: Callable[[], Any] = torch._C._current_autograd_node
next_sequence_number: Callable[[], int] = torch._C._autograd._get_sequence_nr
EXTENSION_PATH: str = torch._C.__file__
MODULE_CALL_CODE = torch.nn.Module._wrapped_call_impl.__code__


class unobserved:
    """Hide our own tensor operations from autograd and from every mode, the user's and ours."""

    def __enter__(self) -> None:
        self._functions = torch._C.DisableTorchFunction()
        self._functions.__enter__()
        self._modes = [torch._C._pop_torch_dispatch_stack(None) for _ in range(torch._C._len_torch_dispatch_stack())]
        self._grad = torch.is_grad_enabled()
        torch._C._set_grad_enabled(False)

    def __exit__(self, *_: object) -> None:
        torch._C._set_grad_enabled(self._grad)
        for mode in reversed(self._modes):
            torch._C._push_on_torch_dispatch_stack(mode)
        self._functions.__exit__(None, None, None)


def never_compile(function: Callable[..., Any]) -> None:
    """Keep torch.compile out of `function` and its callees, at no cost per call and without importing dynamo."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def sleep_on_gpu(cycles: int) -> None:
    """Occupy the current stream."""
    torch.cuda._sleep(cycles)


# Tensors


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor._api")
    return module is not None and isinstance(value, module.DTensor)


def local_part(value: Any) -> Any:
    """This rank's part of a DTensor; anything else as it is."""
    return local_tensor(value) if is_dtensor(value) else value


def local_tensor(dtensor: Any) -> Tensor:
    local: Tensor = dtensor._local_tensor
    return local


def shard_offsets(dtensor: Any) -> tuple[int, ...]:
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    return compute_local_shape_and_global_offset(dtensor.shape, dtensor.device_mesh, dtensor.placements)[1]


def overrides_dispatch(tensor: Tensor) -> bool:
    """Whether this is a subclass whose data may lie elsewhere than in its own storage."""
    return bool(torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python))


def inner_tensors(tensor: Any) -> list[Any] | None:
    """What a wrapper subclass is made of, or None if it does not say."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return None
    return [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]


def is_transform_wrapper(tensor: Tensor) -> bool:
    """Whether the tensor only exists inside torch.func.grad, vmap and the like."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def own_tensors(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """A module's parameters, buffers and children, without running any code of its class."""
    fields = vars(module)
    return fields.get("_parameters", {}), fields.get("_buffers", {}), fields.get("_modules", {})


# Autograd


def wrap_backward(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Put a wrapper at the one place that Tensor.backward, autograd.backward and autograd.grad all pass."""
    autograd: Any = torch.autograd
    autograd._engine_run_backward = wrap(autograd._engine_run_backward)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def sequence_number(node: Any) -> int:
    number: int = node._sequence_nr()
    return number


# Modules and loaders

BatchFetcher = torch.utils.data._utils.fetch._MapDatasetFetcher
LoaderIterator = torch.utils.data.dataloader._BaseDataLoaderIter
_HOOK_KEY = -0x5A3EB175  # a fixed key, because compiled code guards on the keys of the hook table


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


def on_worker_start(callback: Callable[[], None]) -> None:
    """Call back in each of a DataLoader's workers, once torch has set its signal handlers."""
    handling: Any = torch.utils.data._utils.signal_handling
    set_handlers = handling._set_worker_signal_handlers

    def set_and_call_back() -> None:
        set_handlers()
        callback()

    handling._set_worker_signal_handlers = set_and_call_back


def on_worker_batch(callback: Callable[[object], None]) -> None:
    """Call back with each batch that a DataLoader's workers deliver."""
    iterator: Any = torch.utils.data.dataloader._MultiProcessingDataLoaderIter
    next_data = iterator._next_data

    def observed_next_data(self: object) -> object:
        batch = next_data(self)
        callback(batch)
        return batch

    iterator._next_data = observed_next_data


def on_unordered_batch(callback: Callable[[object, int], None]) -> None:
    """Call back with a loader's dataset and the number of each batch that it takes from its workers out of turn."""
    iterator: Any = torch.utils.data.dataloader._MultiProcessingDataLoaderIter
    get_data = iterator._get_data

    def observed_get_data(self: Any) -> Any:
        arrival = get_data(self)
        if not self._in_order and isinstance(arrival[0], int):
            callback(self._dataset, arrival[0])
        return arrival

    iterator._get_data = observed_get_data


# Switches


def hold_deterministic_algorithms(strict: bool, fill: bool) -> None:
    """The public function imports the compiler, which takes a second. The program may still ask for more."""
    switch = torch._C._set_deterministic_algorithms

    def held(mode: bool, *, warn_only: bool = False) -> None:
        switch(True, warn_only=not strict and (warn_only or not mode))

    torch._C._set_deterministic_algorithms = held
    held(torch.are_deterministic_algorithms_enabled(), warn_only=torch.is_deterministic_algorithms_warn_only_enabled())
    torch._C._set_deterministic_fill_uninitialized_memory(fill)


def hold_cudnn() -> None:
    for name, value in (("deterministic", True), ("benchmark", False)):
        switch = getattr(torch._C, f"_set_cudnn_{name}")
        switch(value)
        vars(type(torch.backends.cudnn))[name].setter = lambda _wanted: None
        setattr(torch._C, f"_set_cudnn_{name}", lambda _wanted: None)


def register_for_script(function: Callable[..., Any], operator: str) -> None:
    """TorchScript knows torch's functions by their identity."""
    torch.jit._builtins._register_builtin(function, operator)


# Dispatch modes


class TransparentMode(TorchDispatchMode):
    """A mode under which compiled code stays compiled."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # else torch.compile would fall back to eager, and give other bits

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # never_compile does that, without a wrapper around every op


def generator_among(args: Any, kwargs: Any) -> torch.Generator | None:
    return next((value for value in (*args, *kwargs.values()) if isinstance(value, torch.Generator)), None)


def generator_address(generator: Any) -> int:
    """A mode is given a new Python object for the same generator."""
    address: int = generator._cdata
    return address


def enter_at_bottom(mode: TorchDispatchMode) -> None:
    """Make `mode` active on this thread for good, beneath any modes that the user will exit later."""
    stack = _python_dispatch._get_current_dispatch_mode_stack()
    if mode in stack:
        return
    with unobserved():
        mode.__enter__()


def suspend(mode: TorchDispatchMode) -> bool:
    """Take `mode` off the stack if it is on top."""
    on_top = _python_dispatch._get_current_dispatch_mode() is mode
    if on_top:
        _python_dispatch._pop_mode()
    return on_top


def resume(mode: TorchDispatchMode) -> None:
    _python_dispatch._push_mode(mode)


def schema_of(operator: Any) -> Any:
    """An operator's schema; None for a higher-order operator."""
    return getattr(operator, "_schema", None) if isinstance(operator, torch._ops.OpOverload) else None


def may_decompose(operator: Any) -> bool:
    """Whether the operator is a composite, whose schema may promise a view that it does not always give."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), "CompositeImplicitAutograd")


def direct_call(operator: Any) -> Callable[..., Any]:
    """The operator without its Python wrapper, which only forwards the call."""
    call: Callable[..., Any] = operator._op if type(operator) is torch._ops.OpOverload else operator
    return call


def rank_in_group(boxed_group: Any) -> int:
    return torch.distributed.ProcessGroup.unbox(boxed_group).rank()
