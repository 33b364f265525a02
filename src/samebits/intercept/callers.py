"""Tells the user's code from libraries, from Python's own, and from ours."""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Iterable, Iterator
from types import FrameType

OURS, PYTHON, TORCH, LIBRARY, USER = range(5)

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
# The program may import another copy of samebits than the one that the probe runs from.
_OUR_PACKAGES = ("samebits", "_samebits_probe")
_WRAPPERS = (
    *("intercept", "pins", "torch_private"),
    *("probe.resume", "probe.sources", "probe.timing", "probe.tracing.tracer"),
)
_MAX_LINES = 4
# The script that an installer writes for an entry point.
_ENTRY_POINT = re.compile(rb"\nfrom (\w+)[\w.]* import (\w+)\s+if __name__ == .* sys\.exit\(\2[\w.]*\(\)\)", re.S)
# By the beginnings of their modules' names. The first that fits counts: the Transformers trainer runs on Accelerate.
_FRAMEWORKS = {
    "samebits": ("samebits.checkpoint.checkpointer",),
    "transformers": ("transformers.trainer",),
    "lightning": ("lightning.pytorch", "pytorch_lightning"),
    "accelerate": ("accelerate.accelerator",),
}


class _FileKinds(dict[str, int]):
    def __missing__(self, file: str) -> int:
        self[file] = kind = _kind_of(file)
        return kind


kinds = _FileKinds()


def _kind_of(file: str) -> int:
    if file.startswith("<"):
        return USER if file in ("<string>", "<stdin>") and sys.argv[:1] in (["-c"], ["-"]) else PYTHON
    main = getattr(sys.modules.get("__main__"), "__file__", None) or ""
    if _is_within("torch", file) or "torchinductor" in file:
        return TORCH
    if file == main:
        return USER
    if any(_is_within(package, file) for package in _OUR_PACKAGES):
        return OURS
    if "site-packages" + os.sep in file or "dist-packages" + os.sep in file:
        return USER if _top_package(file) == _installed_program(main) else LIBRARY
    return PYTHON if file.startswith(_STANDARD_LIBRARY) else USER


def _is_within(package: str, file: str) -> bool:
    home = getattr(sys.modules.get(package), "__file__", None)
    return home is not None and file.startswith(os.path.dirname(home) + os.sep)


def _top_package(file: str) -> str:
    return file.rpartition("-packages" + os.sep)[2].partition(os.sep)[0]


@functools.cache
def _installed_program(main: str) -> str:
    """The package that is being run, with python -m or by its own command. Its code is the user's."""
    if main.endswith((".py", ".pyc")):
        return _top_package(main)
    try:
        with open(main, "rb") as script:
            found = _ENTRY_POINT.search(script.read(2048))
    except OSError:
        return ""
    return found[1].decode() if found and found[1] != b"_pytest" else ""  # which runs the user's code, and is none


def caller(beyond: int = OURS, through: tuple[str, ...] = ()) -> FrameType | None:
    """The nearest frame whose code is neither ours, nor of a kind up to `beyond`, nor of a module in `through`."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (
        kinds[frame.f_code.co_filename] <= beyond or (through and frame.f_globals.get("__name__") in through)
    ):
        frame = frame.f_back
    return frame


def program_call(through: tuple[str, ...] = ()) -> FrameType | None:
    """The frame that called a wrapped function, past our wrappers and the named modules. None if we called it."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        name, is_ours = frame.f_globals.get("__name__", ""), kinds[frame.f_code.co_filename] == OURS
        if not (name.partition(".")[2].startswith(_WRAPPERS) if is_ours else name in through):
            return None if is_ours else frame
        frame = frame.f_back
    return None


def users_call(*through: str) -> FrameType | None:
    """The caller's frame if it is the user's own code, directly or through the named modules."""
    frame = program_call(through)
    return frame if frame is not None and kinds[frame.f_code.co_filename] == USER else None


def is_called_by(*modules: str, through: tuple[str, ...] = ()) -> bool:
    frame = caller(OURS, through)
    return frame is not None and frame.f_globals.get("__name__") in modules


def stack(frame: FrameType | None = None) -> Iterator[FrameType]:
    """From `frame` outwards; by default from whoever asks for the first."""
    frame = frame or sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def users_frames(frame: FrameType | None = None) -> list[FrameType]:
    """Those on the stack that run the user's own code, the innermost first."""
    return [each for each in stack(frame) if kinds[each.f_code.co_filename] == USER]


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def absolute(file: str) -> str:
    """A name such as <string> is no path."""
    return file if file.startswith("<") else os.path.abspath(file)


def users_lines(frames: Iterable[FrameType] | None = None) -> tuple[tuple[str, int], ...]:
    """The innermost few, among these frames or on the stack."""
    own = (frame for frame in frames or stack() if kinds[frame.f_code.co_filename] == USER)
    places = [(frame.f_code.co_filename, frame.f_lineno or 0) for frame in own][:_MAX_LINES]
    return tuple((absolute(file), line) for file, line in places)


def lines_that_raised(error: BaseException) -> tuple[tuple[str, int], ...]:
    """The user's innermost few."""
    places, trace = [], error.__traceback__
    while trace is not None:
        places.append((trace.tb_frame.f_code.co_filename, trace.tb_lineno or 0))
        trace = trace.tb_next
    return tuple((absolute(file), line) for file, line in reversed(places) if kinds[file] == USER)[:_MAX_LINES]


def lines_that_build(built: object) -> tuple[tuple[str, int], ...]:
    """Without those in the object's own constructors."""
    return users_lines(f for f in stack() if f.f_code.co_name != "__init__" or f.f_locals.get("self") is not built)


def framework() -> str | None:
    """The one whose loop or method is running."""
    modules = set(map(module_of, stack()))
    return next((name for name, homes in _FRAMEWORKS.items() if any(m.startswith(homes) for m in modules)), None)
