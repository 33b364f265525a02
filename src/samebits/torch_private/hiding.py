"""Keeps our own work out of sight of autograd, of modes and of the compiler."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch


class unobserved:
    """Hide our own tensor operations from autograd and from every mode, the user's and ours."""

    def __enter__(self) -> None:
        self._functions = torch._C.DisableTorchFunction()
        self._functions.__enter__()
        self._modes = [torch._C._pop_torch_dispatch_stack(None) for _ in range(torch._C._len_torch_dispatch_stack())]
        self._grad = torch.is_grad_enabled()
        torch._C._set_grad_enabled(False)

    def __exit__(self, *_: object) -> None:
        torch._C._set_grad_enabled(self._grad)
        for mode in reversed(self._modes):
            torch._C._push_on_torch_dispatch_stack(mode)
        self._functions.__exit__(None, None, None)


def never_compile(function: Callable[..., Any]) -> None:
    """Keep torch.compile out of `function` and its callees, at no cost per call and without importing dynamo."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
