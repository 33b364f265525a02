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


@pytest.mark.parametrize("rank", ["", "[rank1]: "])
def test_a_traceback_is_shown_without_the_probes_wrappers_unless_one_raised(rank):
    def shown(*files):
        frames = [line for file in files for line in (f'  File "{file}", line 1, in f', f"    call_in('{file}')")]
        output = tuple(rank + line for line in (*frames, "KeyError: 1"))
        run = Run("run 1", Plan(("train",), "/job", "/job/.samebits", "/", 20), Ending.EXITED, 1, (), output=output)
        return [line.removeprefix(rank) for line in gap_in(run).output]

    ours = "/job/.samebits/probe/intercept/patching.py"
    assert shown("train.py", ours, ours, "serialization.py") == shown("train.py", "serialization.py")
    assert shown("train.py", ours)[2:] == [f'  File "{ours}", line 1, in f', f"    call_in('{ours}')", "KeyError: 1"]
