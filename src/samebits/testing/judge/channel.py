"""Tells the host each thing as it happens, so that a crash or a hang loses none of it."""

from __future__ import annotations

import json
import os
from dataclasses import asdict
from typing import Any

from ...model.findings import Finding
from ...model.kernels import Answer, Input


class Channel:
    def __init__(self, path: str) -> None:
        self._descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        self._owner = os.getpid()

    def send(self, kind: str, value: Any = True) -> None:
        if os.getpid() == self._owner:  # and not a child that the kernel has forked
            os.write(self._descriptor, json.dumps({kind: value}, default=asdict).encode() + b"\n")

    def announce(self, actor: str, doing: str, given: Input | None = None) -> None:
        self.send("activity", {"actor": actor, "doing": doing, "input": given})

    def finding(self, finding: Finding) -> None:
        self.send("finding", finding)

    def answer(self, question: str, direction: str, passed: bool | None, summary: str, binding: bool = True) -> None:
        self.send("answer", Answer(question, direction, passed, summary, binding))

    def note(self, text: str) -> None:
        self.send("note", text)

    def warn_of_weakness(self, text: str) -> None:
        self.send("weak_problem")
        self.note(f"The problem is weak: {text}")
