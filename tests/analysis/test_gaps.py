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


def test_a_hang_is_placed_in_the_users_file_even_in_a_folder_named_probe():
    stack = (("/job/.samebits/probe/probe/steps.py", 9), ("/job/probe/linear.py", 4), ("/job/train.py", 7))
    run = Run("run 1", Plan(("train",), "/job", "/job/.samebits", "/", 20), Ending.IDLE, None, (), stack=stack)
    assert [(place.file, place.line) for place in gap_in(run).locations] == [("probe/linear.py", 4)]
