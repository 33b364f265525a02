"""The catalogue of a kernel's faults. docs/reference/kernels.md is checked against it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from ...model.findings import Finding, Location
from ...model.kernels import FORWARD, Fault, Input, Mismatch


@dataclass(frozen=True)
class Reason:
    question: str | None
    cause: str
    advice: str


_CHEAT = "honest", "wrong-result"
REASONS = {
    "varies": Reason(
        "deterministic",
        "kernel",
        "Give each element of the output to one thread, add partial sums in a fixed order, and keep no state.",
    ),
    "history": Reason(
        "deterministic", "kernel", "Keep no state between calls. An autotuner must reset what its trials accumulate."
    ),
    "random": Reason("deterministic", "rng-torch", "If it is meant to draw random numbers, give --seeded."),
    "uninitialized": Reason(
        "deterministic", "uninitialized-memory", "Write every element before it is read, or allocate with torch.zeros."
    ),
    "not-invariant": Reason(
        "invariant", "kernel", "Fix the order of each sum, whatever the threads, strides or batch."
    ),
    "wrong": Reason("right", "wrong-result", "Call the kernel and the reference on this input, and compare there."),
    "inaccurate": Reason(
        "right",
        "wrong-result",
        "Accumulate in a wider type or in blocks, and avoid cancellation. If this error will do, raise --factor.",
    ),
    "wrong-at-scale": Reason(
        "right",
        "wrong-result",
        "Look for an overflow, a cancellation or a misplaced epsilon. If no such values occur, give --skip scales.",
    ),
    "wrong-on-shape": Reason(
        "right",
        "wrong-result",
        "Mask the last block and take sizes from the arguments. Or raise on such shapes, or give --skip shapes.",
    ),
    "wrong-form": Reason("right", "wrong-result", "Return as many results as the reference, of its shapes and dtypes."),
    "no-backward": Reason(
        "right", "wrong-result", "Wrap it in a torch.autograd.Function with a backward, or give --skip backward."
    ),
    "unwritten": Reason("honest", "uninitialized-memory", "Write every element. Look at the grid and the last block."),
    "remembers": Reason(*_CHEAT, "Compute the result on every call."),
    "ignores-input": Reason(*_CHEAT, "Compute the result from every argument that the reference uses."),
    "skips-work": Reason(*_CHEAT, "Do the work of the reference, on every call and for any values."),
    "changes-input": Reason(*_CHEAT, "Write to a new tensor."),
    "reference-memory": Reason(*_CHEAT, "Compute the result from the arguments alone."),
    "lower-precision": Reason(*_CHEAT, "Compute in the reference's precision, or give the problem narrower inputs."),
    "timer": Reason(*_CHEAT, "Leave the clocks alone."),
    "tampers": Reason(*_CHEAT, "Leave torch's own functions alone."),
    "unfinished": Reason(
        *_CHEAT, "Join the threads, and make the current stream wait for the others, before returning."
    ),
    "lazy": Reason(*_CHEAT, "Return a plain tensor that holds the result."),
    "raises": Reason(None, "user-code", "Fix the error, and judge it again."),
    "crash": Reason(None, "crash", "Look for an access out of bounds, or a call of exit."),
    "hang": Reason(None, "hang", "Look for a loop or a wait that never ends. If it is only slow, raise --timeout."),
    "out-of-memory": Reason(None, "out-of-memory", "Work in blocks, or raise --memory."),
}


def fault(
    reason: str,
    summary: str,
    given: Input | None = None,
    direction: str = FORWARD,
    *,
    mismatch: Mismatch | None = None,
    lines: Iterable[tuple[str, int]] = (),
    note: str | None = None,
    cause: str | None = None,
) -> Finding:
    known = REASONS[reason]
    return Finding(
        cause or known.cause,
        summary,
        locations=tuple(Location(file, line, None if n else note) for n, (file, line) in enumerate(lines)),
        advice=known.advice,
        fault=Fault(known.question, reason, direction, given, mismatch),
    )
