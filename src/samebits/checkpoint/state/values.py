"""Values that are not dense tensors, as DCP stores them: each by torch.save. Only listed classes are let through."""

from __future__ import annotations

import _compat_pickle
import ctypes
import dataclasses
import enum
import functools
import importlib
import io
import pickle
import re
import sys
import types
from typing import Any

import torch

from ...intercept.callers import USER, kinds
from ...model.errors import CheckpointError
from ..reading.allowed import PLAIN_DATA

_DATA = re.compile(
    PLAIN_DATA
    + r"""
    | numpy\.random\._(mt19937\.MT19937|pcg64\.PCG64(DXSM)?|philox\.Philox|sfc64\.SFC64)
    | torch\.(Size|Tensor|device|\w+Storage|storage\.UntypedStorage|serialization\._get_layout|nn\.parameter\.Parameter)
    | torch\.(_C\.Generator|_tensor\._rebuild_from_type_v2|torch_version\.TorchVersion)
    | torch\._utils\._rebuild_(tensor(_v[23])?|parameter(_with_state)?|sparse_tensor|qtensor|wrapper_subclass)
    """,
    re.VERBOSE,
)
_CONSTANTS = torch.dtype | torch.layout | torch.qscheme | torch.memory_format


def dump(key: str, value: object) -> bytes:
    """Refuses what `load` would, so that nobody finds out only on resuming."""
    stream = io.BytesIO()
    protocol = 4 if hasattr(value, "__array_interface__") else 2  # the older one is slow with much data
    try:
        torch.serialization.save(value, stream, _PICKLE, protocol)
    except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
        raise CheckpointError(f"cannot save {key}: {error}") from None
    return stream.getvalue()


def load(key: str, data: bytes) -> Any:
    try:
        return torch.serialization.load(io.BytesIO(data), _on_our_device, _PICKLE, weights_only=False)
    except pickle.UnpicklingError as error:
        raise CheckpointError(f"cannot restore {key}: {error}") from None


def as_bytes(tensor: torch.Tensor) -> bytes:
    """Of a contiguous tensor in host memory."""
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)


def device_of_kind(kind: str) -> torch.device:
    """The current one, if this machine has such a device."""
    current = torch.accelerator.current_accelerator() if kind != "cpu" and torch.accelerator.is_available() else None
    if current is None or current.type != kind:
        return torch.device("cpu")
    return torch.device(kind, torch.accelerator.current_device_index())


def _on_our_device(storage: Any, location: str) -> Any:
    device = device_of_kind(location.partition(":")[0])
    return storage if device.type == "cpu" else storage.to(device=device)


def _is_allowed(named: Any) -> bool:
    if isinstance(named, _CONSTANTS) or _DATA.fullmatch(_name_of(named)):
        return True
    if any(named is (safe[0] if isinstance(safe, tuple) else safe) for safe in torch.serialization.get_safe_globals()):
        return True
    if not isinstance(named, type):
        return False
    file = getattr(sys.modules.get(named.__module__), "__file__", None)
    is_users = named.__module__ == "__main__" or (file is not None and kinds[file] == USER)
    is_record = dataclasses.is_dataclass(named) or (issubclass(named, tuple) and hasattr(named, "_fields"))
    return issubclass(named, enum.Enum) or (is_users and is_record)


def _name_of(named: Any) -> str:
    return f"{getattr(named, '__module__', '')}.{getattr(named, '__qualname__', '')}"


def _refusal(name: str) -> str:
    return (
        f"it holds a {name[:200]}, which is not plain data. Have state_dict() give plain values, or allow it with "
        "torch.serialization.add_safe_globals()"
    )


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType) and not _is_allowed(value):
            raise pickle.PicklingError(_refusal(_name_of(value)))
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        module, name = _compat_pickle.NAME_MAPPING.get((module, name), (module, name))
        module = _compat_pickle.IMPORT_MAPPING.get(module, module)
        home = importlib.import_module(module) if _DATA.fullmatch(f"{module}.{name}") else sys.modules.get(module)
        named = functools.reduce(lambda outer, part: getattr(outer, part, None), name.split("."), home)
        if not _is_allowed(named):
            raise pickle.UnpicklingError(_refusal(f"{module}.{name}"))
        return named


_PICKLE = types.SimpleNamespace(__name__="pickle", Pickler=_Pickler, Unpickler=_Unpickler)
