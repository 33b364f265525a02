"""Reads the lists of ops in the docstring of torch.use_deterministic_algorithms."""

from __future__ import annotations

import re

from ...model.survey import BACKWARD

_ITEM = re.compile(r"^ *\* :\w+:`([\w.]+)`(.*?)(?=^ *\* :|^ {0,4}[A-Z]|\Z)", re.MULTILINE | re.DOTALL)
_OPTION = re.compile(r"(\w+)='?(\w+)")


def is_listed(docstring: str | None, name: str, direction: str, device_type: str) -> bool | None:
    """None if there is no list to read, as under `python -OO`."""
    items = _ITEM.findall(docstring or "")
    base, _, variant = name.partition("(")
    about = (text for listed, text in items if _plain(listed.rpartition(".")[2]) == _plain(base))
    return any(_covers(text, variant, direction, device_type) for text in about) if items else None


def _plain(name: str) -> str:
    """So that avg_pool3d is AvgPool3d."""
    return name.replace("_", "").lower()


def _covers(conditions: str, variant: str, direction: str, device_type: str) -> bool:
    devices = re.findall("CPU|CUDA", conditions)
    if (devices and device_type.upper() not in devices) or ("sparse" in conditions and "sparse" not in variant):
        return False
    if direction != BACKWARD and re.search(r"differentiate|requires\s+grad", conditions):
        return False
    options = _OPTION.findall(conditions) + [("mode", mode) for mode in re.findall(r"- ``(\w+)``", conditions)]
    return all((key, value) in options for key, value in _OPTION.findall(variant) if key in dict(options))
