import pytest
from incidents import (
    blame,
    busy_node,
    cited,
    diagnose,
    dmesg,
    entry,
    gpu_labels,
    journal,
    nccl_places,
    raised,
    saved_query,
    series,
    steps,
    timed_out,
    torchrun_ends,
    write_dumps,
    xid,
)  # fmt: skip

HUNG = nccl_places(16) + steps() + timed_out(range(16)) + torchrun_ends(2, -6, 8, "node-0", at=60)


@pytest.mark.parametrize(("at", "gap"), [(-4, "4.1 s"), (-601, "10 min")])
def test_a_timeout_is_put_down_to_the_gpu_that_fell_off_the_bus(tmp_path, at, gap):
    (finding,) = diagnose(tmp_path, a=HUNG, b=journal("node-1.cluster", (at, xid(79)))).findings
    assert finding.summary.endswith(f"timed out because GPU 5 of node-1.cluster fell off the bus {gap} earlier.")
    assert (finding.cause, finding.ranks, finding.action, finding.xids) == ("gpu-fault", (13,), "exclude-node", (79,))
    assert cited(finding) == [("a", 27), ("b", 2)]


@pytest.mark.parametrize(
    "kernel",
    [
        journal("node-1", (-7200, xid(79))),
        journal("node-1", (900, xid(79))),
        journal("node-9", (-4, xid(79))),
        journal("node-1", (-4, xid(79, index=9))),
        journal("node-1", (-4, xid(63)), (1, xid(45))),
        journal("node-1", (-4, xid(31, pid=5))),
        journal("node-1", (-4, "Out of memory: Killed process 5 (postgres)")),
    ],
    ids=["old", "later", "another node", "another GPU", "harmless", "another program", "another process"],
)
def test_a_fault_of_another_time_or_place_takes_no_blame(tmp_path, kernel):
    assert blame(diagnose(tmp_path, a=HUNG, b=kernel))[0] == ("hang", None, "restart")


def test_no_xid_takes_the_blame_for_a_scripts_bug(tmp_path):
    log = raised("NameError: name 'lr' is not defined", 1) + torchrun_ends(1, 1)
    report = diagnose(tmp_path, a=dmesg((-2, xid(79))), b=log)
    assert blame(report) == [("user-code", [1], "fix-job"), ("gpu-fault", None, "exclude-node")]


@pytest.mark.parametrize(("code", "cause"), [(31, "user-code"), (48, "gpu-fault")])
def test_the_kernel_log_says_whether_an_illegal_access_was_the_programs(tmp_path, code, cause):
    log = raised("RuntimeError: CUDA error: an illegal memory access was encountered", 1) + torchrun_ends(1, 1)
    (finding,) = diagnose(tmp_path, a=log, b=dmesg((-2, xid(code)))).findings
    assert (finding.cause, finding.ranks, finding.xids) == (cause, (1,), (code,))


def test_a_kill_is_joined_with_the_oom_killer_by_time_or_by_the_process(tmp_path):
    log, message = steps() + torchrun_ends(2, -9), "Memory cgroup out of memory: Killed process {} (python)"
    for kernel in journal("node-1", (-1, message.format(777))), f"[ 5000.100000] {message.format(1002)}\n":
        assert blame(diagnose(tmp_path, a=log, b=kernel)) == [("out-of-memory", [2], "fix-job")]


def test_a_fault_without_a_time_is_only_suspected(tmp_path):
    job, fault = diagnose(tmp_path, a=HUNG, b=f"[ 5000.100000] {xid(79)}\n").findings
    assert (job.cause, fault.cause) == ("hang", "gpu-fault") and "may be because GPU 5" in job.advice


def test_dumps_name_the_rank_that_a_log_cannot(tmp_path):
    write_dumps(tmp_path / "dumps", {0: range(4)}, {r: [entry(0, 76 + (r != 3), is_done=r == 3)] for r in range(4)})
    (tmp_path / "log").write_text(timed_out([1]))
    assert blame(diagnose(tmp_path)) == [("hang", [3], "restart")]
    (tmp_path / "log").write_text(raised("KeyError: 1", 3))
    assert blame(diagnose(tmp_path)) == [("user-code", [3], "fix-job")]


def test_metrics_and_the_kernel_tell_of_one_failure(tmp_path):
    heat = series("GPU_TEMP", gpu_labels(2), lambda minute: 62 if minute < 40 else 86)
    error = series("XID_ERRORS", gpu_labels(2), lambda minute: 79 * (minute >= 55))
    metrics = saved_query(*busy_node(without=[("GPU_TEMP", 2), ("XID_ERRORS", 2)]), heat, error)
    log = timed_out(range(4)) + torchrun_ends(0, -6)
    (finding,) = diagnose(tmp_path, a=log, b=metrics, c=journal("node-1", (-320, xid(79, 2)))).findings
    assert "because GPU 2 of node-1 fell off the bus" in finding.summary
    assert dict(finding.facts)["before"] == "it ran at 86 °C, and its peers at 62"


@pytest.mark.parametrize(
    "line",
    [
        (-700, xid(94, 1, "Contained", pid=77777)),
        (-300, xid(119, 1)),
        (-300, "i40e 0000:3b:00.1 eno2: NIC Link is Down"),
        (-300, "I/O error, dev sdc, sector 0"),
        (-300, "python3[88888]: segfault at 0 ip 7f sp 7f error 4 in libother.so"),
    ],
)
def test_a_node_that_only_waited_takes_no_blame(tmp_path, line):
    files = {"a": nccl_places(16) + timed_out(set(range(16)) - {13}), "b": journal("node-0", line)}
    assert blame(diagnose(tmp_path, **files))[0] == ("hang", [13], "restart")
    assert blame(diagnose(tmp_path, **files, c=journal("node-1", (-601, xid(79)))))[0] == (
        "gpu-fault",
        [13],
        "exclude-node",
    )
