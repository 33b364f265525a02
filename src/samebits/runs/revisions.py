"""Lays out a git revision in a temporary folder, among the user's other files. The repository is only read."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath

from ..model.errors import UsageError

_CODE = (".py", ".sh", ".bash")  # copied, because a program looks for its neighbours behind a link
_SUBMODULE = "160000"
_PARENTS = 2  # levels above the repository in which paths like ../data still work
_MAX_NEIGHBOURS = 5000
_READ_ONLY = ("-c", "core.fsmonitor=false", "-c", "core.splitIndex=false", "-c", "core.hooksPath=/dev/null")


@dataclass(frozen=True)
class Tree:
    """The files of a revision, or the working tree itself."""

    name: str
    root: str
    top: str  # the root of the working tree
    tracked: frozenset[str]
    changed: frozenset[str] = frozenset()  # against the working tree

    def inside(self, path: str) -> str:
        """What an absolute path to tracked files of the working tree stands for here. Any other text stays."""
        relative = os.path.relpath(os.path.realpath(path), self.top) if os.path.isabs(path) else ".."
        is_ours = relative == "." or any(f"{file}/".startswith(f"{relative}/") for file in self.tracked)
        return os.path.normpath(os.path.join(self.root, relative)) if is_ours else path


@contextlib.contextmanager
def open_revisions(text: str, directory: str, needed: Iterable[str]) -> Iterator[tuple[Tree, Tree]]:
    """The trees of OLD[..NEW]. The folders of the files in `needed` are laid out too, even if they are untracked."""
    if shutil.which("git") is None:
        raise UsageError("--revisions needs git, which is not on PATH")
    top = os.path.realpath(_git(directory, "rev-parse", "--show-toplevel").removesuffix("\n"))
    old, new = _commits(text, top)
    inside = [os.path.relpath(os.path.join(directory, path), top) for path in (*needed, "any file")]
    inside = [path for path in inside if not path.startswith("../")]
    with tempfile.TemporaryDirectory(prefix="samebits-revisions-", ignore_cleanup_errors=True) as scratch:
        scratch = os.path.realpath(scratch)
        first = _export(*old, top, os.path.join(scratch, "old"), inside)
        if new is not None:
            yield first, _export(*new, top, os.path.join(scratch, "new"), inside)
        else:
            yield first, Tree("the working tree", top, top, frozenset(_paths(_git(top, "ls-files", "-z"))))


def _commits(text: str, top: str) -> tuple[tuple[str, str], tuple[str, str] | None]:
    """Each with its name. As for git diff, OLD...NEW starts where NEW branched off."""
    dots = "..." if "..." in text else ".."
    old, _, new = text.partition(dots)
    if not old:
        raise UsageError(f"--revisions {text!r} must be OLD or OLD..NEW, such as HEAD or main..my-branch")
    first, second = _commit(old, top), _commit(new, top) if new else None
    if dots == "...":
        first = _git(top, "merge-base", first, second or "HEAD").strip()
        old = first[:10]
    return (old, first), (new, second) if second else None


def _commit(name: str, top: str) -> str:
    try:
        return _git(top, "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}").strip()
    except UsageError:
        raise UsageError(f"git knows no revision {name!r} in {top}; a shallow clone may have to fetch it") from None


def _export(name: str, commit: str, top: str, folder: str, needed: list[str]) -> Tree:
    """A folder without code or changes becomes one link, so that data is never copied."""
    root = _among_neighbours(top, folder)
    index = f"{folder}.index"  # git diff would refresh the user's own
    with contextlib.suppress(FileNotFoundError):
        shutil.copy2(os.path.join(top, _git(top, "rev-parse", "--git-path", "index").removesuffix("\n")), index)
    listing = (line.split("\t", 1) for line in _paths(_git(top, "ls-tree", "-r", "-z", commit)))
    modes = {path: fields.split()[0] for fields, path in listing}
    compare = "diff", "--name-only", "-z", "--no-renames", "--ignore-submodules=dirty", commit, "--"
    changed = frozenset(_paths(_git(top, *compare, index=index)))
    if submodules := sorted(path for path in changed if modes.get(path) == _SUBMODULE):
        raise UsageError(
            f"the submodule {submodules[0]} is at another commit in {name}; check {name} out in another folder, "
            "and compare with --versus"
        )
    code = (path for path in modes if path.endswith(_CODE))
    _mirror(top, root, ".", changed, {str(up) for p in (*changed, *code, *needed) for up in PurePosixPath(p).parents})
    _git(top, "read-tree", "--no-sparse-checkout", commit, index=f"{index}-old")
    wanted = "".join(f"{path}\0" for path in changed if path in modes)
    _git(top, "checkout-index", "-f", f"--prefix={root}/", "-z", "--stdin", index=f"{index}-old", given=wanted)
    return Tree(name, root, top, frozenset(modes), changed)


def _among_neighbours(top: str, folder: str) -> str:
    """Make the folder that stands for `top`, and link what lies beside and above it."""
    os.mkdir(folder)
    for real in reversed([PurePosixPath(top), *list(PurePosixPath(top).parents)[:-1]][:_PARENTS]):
        with contextlib.suppress(PermissionError):
            for name in os.listdir(real.parent)[:_MAX_NEIGHBOURS]:
                if name != real.name and not folder.startswith(f"{real.parent / name}/"):
                    os.symlink(real.parent / name, os.path.join(folder, name))
        folder = os.path.join(folder, real.name)
        os.mkdir(folder)
    return folder


def _mirror(top: str, root: str, folder: str, changed: frozenset[str], opened: set[str]) -> None:
    for entry in list(os.scandir(os.path.join(top, folder))):
        path = os.path.normpath(os.path.join(folder, entry.name))
        source, target = os.path.join(top, path), os.path.join(root, path)
        if path in changed or entry.name == "__pycache__":
            continue
        if entry.is_symlink():
            leads_to = os.path.realpath(source)
            os.symlink(root + leads_to.removeprefix(top) if leads_to.startswith(f"{top}/") else leads_to, target)
        elif path in opened and entry.is_dir():
            os.mkdir(target)
            _mirror(top, root, path, changed, opened)
        elif entry.is_file() and entry.name.endswith(_CODE):
            shutil.copy2(source, target)
        else:
            os.symlink(source, target)


def _paths(output: str) -> list[str]:
    return output.split("\0")[:-1]


def _git(directory: str, *arguments: str, index: str | None = None, given: str = "") -> str:
    environment = {**os.environ, "GIT_OPTIONAL_LOCKS": "0", **({"GIT_INDEX_FILE": index} if index else {})}
    command = "git", *_READ_ONLY, *arguments
    result = subprocess.run(command, cwd=directory, env=environment, input=os.fsencode(given), capture_output=True)
    if result.returncode:
        reason = result.stderr.decode(errors="replace").strip().partition("\n")[0].removeprefix("fatal: ")
        raise UsageError(f"--revisions cannot read the git repository in {directory}: {reason or arguments[0]}")
    return os.fsdecode(result.stdout)
