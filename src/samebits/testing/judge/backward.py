"""Has the kernel a backward pass, and does its verdict depend on that?"""

from __future__ import annotations

import re
from dataclasses import dataclass

from torch.autograd.function import BackwardCFunction

from ...model.findings import Finding
from ...model.kernels import BACKWARD
from ...model.wording import first_few
from ...probe.state import graph_nodes
from ..kernels.reasons import fault
from .cases import Case
from .subjects import OUTPUT, CallError, Subject, asks_for_gradients
from .values import Results, described, leaves

_NOT_OFFERED = re.compile(
    r"not ?implemented|must implement|not support|unsupported|no autograd formula|no backward|not differentiable"
    r"|(forward|inference).only",
    re.I,
)


@dataclass(frozen=True)
class Backward:
    absent: str | None = None  # why there is nothing to judge
    binding: bool = False  # it was asked for, or its author wrote one
    finding: Finding | None = None


def find_backward(ours: Subject, theirs: Subject | None, case: Case, is_required: bool, trains: bool) -> Backward:
    """`trains` says that a module's parameters are meant to get gradients."""
    is_asked = is_required or asks_for_gradients(case)
    expected = _outputs(theirs, case) if theirs else {}
    outputs = _outputs(ours, case)
    if theirs is not None and expected:
        ours.through = theirs.through = set(outputs) & set(expected) or None
    for subject, results in ((ours, outputs), (theirs, expected)):
        if subject is not None:
            subject.is_reentrant = any("Checkpoint" in node.name() for node in graph_nodes(results.values()))
    is_written = any(
        isinstance(node, BackwardCFunction) or "CppNode" in node.name() for node in graph_nodes(outputs.values())
    )
    absent, got = "its result has no gradient", {}
    try:
        got = ours.run(case, BACKWARD) if outputs else {}
    except CallError as error:
        if _NOT_OFFERED.search(str(error)) is None and (is_asked or is_written):
            raise
        absent = f"it raises {str(error).splitlines()[0][:150]}"
    missing = [name for name in _gradients(theirs, case) if name not in got] if expected else []
    if is_asked and (missing or (is_required and not got)):
        summary = f"It does not give {first_few(missing, 3)}." if got else f"It has no backward pass: {absent}."
        return Backward(finding=fault("no-backward", summary, case.input, BACKWARD))
    if not got:
        return Backward(absent)
    binding = is_asked or is_written or (trains and bool(ours.parameters()))
    if binding and theirs and expected and (names := [n for n in ours.overwritten if n not in theirs.overwritten]):
        summary = f"Its backward pass changes {names[0]}, which the reference leaves alone."
        return Backward(finding=fault("changes-input", summary, case.input, BACKWARD))
    return Backward(binding=binding)


def captured_by(subject: Subject, case: Case) -> Results:
    """The tensors with a gradient that two calls both use, but for a module's own."""
    first, second = (
        [n.variable for n in graph_nodes(_outputs(subject, case).values()) if hasattr(n, "variable")] for _ in range(2)
    )
    lasting = set(map(id, second)) - set(map(id, subject.parameters().values()))
    found = [tensor for tensor in first if id(tensor) in lasting]
    return {f"captured tensor {number} ({described(tensor)})": tensor for number, tensor in enumerate(found, 1)}


def _outputs(subject: Subject, case: Case) -> Results:
    """Those that have a gradient."""
    arguments = subject.arguments_for(case, BACKWARD)
    try:
        with subject.calling(case, BACKWARD):
            return subject.differentiable(leaves(subject.function(*subject.as_given(arguments)), OUTPUT))
    except CallError:  # it calls numpy(), say, or writes to an argument
        return {}


def _gradients(subject: Subject | None, case: Case) -> list[str]:
    try:
        found = subject.run(case, BACKWARD) if subject else {}
    except CallError:
        return []
    return [name for name, gradient in found.items() if gradient.any() and "the reference's" not in name]
