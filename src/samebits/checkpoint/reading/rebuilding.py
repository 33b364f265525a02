"""What the allowed objects stand for: a tensor, a scalar, or a list or dict of further values."""

from __future__ import annotations

import dataclasses
import math
import pathlib
import re
import struct
from typing import Any

from ...model.errors import FormatError
from .allowed import refusal
from .pickles import DICT, SET, Call, Name
from .regions import Region
from .tensors import ITEM_SIZES, Layout, NoData, StoredTensor, item_size, natural_numbers, row_major, stored_whole

_MAPPINGS = ("dict", "OrderedDict", "defaultdict", "Counter", "AttributeDict", "EasyDict")
_NUMPY_KINDS = {"f": "float", "i": "int", "u": "uint", "c": "complex"}
_AS_IN_PYTHON = {"float64": "<d", "int64": "<q", "bool": "?"}
_SPARSE_PARTS = {"torch.sparse_coo": ("indices", "values", "size")}
_COMPRESSED_PARTS = ("compressed_indices", "plain_indices", "values", "size")
_TENSOR_CLASSES = ("torch.Tensor", "torch.nn.parameter.Parameter")
_BUFFER_MARKS = ("_is_buffer", "persistent", "_is_hf_initialized", "_is_param")


def mapping(**values: Any) -> Call:
    return _mapping(list(values.items()))


def _mapping(pairs: Any) -> Call:
    return Call(DICT, entries=[part for key, value in pairs for part in (key, value)])


def rebuild(call: Call) -> Any:
    package, kind, arguments = call.name.partition(".")[0], call.name.rpartition(".")[2], call.arguments
    if kind in _MAPPINGS:  # their attributes are left out: those of a state dict are the versions of its modules
        given = arguments[0] if arguments and kind != "defaultdict" else []
        return _mapping([*(given.pairs() if isinstance(given, Call) else given), *call.pairs()])
    if package == "torch":
        return _from_torch(call, kind)
    if package == "numpy" and kind in ("_reconstruct", "_frombuffer", "scalar"):
        return _from_numpy(call, kind)
    if package == "omegaconf":  # each node also refers to its parent
        content = call.fields()["_val" if kind.endswith("Node") else "_content"]
        return rebuild(content) if isinstance(content, Call) and content.name != DICT else content
    if package == "pathlib":
        return pathlib.PurePosixPath(*arguments)
    if kind in ("set", "frozenset"):
        return Call(SET, items=[*(arguments[0] if arguments else ()), *call.items])
    if kind in ("encode", "bytes", "bytearray"):
        return _bytes(call)
    if kind == "complex":
        return complex(*arguments)
    if kind == "getattr":  # some Pythons pickle the members of an enum like this
        if not isinstance(arguments[0], Name):
            raise refusal("method")
        return Name(f"{arguments[0].text}.{arguments[1] + ''}")
    return _from_parts(call)


def _from_parts(call: Call) -> Any:
    """Any other allowed object is all that its pickle says."""
    state = call.state
    if isinstance(state, Call) and state.name == DICT and not (call.arguments or call.items or call.entries):
        return state
    if state is None and len(call.arguments) == 1 and type(call.arguments[0]) in (str, int) and not call.items:
        return Name(f"{call.name.rpartition('.')[2]}({call.arguments[0]!r})")
    parts = {"arguments": call.arguments, "state": state, "items": call.items, "entries": call.entries}
    return mapping(type=Name(call.name), **{key: part for key, part in parts.items() if part})


def _bytes(value: Any) -> bytes:
    if isinstance(value, Call):
        value = _bytes(value.arguments[0]) if value.arguments else b""
    return value.encode("latin-1") if isinstance(value, str) else bytes(memoryview(value))


def shape_of(value: Any) -> tuple[int, ...]:
    return natural_numbers(value.arguments[0] if isinstance(value, Call) else value)


def dtype_of(name: Name) -> str:
    return name.text.removeprefix("torch.")


def _from_torch(call: Call, kind: str) -> Any:
    arguments = call.arguments
    if kind.startswith("_rebuild_tensor") or kind == "_rebuild_qtensor":
        return _strided(kind, *arguments)
    if kind in ("_rebuild_parameter", "_rebuild_parameter_with_state"):
        return _with_attributes(rebuild(arguments[0]), Call("", state=arguments[3] if arguments[3:] else None))
    if kind == "_rebuild_from_type_v2":
        function, subclass, inner, state = arguments
        if subclass.text.endswith(".DTensor"):
            return _local_shard(shape_of(inner[2]), Call("", state=state).fields())
        if subclass.text not in _TENSOR_CLASSES:
            raise refusal(subclass.text)
        return _with_attributes(_from_torch(Call("", inner), function.text.rpartition(".")[2]), Call("", state=state))
    if kind == "_rebuild_sparse_tensor":
        layout = arguments[0].arguments[0] + ""  # it must be text
        parts = zip(_SPARSE_PARTS.get(layout, _COMPRESSED_PARTS), arguments[1], strict=False)
        return mapping(layout=layout, **dict(parts))
    if kind.startswith("_rebuild_device_tensor"):
        return mapping(**{"": arguments[0]}, dtype=arguments[1])
    if kind.startswith(("_rebuild_meta", "Uninitialized")):
        return NoData()
    if kind == "_rebuild_wrapper_subclass":
        raise refusal(arguments[0].text)
    if kind == "_load_from_bytes":
        raise FormatError("it holds tensors but was saved with pickle.dump; save it with torch.save")
    if kind == "Size":
        return shape_of(call)
    if kind == "TorchVersion":
        return arguments[0] + ""
    return _from_parts(call)


def _strided(kind: str, storage: Any, offset: int, shape: Any, strides: Any, *rest: Any) -> Any:
    if isinstance(storage, Call):
        return rebuild(storage)  # it refuses
    dtype = dtype_of(rest[2]) if kind.endswith("v3") else storage.dtype
    flags = rest[-1].named() if rest and isinstance(rest[-1], Call) and rest[-1].name == DICT else {}
    region = storage.pieces[0].layout().storage
    layout = Layout(region, offset, tuple(strides), bool(flags.get("conj")), bool(flags.get("neg")))
    tensor = stored_whole(dtype, shape_of(shape), layout)
    return mapping(**{"": tensor}, quantization=rest[0]) if kind == "_rebuild_qtensor" else tensor


def _with_attributes(tensor: Any, holder: Call) -> Any:
    attributes = [(key, value) for key, value in holder.fields().items() if key not in _BUFFER_MARKS]
    return _mapping([("", tensor), *attributes]) if attributes else tensor


def _local_shard(shape: tuple[int, ...], fields: dict[str, Any]) -> Any:
    """torch.save keeps only the saving rank's part of a DTensor."""
    local, spec = rebuild(fields["_local_tensor"]), fields["_spec"].fields()
    if not isinstance(local, StoredTensor):
        return local
    placements = [(placement.name.rpartition(".")[2], placement.fields()) for placement in spec["placements"]]
    if local.shape == shape and not any("Partial" in kind for kind, _ in placements):
        return local
    place = natural_numbers(spec["mesh"].fields()["_coordinate_on_dim"] or ())
    parts = [
        kind if kind == "Replicate" else f"part {number} of {kind}({int(details['dim']) if 'dim' in details else ''})"
        for number, (kind, details) in zip(place, placements, strict=False)
    ]
    return dataclasses.replace(local, shard=f"{', '.join(parts)}, {list(local.shape)} of {list(shape)}")


def _from_numpy(call: Call, kind: str) -> Any:
    shape: tuple[int, ...]
    if kind == "scalar":
        (description, data), shape, by_columns = call.arguments, (), False
    elif kind == "_frombuffer":
        data, description, shape, order = call.arguments
        by_columns = order == "F"
    else:
        _, shape, description, by_columns, data = call.state
    shape, dtype = natural_numbers(shape), _numpy_dtype(description)
    if isinstance(data, list):
        return mapping(shape=shape, items=data)
    if dtype is None:  # text, dates or records
        return mapping(shape=shape, dtype=description, by_columns=by_columns, bytes=data)
    region = Region.of(_bytes(data))
    if region.size != math.prod(shape) * item_size(dtype):
        raise ValueError("an array does not have the size of its shape")
    if kind == "scalar" and dtype in _AS_IN_PYTHON:
        return struct.unpack(_AS_IN_PYTHON[dtype], region.read())[0]
    return stored_whole(
        dtype, shape, Layout(region, 0, row_major(shape[::-1])[::-1] if by_columns else row_major(shape))
    )


def _numpy_dtype(description: Call) -> str | None:
    code = re.fullmatch(r"([fiucb])(\d\d?)", description.arguments[0])
    if code is None or description.state[1] == ">":
        return None
    name = "bool" if code[1] == "b" else f"{_NUMPY_KINDS[code[1]]}{8 * int(code[2])}"
    return name if name in ITEM_SIZES else None
