"""Saves one op and its inputs as a program that stands alone, and replays it on the spot."""

from __future__ import annotations

import base64
import io
import os
import runpy
import string
import zlib
from typing import Any

import torch

from ... import torch_private
from ...fingerprints.tensors import extent
from ...model.records import Frame, encode_json
from ..writer import Writer

_MAX_INPUT_BYTES = 1 << 30
_MAX_EMBEDDED_BYTES = 16 << 20
_TEMPLATE = os.path.join(os.path.dirname(__file__), "reproducer.py.in")
_LITERALS = (int, bool, str, type(None), torch.dtype, torch.layout, torch.memory_format)


class _Text(str):
    """Source code, which a list or a dict shows without quotes."""

    __repr__ = str.__str__


def capture(writer: Writer, operator: Any, args: Any, kwargs: Any) -> None:
    """The record says what came of it. A failure here costs the reproducer only."""
    try:
        with torch_private.unobserved():
            _write_program(writer.plan.reproducer, operator, args, kwargs)
            program = runpy.run_path(writer.plan.reproducer)
            outcome = {"results": program["count_results"](), "replays": program["REPLAYS"]}
            outcome["kernel"] = program["backend_kernel"]()
    except Exception as error:
        outcome = {"error": f"{type(error).__name__}: {error}"[:300]}
    writer.write(encode_json(Frame.REPLAY, outcome))


def _write_program(path: str, operator: Any, args: Any, kwargs: Any) -> None:
    tensors: list[torch.Tensor] = []

    def as_text(value: Any) -> _Text:
        if type(value) in (torch.Tensor, torch.nn.Parameter):
            tensors.append(_compact(value.detach()))
            return _Text(f"x{len(tensors) - 1}")
        if isinstance(value, float | complex):
            return _Text(repr(value) if value - value == 0 else f"{type(value).__name__}({str(value)!r})")
        if isinstance(value, torch.device):
            return _Text(f"torch.device({value.type!r})")
        if not isinstance(value, _LITERALS):
            raise TypeError(f"an argument of type {type(value).__name__} cannot be saved")
        return _Text(repr(value))

    words = [repr(torch_private.tree_map(as_text, value)) for value in args]
    words += [f"{name}={torch_private.tree_map(as_text, value)!r}" for name, value in kwargs.items()]
    if sum(tensor.numel() * tensor.element_size() for tensor in tensors) > _MAX_INPUT_BYTES:
        raise ValueError("its inputs are larger than 1 GiB")
    with open(_TEMPLATE, encoding="utf-8") as file:
        template = string.Template(file.read())
    text = template.substitute(
        operator=str(operator),
        torch=torch.__version__,
        threads=torch.get_num_threads(),
        deterministic=torch.are_deterministic_algorithms_enabled(),
        parameters=", ".join(f"x{number}" for number in range(len(tensors))),
        arguments=", ".join(words),
        described="".join(f"\n    x{n}: {t.dtype}, {list(t.shape)}, on {t.device.type}" for n, t in enumerate(tensors)),
        data=_store_inputs(tensors, path),
    )
    with open(path, "w", encoding="utf-8") as file:
        file.write(text)


def _compact(tensor: torch.Tensor) -> torch.Tensor:
    """torch.save keeps a view's strides, and with them all of its storage."""
    is_small_part = tensor.layout is torch.strided and tensor.numel() > 0
    if is_small_part and tensor.untyped_storage().nbytes() > 4 * tensor.itemsize * extent(
        tensor.shape, tensor.stride()
    ):
        return tensor.clone()
    return tensor


def _store_inputs(tensors: list[torch.Tensor], path: str) -> str:
    """The inputs as text for the program; or none, having put large ones in a file beside it."""
    buffer = io.BytesIO()
    torch.save(tensors, buffer)
    if buffer.tell() > _MAX_EMBEDDED_BYTES:
        with open(os.path.splitext(path)[0] + ".pt", "wb") as file:
            file.write(buffer.getbuffer())
        return ""
    text = base64.b64encode(zlib.compress(buffer.getvalue())).decode()
    return "".join(f"\n{text[start : start + 120]}" for start in range(0, len(text), 120))
