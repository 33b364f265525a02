"""Which files a run imported. An installed package can make two programs run the same code, and agree for no reason."""

from __future__ import annotations

import filecmp
import glob
import json
import os
import re
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import PurePosixPath

from ..model.platforms import IMPORTS_SUFFIX, import_path
from ..model.runs import Run
from .revisions import Tree

_SOURCE_FOLDERS = ("", "src/", "lib/", "python/")
_PROJECT_FILES = ("pyproject.toml", "setup.py")
_LEVELS_ABOVE_SCRIPT = 3
_NOT_THE_PROGRAMS = frozenset({*sys.stdlib_module_names, "_samebits_probe", "sitecustomize"})


def read_imports(run: Run) -> dict[str, str]:
    """The real path of each module's file, for a run that was made with IMPORTS_VARIABLE."""
    files: dict[str, str] = {}
    for path in glob.glob(f"{glob.escape(run.plan.records)}/*{IMPORTS_SUFFIX}"):
        with open(path, encoding="ascii") as file:
            for line in file:
                files |= json.loads(line) if line.endswith("\n") else {}
    return {
        name: os.path.realpath(file) for name, file in files.items() if name.partition(".")[0] not in _NOT_THE_PROGRAMS
    }


def strays(tree: Tree, imports: Mapping[str, str], changed: Collection[str]) -> dict[str, str]:
    """The files that were imported in place of the tree's own, each with the folder in which it has to be sought."""
    projects = {"", *(p.removesuffix(name) for p in tree.tracked for name in _PROJECT_FILES if p.endswith(f"/{name}"))}
    folders = [project + folder for project in sorted(projects) for folder in _SOURCE_FOLDERS]
    loaded = set(imports.values())
    found = {}
    for module, file in imports.items():
        path, in_top = import_path(module, file), file.removeprefix(f"{tree.top}/")
        if in_top in tree.tracked or in_top in changed:  # as through an editable install
            if tree.root != tree.top:
                found[file] = os.path.join(tree.root, in_top.removesuffix(path))
        elif not file.startswith(f"{tree.root}/") or "-packages/" in file:  # it may be an installed copy
            for folder in folders:
                if folder + path in changed and os.path.join(tree.root, folder + path) not in loaded:
                    found[file] = os.path.join(tree.root, folder)
    return found


def folders_blamed(tree: Tree, output: Sequence[str]) -> list[str]:
    """The folders in which the tree has its version of the working tree's files that a traceback names."""
    named = (file for line in output for file in re.findall(rf'[ "(]{re.escape(tree.top)}/([^"()]+\.py)', line))
    packages = (PurePosixPath(file).parents for file in named if file in tree.tracked and tree.root != tree.top)
    roots = (next(up for up in above if f"{up}/__init__.py" not in tree.tracked) for above in packages)
    return [os.path.normpath(os.path.join(tree.root, root)) for root in dict.fromkeys(roots)]


def bypassed(first: Mapping[str, str], second: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Of scripts in two folders: a file that both imported, and the other version of it that lies with one of them."""
    above = [
        set(list(PurePosixPath(run.get("__main__", "/")).parents)[:_LEVELS_ABOVE_SCRIPT]) for run in (first, second)
    ]
    shared = set.intersection(*(set(PurePosixPath(run.get("__main__", "/")).parents) for run in (first, second)))
    folders = [f"{place}/{folder}" for place in sorted((above[0] | above[1]) - shared) for folder in _SOURCE_FOLDERS]
    loaded = {*first.values(), *second.values()}
    for module, file in first.items():
        if second.get(module) == file:
            for own in (folder + import_path(module, file) for folder in folders):
                if own not in loaded and os.path.isfile(own) and not filecmp.cmp(own, file, shallow=False):
                    yield file, own
