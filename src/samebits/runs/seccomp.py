"""Pauses each system call of the job that would change a file, until the keeper has kept the original.

It uses seccomp's user notification (Linux 5.5). Unlike hooks in Python, that also sees shell commands,
C++ and Rust. Opening a file only to read it is let through by the kernel, at no cost.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import os
import platform
import re
import struct
import sys
from typing import NamedTuple

from ..journal.guard import WRITING_FLAGS, Change, Effect, opening, resolve

_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _RENAME_EXCHANGE = -100, 0x100, 2

_LOAD, _JUMP_IF_EQUAL, _JUMP_IF_ANY, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _NOTIFY = 0x7FFF0000, 0x7FC00000
_SPEC_ALLOW, _NEW_LISTENER, _WAIT_KILLABLE = 4, 8, 32
_RECEIVE, _SEND = 0xC0502100, 0xC0182101
_NOTIFICATION = struct.Struct("<QIIiIQ6Q")


class _Call(NamedTuple):
    """A system call: its numbers, and which arguments hold its paths. A path is (folder descriptor, name)."""

    x86_64: int
    aarch64: int | None
    effect: Effect
    path: tuple[int | None, int | None]
    follows: bool = False
    second_path: tuple[int | None, int] | None = None
    flags: int | None = None


_CALLS = {
    "open": _Call(2, None, Effect.WRITE, (None, 0), flags=1),
    "openat": _Call(257, 56, Effect.WRITE, (0, 1), flags=2),
    "openat2": _Call(437, 437, Effect.WRITE, (0, 1)),
    "creat": _Call(85, None, Effect.WRITE, (None, 0), True),
    "truncate": _Call(76, 45, Effect.WRITE, (None, 0), True),
    "rename": _Call(82, None, Effect.MOVE, (None, 0), second_path=(None, 1)),
    "renameat": _Call(264, 38, Effect.MOVE, (0, 1), second_path=(2, 3)),
    "renameat2": _Call(316, 276, Effect.MOVE, (0, 1), second_path=(2, 3), flags=4),
    "link": _Call(86, None, Effect.ALTER, (None, 0), second_path=(None, 1)),
    "linkat": _Call(265, 37, Effect.ALTER, (0, 1), second_path=(2, 3)),
    "unlink": _Call(87, None, Effect.REMOVE, (None, 0)),
    "unlinkat": _Call(263, 35, Effect.REMOVE, (0, 1)),
    "rmdir": _Call(84, None, Effect.REMOVE, (None, 0)),
    "mkdir": _Call(83, None, Effect.CREATE, (None, 0)),
    "mkdirat": _Call(258, 34, Effect.CREATE, (0, 1)),
    "mknod": _Call(133, None, Effect.CREATE, (None, 0)),
    "mknodat": _Call(259, 33, Effect.CREATE, (0, 1)),
    "symlink": _Call(88, None, Effect.CREATE, (None, 1)),
    "symlinkat": _Call(266, 36, Effect.CREATE, (1, 2)),
    "chmod": _Call(90, None, Effect.ALTER, (None, 0), True),
    "fchmod": _Call(91, 52, Effect.ALTER, (0, None), True),
    "fchmodat": _Call(268, 53, Effect.ALTER, (0, 1), True),
    "fchmodat2": _Call(452, 452, Effect.ALTER, (0, 1), True, flags=3),
    "chown": _Call(92, None, Effect.ALTER, (None, 0), True),
    "lchown": _Call(94, None, Effect.ALTER, (None, 0)),
    "fchownat": _Call(260, 54, Effect.ALTER, (0, 1), True, flags=4),
    "utime": _Call(132, None, Effect.ALTER, (None, 0), True),
    "utimes": _Call(235, None, Effect.ALTER, (None, 0), True),
    "utimensat": _Call(280, 88, Effect.ALTER, (0, 1), True, flags=3),
}
# Each architecture's audit code, and its number for seccomp().
_MACHINES = {"x86_64": (0xC000003E, 317), "aarch64": (0xC00000B7, 277)}
_MACHINE = platform.machine()
_NAMES = {getattr(call, _MACHINE, None): name for name, call in _CALLS.items()}


class Request(NamedTuple):
    """A paused system call."""

    id: int
    thread: int
    name: str
    arguments: tuple[int, ...]


def is_supported() -> bool:
    version = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
    return sys.platform == "linux" and _MACHINE in _MACHINES and version >= (5, 5)


def _filter_program() -> bytes:
    def instruction(code: int, value: int, if_true: int = 0, if_false: int = 0) -> bytes:
        return struct.pack("<HBBI", code, if_true, if_false, value)

    allow, notify = instruction(_RETURN, _ALLOW), instruction(_RETURN, _NOTIFY)
    program = [instruction(_LOAD, 4), instruction(_JUMP_IF_EQUAL, _MACHINES[_MACHINE][0], 1), allow]
    program.append(instruction(_LOAD, 0))
    for number, name in _NAMES.items():
        call, body = _CALLS[name], [notify]
        if call.effect is Effect.WRITE and call.flags is not None:
            body = [
                instruction(_LOAD, 16 + 8 * call.flags),
                instruction(_JUMP_IF_ANY, WRITING_FLAGS, 0, 1),
                notify,
                allow,
            ]
        if number is not None:
            program += [instruction(_JUMP_IF_EQUAL, number, 0, len(body)), *body]
    return b"".join([*program, allow])


def install_filter() -> int | None:
    """Filter this process and its descendants, for good. Returns the descriptor to listen on."""
    libc = ctypes.CDLL(None, use_errno=True)
    code = _filter_program()
    buffer = ctypes.create_string_buffer(code)
    program = struct.pack("@HP", len(code) // 8, ctypes.addressof(buffer))
    libc.prctl(38, *map(ctypes.c_ulong, (1, 0, 0, 0)))  # PR_SET_NO_NEW_PRIVS, which an ordinary user needs
    for flags in (_SPEC_ALLOW | _NEW_LISTENER | _WAIT_KILLABLE, _SPEC_ALLOW | _NEW_LISTENER):
        listener: int = libc.syscall(*map(ctypes.c_long, (_MACHINES[_MACHINE][1], 1, flags)), program)
        if listener >= 0:
            return listener
    return None


def receive(listener: int) -> Request | None:
    """The next paused call, or None if its process has gone meanwhile."""
    buffer = bytearray(_NOTIFICATION.size)
    try:
        fcntl.ioctl(listener, _RECEIVE, buffer)
    except OSError:
        return None
    identifier, thread, _, number, _, _, *arguments = _NOTIFICATION.unpack(buffer)
    return Request(identifier, thread, _NAMES[number], tuple(arguments))


def answer(listener: int, request: Request, error: int = 0) -> None:
    """Let the call go ahead, or make it fail with an errno."""
    with contextlib.suppress(OSError):
        fcntl.ioctl(listener, _SEND, struct.pack("<QqiI", request.id, 0, -error, 0 if error else 1))


def changes_of(request: Request) -> list[Change]:
    """What the call is about to do. Raises OSError if the caller's memory cannot be read."""
    call, arguments = _CALLS[request.name], request.arguments
    flags = 0 if call.flags is None else arguments[call.flags]
    with open(f"/proc/{request.thread}/mem", "rb", buffering=0) as memory:

        def locate(folder: int | None, name: int | None) -> tuple[str, str]:
            text = _read_string(memory.fileno(), arguments[name]) if name is not None and arguments[name] else ""
            descriptor = _AT_FDCWD if folder is None else ctypes.c_int32(arguments[folder]).value
            if text.startswith("/"):
                return text, "/"
            entry = "cwd" if descriptor == _AT_FDCWD else f"fd/{descriptor}"
            base = os.readlink(f"/proc/{request.thread}/{entry}")
            return text, base if base.startswith("/") else "/dev/null"  # a pipe or a socket

        if request.name == "openat2":
            flags = int.from_bytes(os.pread(memory.fileno(), 8, arguments[2]), "little")
        if request.name.startswith("open"):
            return [opening(*locate(*call.path), flags)] if flags & WRITING_FLAGS else []
        path = resolve(*locate(*call.path), call.follows and not flags & _AT_SYMLINK_NOFOLLOW)
        if call.second_path is None:
            return [Change(call.effect, path)]
        second = resolve(*locate(*call.second_path), follow=False)
    if call.effect is Effect.MOVE:
        return [Change(Effect.EXCHANGE if flags & _RENAME_EXCHANGE else Effect.MOVE, path, second)]
    return [Change(Effect.ALTER, path), Change(Effect.CREATE, second)]


def _read_string(memory: int, address: int) -> str:
    try:
        text, terminator, _ = os.pread(memory, 4097, address).partition(b"\0")
    except OverflowError:
        raise OSError(errno.EFAULT, os.strerror(errno.EFAULT)) from None
    if not terminator:
        raise OSError(errno.ENAMETOOLONG, os.strerror(errno.ENAMETOOLONG))
    return os.fsdecode(text)
