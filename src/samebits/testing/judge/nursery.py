"""Imports torch once, and forks a process for each candidate. It computes nothing, since OpenMP survives no fork.

Each line of standard input names a folder and a request. It answers with the child's id, then with its exit status.
"""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import gc
import json
import linecache
import os
import re
import signal
import sys
import traceback
from typing import NoReturn

import torch

from ...intercept.callers import lines_that_raised
from ...model.errors import SamebitsError
from ..kernels.request import EVENTS, OUTPUT, STACKS, Request
from .channel import Channel
from .examination import examine
from .interpreter import use_interpreter_without_gpu
from .subjects import CallError

_PR_SET_PDEATHSIG = 1
_LONGEST_MESSAGE = 4000


def serve(preload: bool) -> None:
    children: list[int] = []

    def end(*_: object) -> NoReturn:
        for child in children:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child, signal.SIGKILL)
        os._exit(1)

    signal.signal(signal.SIGTERM, end)
    _die_with_parent(signal.SIGTERM)
    if preload:  # autograd imports it at first use
        import torch.fx.experimental.symbolic_shapes  # noqa: F401
    gc.freeze()
    for line in sys.stdin:
        folder, fields = json.loads(line)
        if not (pid := os.fork()):
            _judge(folder, Request(**fields))
        children[:] = [pid]
        print(pid, flush=True)
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        with contextlib.suppress(ProcessLookupError):  # what it left behind, while its id cannot be another's
            os.killpg(pid, signal.SIGKILL)
        children.clear()
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
    os._exit(0)


def _die_with_parent(number: int = signal.SIGKILL) -> None:
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, number, 0, 0, 0)


def _judge(folder: str, request: Request) -> NoReturn:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.setsid()
    _die_with_parent()
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
        file.write("1000")  # if the machine runs out of memory before the host sees it, this process goes first
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for descriptor in (1, 2):
        os.dup2(os.open(os.path.join(folder, OUTPUT), os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), descriptor)
    stacks = os.open(os.path.join(folder, STACKS), os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    faulthandler.enable(stacks)
    faulthandler.register(signal.SIGUSR1, stacks)
    channel = Channel(os.path.join(folder, EVENTS))
    try:
        use_interpreter_without_gpu()
        sys.path.append(os.getcwd())
        examine(request, channel)
    except SamebitsError as error:
        channel.send("misuse", str(error))
    except CallError as error:
        channel.send(
            "error", _described(error.error) | {"actor": error.actor, "doing": error.direction, "input": error.input}
        )
    except BaseException as error:
        traceback.print_exc()
        channel.send("error", _described(error) | {"actor": "judge", "doing": ""})
    channel.send("done")
    os._exit(0)


def _described(error: BaseException) -> dict[str, object]:
    lines = list(lines_that_raised(error))
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        lines.insert(0, (error.filename, error.lineno))
    message = str(error)
    if len(message) > _LONGEST_MESSAGE:  # a compiler's complaint is at the end
        message = f"{message[: _LONGEST_MESSAGE // 4]}\n...\n{message[-_LONGEST_MESSAGE // 2 :]}"
    return {"kind": type(error).__name__, "message": message, "lines": lines[:4], "wants_gpu": _wants_gpu(error, lines)}


def _wants_gpu(error: BaseException, lines: list[tuple[str, int]]) -> bool:
    """Triton's interpreter lacks much of the language, so its errors prove nothing."""
    places = [linecache.getline(file, line + offset) for file, line in lines[:1] for offset in (-1, 0)]
    is_about_gpu = re.search(r"is_cuda|\bCUDA\b|\bcuda\b|\bGPU", " ".join([str(error), *places])) is not None
    return not torch.cuda.is_available() and (is_about_gpu or type(error).__name__ == "InterpreterError")
