"""What jobs print and survive takes no blame, and a cheerful last line hides no failure."""

import pytest
from incidents import NO_MEMORY, blame, diagnose, nccl_places, raised, steps, timed_out

NO_LIBRARY = "libfast.so: cannot open shared object file: No such file or directory"
LIMIT = "slurmstepd: error: *** JOB 7 ON node-0 CANCELLED AT 2026-03-09T12:01:01 DUE TO TIME LIMIT ***\n"
NO_FILE = "FileNotFoundError: [Errno 2] No such file or directory: 'last.pt'"
CAUGHT = "ERROR:root:nothing to resume from\n" + raised(NO_FILE) + steps()
NOISES = [
    f"node-0:1000:1 [0] NCCL INFO NET/Plugin: {NO_LIBRARY}\n",
    f"2026-03-09 08:00:00.1: W tensorflow/platform/loader.cc:64] {NO_LIBRARY}\n",
    "no fused optimizer (ModuleNotFoundError: No module named 'apex')\n",
    "/usr/bin/ld: cannot find -lcuda\n",
    "+ grep -c 'CUDA out of memory' old.log\n",
    CAUGHT,
]


@pytest.mark.parametrize("noise", NOISES)
def test_noise_at_the_start_yields_to_the_real_end(tmp_path, noise):
    assert blame(diagnose(tmp_path, a=noise + LIMIT)) == [("time-limit", None, "restart")]
    assert blame(diagnose(tmp_path, a=noise + timed_out([0, 1, 3]))) == [("hang", [2], "restart")]
    assert blame(diagnose(tmp_path, a=noise + raised("KeyError: 'x'", rank=1))) == [("user-code", [1], "fix-job")]
    assert diagnose(tmp_path, a=noise + "tokens 100 ppl 9\n" * 20).verdict == "inconclusive"
    assert diagnose(tmp_path, a=noise + steps() + "Training complete\n").verdict == "healthy"


def test_a_missing_library_counts_where_nothing_else_explains_the_end(tmp_path):
    assert blame(diagnose(tmp_path, a=f"python: {NO_LIBRARY}\n"))[0][0] == "environment"
    ending = "srun: error: node-0: task 0: Aborted\n"
    assert blame(diagnose(tmp_path, a=f"{NO_LIBRARY}\n" + "other\n" * 20 + ending))[0][0] == "environment"


def test_a_slip_in_a_handler_is_the_scripts(tmp_path):
    handling = (
        raised(NO_FILE, rank=0) + "[rank0]: During handling of the above exception, another exception occurred:\n"
    )
    assert blame(diagnose(tmp_path, a=handling + raised("NameError: build", rank=0)))[0][0] == "user-code"
    assert blame(diagnose(tmp_path, a=handling + raised("RuntimeError: no data", rank=0)))[0][0] == "environment"


def test_an_error_while_python_clears_up_is_survived(tmp_path):
    busy = raised("OSError: [Errno 16] Device or resource busy: '.nfs01'", outermost="_run_finalizers")
    assert diagnose(tmp_path, a=steps() + "Training complete\n" + busy).verdict == "healthy"


@pytest.mark.parametrize(
    ("ending", "verdict"),
    [
        ("Training finished, return code: 1\n", "inconclusive"),
        ("Training finished\nFATAL: the upload was refused\n", "inconclusive"),
        ("Training finished\nterminate called after throwing an instance of 'c10::Error'\n", "inconclusive"),
        ("Training finished\nthe monitor exited with code 143\n", "inconclusive"),
        ("Training finished\nuploads: 3 done, 0 failed\n", "healthy"),
        ("gave up: CUDA out of memory\nTraining finished\n", "inconclusive"),
        (raised(NO_MEMORY) + steps(11, 20) + "Training finished\n", "inconclusive"),  # buffered output comes late
        (raised(NO_MEMORY) + "Training finished\n", "faulty"),
        ("job.sh: line 4: 901 Terminated              python train.py\nTraining finished\n", "faulty"),
        ("srun: error: node-1: tasks 0-7: Terminated\nTraining finished\n", "faulty"),
        ("Training finished\n   JobState=FAILED Reason=NonZeroExitCode\n", "faulty"),
    ],
)
def test_a_last_word_of_success_proves_little(tmp_path, ending, verdict):
    assert diagnose(tmp_path, a=steps() + ending).verdict == verdict


def test_utf_16_that_was_appended_is_read(tmp_path):
    log = (steps(1, 200) + "Training complete\n").encode() + raised(NO_MEMORY, rank=3).encode("utf-16-le")
    assert blame(diagnose(tmp_path, a=log)) == [("out-of-memory", [3], "fix-job")]


def test_every_process_of_deepspeed_must_have_finished(tmp_path):
    log = "".join(f"[INFO] [launch.py:256:main] process {pid} spawned with command: ['python']\n" for pid in (7, 8))
    for pid, verdict in ((7, "inconclusive"), (8, "healthy")):
        log += f"[INFO] [launch.py:351:main] Process {pid} exits successfully.\n"
        assert diagnose(tmp_path, a=log).verdict == verdict


@pytest.mark.parametrize(
    ("status", "verdict"), [("Running", "inconclusive"), ("Failed", "faulty"), ("Succeeded", "healthy")]
)
def test_a_pod_is_judged_by_its_own_status(tmp_path, status, verdict):
    pod = f"Name: a\nStatus:   {status}\nInit Containers:\n  fetch:\n    State: Terminated\n      Reason: Completed\n"
    assert diagnose(tmp_path, a=pod).verdict == verdict


@pytest.mark.parametrize("gap", ["|", "   "])
def test_the_accounts_of_slurm_give_each_job_its_cause(tmp_path, gap):
    states = ["TIMEOUT", "COMPLETED", "NODE_FAIL", "FAILED", "OUT_OF_MEMORY", "CANCELLED by 501"]
    table = "".join(gap.join([str(40 + n), "train", state, "0:0\n"]) for n, state in enumerate(states))
    causes = {cause for cause, _, _ in blame(diagnose(tmp_path, a=table))}
    assert causes == {"time-limit", "crash", "unknown", "out-of-memory", "cancelled"}


def test_slurm_cancels_the_step_of_a_task_that_has_crashed(tmp_path):
    log = "slurmstepd: error: *** STEP 7.0 ON node-0 CANCELLED AT 2026-03-09T12:01:01 ***\n"
    log += "srun: error: node-1: task 9: Segmentation fault\nsrun: error: node-0: tasks 0-7: Terminated\n"
    assert blame(diagnose(tmp_path, a=log)) == [("crash", [9], "restart")]


def test_a_node_whose_log_is_missing_is_not_blamed(tmp_path):
    logs = {f"n{node}": "world_size=32\n" + timed_out(range(8 * node, 8 * node + 8)) for node in range(3)}
    assert blame(diagnose(tmp_path, **logs)) == [("hang", None, "restart")]
    assert blame(diagnose(tmp_path, **logs | {"n0": nccl_places(32) + logs["n0"]}))[0][1] == list(range(24, 32))


def test_a_gpus_error_goes_before_that_of_its_peers_link(tmp_path):
    errors = {2: "uncorrectable NVLink error detected", 5: "uncorrectable ECC error encountered"}
    log = "".join(raised(f"RuntimeError: CUDA error: {text}", rank) for rank, text in errors.items())
    assert blame(diagnose(tmp_path, a=log)) == [("gpu-fault", [5], "reset-gpu")]


def test_a_nan_is_not_called_the_scripts_fault(tmp_path):
    log = raised("AssertionError: Rank 5: found NaN in local forward loss calculation.", 5)
    assert blame(diagnose(tmp_path, a=log)) == [("unknown", [5], "restart")]
