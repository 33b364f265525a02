import itertools
import subprocess

import pytest
from command_line import TORCHRUN, write
from incidents import GLOO_LOST, NCCL_LOST, NO_MEMORY, blame, cited, diagnose, raised, steps, timed_out, torchrun_ends

SLURM = "slurmstepd: error: *** JOB 4211 ON node-1 CANCELLED AT 2026-03-09T12:{:02}:00{} ***\n"


@pytest.mark.parametrize(
    ("ending", "cause", "action"),
    [
        (raised("KeyError: 'labels'"), "user-code", "fix-job"),
        (raised("StopIteration"), "user-code", "fix-job"),
        (raised("torch._dynamo.exc.Unsupported: a data-dependent branch"), "user-code", "fix-job"),
        (raised(NO_MEMORY), "out-of-memory", "fix-job"),
        (raised("MemoryError"), "out-of-memory", "fix-job"),
        (raised("OSError: [Errno 28] No space left on device"), "storage", "fix-job"),
        (raised("OSError: [Errno 116] Stale file handle"), "storage", "restart"),
        (raised("RuntimeError: PytorchStreamReader failed reading zip archive"), "storage", "fix-job"),
        (raised("ModuleNotFoundError: No module named 'einops'"), "environment", "fix-job"),
        (raised("RuntimeError: No CUDA GPUs are available"), "environment", "fix-job"),
        (raised("torch.distributed.DistNetworkError: failed to listen: EADDRINUSE"), "environment", "fix-job"),
        (raised("RuntimeError: CUDA error: uncorrectable ECC error encountered"), "gpu-fault", "reset-gpu"),
        (raised("RuntimeError: CUDA error: uncorrectable NVLink error detected"), "link-fault", "reset-gpu"),
        (raised("RuntimeError: CUDA error: an illegal memory access was encountered"), "user-code", "fix-job"),
        (raised("RuntimeError: CUDA error: unspecified launch failure"), "unknown", "restart"),
        (raised("RuntimeError: DataLoader worker (pid 7) is killed by signal: Killed."), "killed", "restart"),
        (raised("RuntimeError: DataLoader worker (pid(s) 7, 8) exited unexpectedly"), "unknown", "restart"),
        (raised("KeyboardInterrupt"), "cancelled", "none"),
        (raised("socket.error: [Errno 111] Connection refused"), "unknown", "restart"),
        (raised(GLOO_LOST), "unknown", "restart"),
        (raised("KeyError: 'x'").rpartition("    return")[0], "unknown", "restart"),
        (SLURM.format(0, " DUE TO TIME LIMIT"), "time-limit", "restart"),
        (SLURM.format(0, " DUE TO PREEMPTION"), "cancelled", "restart"),
        (SLURM.format(0, " DUE TO NODE FAILURE, SEE SLURMCTLD LOG FOR DETAILS"), "crash", "exclude-node"),
        (SLURM.format(0, ""), "cancelled", "restart"),
        ("    State:  Terminated\n      Reason:   OOMKilled\n      Exit Code:    137\n", "out-of-memory", "fix-job"),
        ("Message: The node was low on resource: ephemeral-storage.\n", "storage", "fix-job"),
        ("[2026-03-09 12:00:00,1] [ERROR] [launch.py:325:sigkill_handler] ['python'] exits with return code = -11\n", "crash", "restart"),  # noqa: E501
        (raised("subprocess.CalledProcessError: Command '['/usr/bin/python3', 'train.py']' died with <Signals.SIGKILL: 9>."), "killed", "restart"),  # noqa: E501
        ("[rank: 1] Child process with PID 88 terminated with code -9. Forcefully terminating\n", "killed", "restart"),
        ("run.sh: line 4: 812 Segmentation fault      (core dumped) python train.py\n", "crash", "restart"),
        ("Killed\n", "killed", "restart"),
        ("[gpu7:31:0:44] Caught signal 7 (Bus error: nonexistent physical address)\n", "environment", "fix-job"),
        ("frame #1: c10d::ProcessGroupNCCL::WorkNCCL::checkTimeout(std::optional<long>) + 0x1d2\n", "hang", "restart"),
        ("  what():  [gloo/transport/tcp/pair.cc:7] connect [127.0.1.1]:80: Connection refused\n", "environment", "fix-job"),  # noqa: E501
        ("gpu7:31:44 [0] net_ib.cc:1 NCCL WARN NET/IB : Got completion from peer 10.0.0.2 with error 12\n", "link-fault", "restart"),  # noqa: E501
        (torchrun_ends(2, 3), "unknown", "restart"),
    ],
)  # fmt: skip
def test_each_kind_of_ending_has_its_cause(tmp_path, ending, cause, action):
    report = diagnose(tmp_path, a=steps() + ending)
    assert (report.verdict, [(found.cause, found.action) for found in report.findings]) == ("faulty", [(cause, action)])
    assert cited(report.findings[0])[0][1] > 10


def test_the_first_fault_is_told_from_echoes_that_are_printed_before_it(tmp_path):
    echoes = [raised(GLOO_LOST, rank).splitlines(True) for rank in (0, 1, 3)]
    mixed = "".join(itertools.chain(*zip(*echoes, raised("ValueError: bad", 2, 57).splitlines(True), strict=True)))
    (finding,) = diagnose(tmp_path, a=steps() + mixed + torchrun_ends(0, 1)).findings
    assert (finding.cause, finding.ranks, finding.summary) == ("user-code", (2,), "Rank 2 raised ValueError: bad.")
    assert [(place.file, place.line) for place in finding.locations[:2]] == [
        ("/home/ada/train.py", n) for n in (57, 90)
    ]
    assert cited(finding) == [("a", 42)] and dict(finding.facts)["echoes"].startswith("ranks 0, 1 and 3 only")


def test_of_a_chain_of_exceptions_the_telling_one_counts(tmp_path):
    link = "\nDuring handling of the above exception, another exception occurred:\n\n"
    log = raised(NO_MEMORY, outermost="step") + link + raised("AttributeError: 'NoneType' has no attribute 'close'")
    assert blame(diagnose(tmp_path, a=log)) == [("out-of-memory", None, "fix-job")]
    log = raised("KeyError: 'x'", outermost="get") + link + raised("ValueError: no such task")
    assert "no such task" in diagnose(tmp_path, a=log).findings[0].summary


def test_a_spawned_process_is_named(tmp_path):
    log = raised("torch.multiprocessing.spawn.ProcessRaisedException: ")
    log += "\n-- Process 3 terminated with the following error:\n" + raised("IndexError: 9", outermost="_wrap")
    assert blame(diagnose(tmp_path, a=log)) == [("user-code", [3], "fix-job")]


def test_the_rank_that_says_nothing_is_the_one_that_hangs(tmp_path):
    others = [rank for rank in range(512) if rank != 37]
    log = steps() + timed_out(others) + raised("FileNotFoundError: 'weights.pt'", 6) + torchrun_ends(6, -6, 8)
    assert blame(diagnose(tmp_path, a=log)) == [("hang", [37], "restart")]


@pytest.mark.parametrize("log", [timed_out(range(8)), timed_out([3]), "world_size: 64\n" + timed_out(range(7))])
def test_no_rank_is_blamed_if_none_or_many_are_silent(tmp_path, log):
    (finding,) = diagnose(tmp_path, a=log).findings
    assert (finding.cause, finding.ranks) == ("hang", None) and "flight recorder" in finding.advice


def test_ranks_that_call_different_collectives(tmp_path):
    log = timed_out([0, 1, 3]) + timed_out([2], op="BROADCAST")
    assert blame(diagnose(tmp_path, a=log)) == [("hang", [2], "fix-job")]


def test_a_killed_rank_outweighs_complaints_and_the_scheduler_may_know_why(tmp_path):
    log = steps() + raised(NCCL_LOST, 0) + torchrun_ends(2, -9) + SLURM.format(1, "")
    assert blame(diagnose(tmp_path, a=log)) == [("killed", [2], "restart")]
    log += "slurmstepd: error: Detected 1 oom_kill event in StepId=4211.0. Some of the step tasks have been OOM Killed."
    assert blame(diagnose(tmp_path, a=log)) == [("out-of-memory", [2], "fix-job")]


def test_a_time_limit_is_the_cause_only_if_nothing_failed_before_it(tmp_path):
    limit = SLURM.format(30, " DUE TO TIME LIMIT")
    after = raised("RuntimeError: DataLoader worker (pid 7) is killed by signal: Terminated.", 1) + raised(GLOO_LOST, 0)
    assert (
        diagnose(tmp_path, a=steps() + limit + after + torchrun_ends(1, 1, at=1801)).findings[0].cause == "time-limit"
    )
    assert blame(diagnose(tmp_path, a=steps() + raised("KeyError: 1", 1) + limit)) == [("user-code", [1], "fix-job")]
    assert blame(diagnose(tmp_path, a=steps() + timed_out([0, 1, 3]) + limit)) == [("hang", [2], "restart")]


@pytest.mark.parametrize(
    "noise",
    [
        raised(NO_MEMORY, outermost="find_batch_size"),
        "Exception ignored in: <function Loader.__del__>\n" + raised("AssertionError: a child", outermost="__del__"),
        "".join(f"W0309 11:00:00.1 7 torch/_dynamo/x.py:1] {row}\n" for row in raised("KeyError: 1").splitlines()),
        '    if "CUDA out of memory" in str(error):\n        raise RuntimeError("No CUDA GPUs are available")\n',
        "train.py:3: UserWarning: Failed to load an extension: libjpeg.so: cannot open shared object file\n",
        "| GPU  Name  Persistence-M | Bus-Id  Disp.A | Volatile Uncorr. ECC |\n",
    ],
)
def test_what_a_job_has_survived_is_not_blamed(tmp_path, noise):
    assert diagnose(tmp_path, a=noise + steps() + "Training complete\n").verdict == "healthy"
    assert blame(diagnose(tmp_path, a=noise + steps() + torchrun_ends(1, -11))) == [("crash", [1], "restart")]


def test_an_error_that_was_only_printed_is_not_blamed_for_a_death(tmp_path):
    log = raised("ImportError: apex", outermost="try_apex") + torchrun_ends(1, -9)
    assert blame(diagnose(tmp_path, a=log)) == [("killed", [1], "restart")]


def test_code_in_a_traceback_is_no_sign_of_life(tmp_path):
    code = "".join(f"[rank0]:     loss = {n} * step({n})\n" for n in range(9))
    log = raised(NO_MEMORY, 1, outermost="run") + code + raised(GLOO_LOST, 0)
    assert blame(diagnose(tmp_path, a=log)) == [("out-of-memory", [1], "fix-job")]


@pytest.mark.parametrize("log", [steps(), steps(995, 1000), "Training complete\n" + steps()])
def test_a_log_that_just_stops_is_inconclusive(tmp_path, log):
    report = diagnose(tmp_path, a=log)
    assert (report.verdict, report.findings[0].cause) == ("inconclusive", "unknown")
    assert "dmesg -T" in report.findings[0].advice


def test_the_logs_of_one_job_are_joined(tmp_path):
    nodes = {
        "a": steps() + timed_out(range(4), at=600) + torchrun_ends(1, -6, host="node-0", at=630),
        "b": steps() + raised(NO_MEMORY, 6) + torchrun_ends(6, 1, host="node-1"),
    }
    for report in diagnose(tmp_path, **nodes), diagnose(tmp_path, joined=nodes["a"] + nodes["b"]):
        assert blame(report) == [("out-of-memory", [6], "fix-job")] and report.findings[0].node == "node-1"
    ranks = {f"r{rank}": steps() + timed_out([rank] * (rank != 2)) for rank in range(4)}
    assert blame(diagnose(tmp_path, **ranks)) == [("hang", [2], "restart")]


def test_many_jobs_are_summed_up_with_the_latest_first(tmp_path):
    jobs = {f"j{n}": steps() + torchrun_ends(n, -11, host=f"node-{min(n, 1)}", at=3600 * n) for n in range(3)}
    jobs["j3"] = raised("KeyError: 1", 0) + torchrun_ends(0, 1, host="node-0", at=3 * 3600)
    for report in diagnose(tmp_path, **jobs), diagnose(tmp_path, requeued=steps().join(jobs.values())):
        assert [finding.cause for finding in report.findings] == ["user-code", "crash", "crash", "crash"]
        assert (report.tally.causes, report.tally.nodes) == ({"crash": 3, "user-code": 1}, {"node-1": 2})
        assert report.tally.mean_seconds_between == 3600


def test_a_real_job_whose_rank_is_killed(tmp_path):
    script = """
    import os, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    dist.barrier()
    if dist.get_rank() == 1:
        os.kill(os.getpid(), 9)
    dist.all_reduce(torch.ones(1))
    """
    write(tmp_path / "train.py", script)
    ran = subprocess.run([*TORCHRUN, "--nproc-per-node=2", "train.py"], cwd=tmp_path, capture_output=True)
    assert blame(diagnose(tmp_path, a=ran.stderr)) == [("killed", [1], "restart")]
