"""Slurm's messages, in the forms of its source."""

import pytest
from incidents import diagnose, steps

STEP = "[2026-03-09T12:00:00.120] error: *** STEP 4211.0 ON node-1 {} ***\n"
CANCELLED = STEP.format("CANCELLED AT 2026-03-09T12:00:00 {}")
TASK_FAILED = CANCELLED.format("DUE TO TASK FAILURE")
SRUN = "srun: error: node-2: task 3: {}\n"
OTHERS = "srun: error: node-1: tasks 0-2: Terminated\n"


@pytest.mark.parametrize(
    ("ending", "cause", "node"),
    [
        (TASK_FAILED + OTHERS, "unknown", None),
        (TASK_FAILED + "Received 15 death signal, shutting down workers\n" + SRUN.format("Killed"), "killed", "node-2"),
        (SRUN.format("Exited with exit code 3") + TASK_FAILED + OTHERS, "unknown", "node-2"),
        (SRUN.format("Killed") + TASK_FAILED + OTHERS, "killed", "node-2"),
        (TASK_FAILED + SRUN.format("Aborted (core dumped)") + OTHERS, "crash", "node-2"),
        (TASK_FAILED + OTHERS + SRUN.format("Segmentation fault"), "crash", "node-2"),
        (TASK_FAILED + OTHERS + SRUN.format("Exited with exit code 3"), "unknown", "node-2"),
        (CANCELLED.format("DUE to SIGNAL Terminated") + OTHERS, "cancelled", None),
        (STEP.format("CANCELLED AT Mon 12:00 DUE TO TIME LIMIT"), "time-limit", None),  # by SLURM_TIME_FORMAT
        (STEP.format("FAILED (non-zero exit code or other failure mode)"), "unknown", None),
        (STEP.format("UNCORRECTABLE MEMORY ERROR AT 2026-03-09T12:00:00") + SRUN.format("Bus error"), "crash", "node-1"),  # noqa: E501
        ("slurmstepd: error: StepId=4211.0 exceeded memory limit (9 > 8), being killed\n", "out-of-memory", None),
        (SRUN.format("User defined signal 1"), "killed", "node-2"),  # of --signal, without a handler
        (SRUN.format("CPU time limit exceeded"), "time-limit", "node-2"),
        ("4211+1|train|CANCELLED by 1000|0:0\n", "cancelled", None),
        ("4211|train|BOOT_FAIL|0:0\n", "crash", None),
        ("4211|train|DEADLINE|1:0\n", "time-limit", None),
    ],
)  # fmt: skip
def test_each_ending_has_its_cause(tmp_path, ending, cause, node):
    report = diagnose(tmp_path, a=steps() + ending)
    assert (report.verdict, [(found.cause, found.node) for found in report.findings]) == ("faulty", [(cause, node)])


def test_a_process_that_cannot_be_killed_is_cited_and_not_blamed(tmp_path):
    stuck = "*** JOB 4211 STEPD TERMINATED ON node-2 AT 2026-03-09T12:02:00 DUE TO JOB NOT ENDING WITH SIGNALS ***\n"
    (finding,) = diagnose(tmp_path, a=steps() + CANCELLED.format("DUE TO TIME LIMIT") + stuck).findings
    assert finding.cause == "time-limit" and "drained its node" in finding.locations[-1].note
