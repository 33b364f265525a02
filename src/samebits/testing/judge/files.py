"""Runs a kernel's file as a module, with other values for its constants."""

from __future__ import annotations

import ast
import importlib.util
import io
import linecache
import os
import sys
import types
from collections.abc import Mapping

from ...model.errors import UsageError

_MAX_BYTES = 64 << 20


def load_file(path: str, constants: Mapping[str, str], used: set[str]) -> types.ModuleType:
    """`used` gains the names of the constants that the file assigns."""
    path = os.path.abspath(path)
    text = _read(path)
    tree = ast.parse(text, path)
    _set_constants(tree, constants, used)
    linecache.cache[path] = (len(text), None, io.StringIO(text).readlines(), path)  # Triton reads a kernel's source
    stem = os.path.splitext(os.path.basename(path))[0].replace(".", "_")
    is_taken = stem in sys.modules or importlib.util.find_spec(stem) is not None
    module = types.ModuleType(f"{stem}_{len(sys.modules)}" if is_taken else stem)
    module.__file__ = path
    sys.modules[module.__name__] = module
    sys.path.insert(0, os.path.dirname(path))
    sys.argv[:] = [path]
    exec(compile(tree, path, "exec", dont_inherit=True), vars(module))
    return module


def _read(path: str) -> str:
    with open(path, "rb") as file:
        data = file.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise UsageError(f"{path} is larger than 64 MiB")
    if data[:2] in (b"\xff\xfe", b"\xfe\xff"):
        data = data.decode("utf-16").encode()
    return importlib.util.decode_source(data)


def _set_constants(tree: ast.Module, constants: Mapping[str, str], used: set[str]) -> None:
    """Right after each assignment, so that what the file derives from them follows."""
    body: list[ast.stmt] = []
    for statement in tree.body:
        body.append(statement)
        if not isinstance(statement, ast.Assign | ast.AnnAssign):
            continue
        stored = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
        for name in sorted({node.id for node in stored if isinstance(node.ctx, ast.Store)} & set(constants)):
            assignment = ast.parse(f"{name} = ({constants[name]})").body[0]
            for node in ast.walk(assignment):
                ast.copy_location(node, statement)
            body.append(assignment)
            used.add(name)
    tree.body = body
