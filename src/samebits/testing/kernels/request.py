"""What the host asks of a candidate's process, and the files in which that process answers."""

from __future__ import annotations

from dataclasses import dataclass, field

EVENTS, STACKS, OUTPUT = "events", "stacks", "output"
CANDIDATE, REFERENCE, PROBLEM, JUDGE = "candidate", "reference", "problem", "judge"  # whose code is running
COMPILED = "compiled reference"
LOADING = "loading"
INVARIANCES = ("threads", "layout", "batch")
REQUIRABLE = ("backward", "invariant", *INVARIANCES)
SKIPPABLE = ("deterministic", "invariant", "scales", "shapes", "backward", "timing")


@dataclass(frozen=True)
class Request:
    file: str
    function: str | None
    problem: str | None = None  # the file of the inputs and the reference, if that is another
    constants: dict[str, str] = field(default_factory=dict)  # Python literals, for the files' top-level assignments
    device: str | None = None
    seed: int = 0
    seeded: bool = False  # it is meant to draw random numbers
    factor: float | None = None
    require: tuple[str, ...] = ()
    skip: tuple[str, ...] = ()
    compile: bool = False

    @property
    def name(self) -> str:
        return f"{self.file}:{self.function}" if self.function else self.file
