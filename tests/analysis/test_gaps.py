"""Why a run that ended early is no evidence."""

import signal

import pytest

from samebits.analysis.gaps import gap_in
from samebits.model.plan import Plan
from samebits.model.runs import Ending, Run


@pytest.mark.parametrize(
    ("name", "cause"),
    [("KILL", "killed"), ("HUP", "killed"), ("INT", "killed"), ("XCPU", "time-limit"), ("SEGV", "crash")],
)
def test_a_signal_has_the_cause_that_watch_and_diagnose_give_it(name, cause):
    run = Run("run 1", Plan(("train",), "/", "/", "/", 20), Ending.EXITED, -signal.Signals[f"SIG{name}"], ())
    assert gap_in(run).cause == cause
