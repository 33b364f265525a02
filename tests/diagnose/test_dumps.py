import json
import os
import pickle
import subprocess

import pytest
from command_line import TORCHRUN, write
from incidents import blame, diagnose, entry, write_dumps

from samebits.model.errors import UsageError

WORLD = {0: range(4)}
DONE, WAITING = [entry(0, 8, is_done=True)], [entry(0, 8, is_done=True), entry(0, 9)]


@pytest.mark.parametrize("as_json", [False, True])
@pytest.mark.parametrize(
    ("groups", "entries", "expected"),
    [
        (WORLD, dict.fromkeys(range(4), DONE), []),
        (WORLD, {0: WAITING, 1: WAITING, 2: DONE, 3: WAITING}, [("hang", [2], "restart")]),
        (WORLD, {0: WAITING, 1: WAITING, 2: WAITING}, [("hang", [3], "restart")]),
        (WORLD, {0: WAITING}, [("hang", None, "restart")]),
        (WORLD, dict.fromkeys(range(4), WAITING), [("hang", None, "restart")]),
        (WORLD, dict.fromkeys(range(4), WAITING) | {1: [entry(0, 9, "broadcast")]}, [("hang", [1], "fix-job")]),
        (WORLD, dict.fromkeys(range(4), WAITING) | {1: [entry(0, 9, size=7)]}, [("hang", [1], "fix-job")]),
        (WORLD, {r: [entry(0, 9, "all_to_all", size=r)] for r in range(3)} | {3: DONE}, [("hang", [3], "restart")]),
        (WORLD | {1: [2, 3]}, {0: WAITING, 1: WAITING, 2: [*DONE, entry(1, 1)], 3: DONE}, [("hang", [3], "restart")]),
        (WORLD, {0: WAITING, 1: WAITING, 2: [*DONE, entry(0, 1, "recv 2<-3")], 3: DONE}, [("hang", [3], "restart")]),
        ({0: [0, 1], 1: [0, 1]}, {0: [entry(0, 1)], 1: [entry(1, 1)]}, [("hang", None, "fix-job")]),
        (WORLD, dict.fromkeys(range(4), WAITING) | {1: [entry(0, n) for n in (7, 8, 9)]}, [("hang", [1], "restart")]),
    ],
    ids=[
        "healthy", "absent", "no dump", "one dump", "all joined", "other op", "other size", "sizes may differ",
        "through a group", "through a receive", "deadlock", "device stopped",
    ],
)  # fmt: skip
def test_the_rank_at_the_end_of_the_waiting_is_named(tmp_path, groups, entries, expected, as_json):
    write_dumps(tmp_path, groups, entries, as_json)
    report = diagnose(tmp_path)
    assert (report.verdict, blame(report)) == ("faulty" if expected else "healthy", expected)
    assert all(
        (finding.locations[0].file, finding.locations[0].line) == ("/home/ada/train.py", 41)
        for finding in report.findings
    )


@pytest.mark.parametrize("entries", [{0: DONE, 1: DONE}, {rank: [] for rank in range(4)}])
def test_missing_or_empty_dumps_are_not_healthy(tmp_path, entries):
    write_dumps(tmp_path, WORLD, entries)
    assert diagnose(tmp_path).verdict == "inconclusive"


def test_dumps_of_several_nodes_and_of_several_jobs(tmp_path):
    write_dumps(tmp_path / "a", WORLD, {0: WAITING, 1: WAITING})
    write_dumps(tmp_path / "b", WORLD, {2: DONE, 3: WAITING})
    write_dumps(tmp_path / "c", WORLD, {0: DONE, 1: WAITING, 2: WAITING, 3: WAITING})
    assert sorted(finding.ranks for finding in diagnose(tmp_path).findings) == [(0,), (2,)]


class Command:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_no_code_of_a_pickle_runs_and_a_damaged_dump_is_named(tmp_path):
    write_dumps(tmp_path, WORLD, {0: WAITING, 1: DONE, 2: WAITING, 3: WAITING})
    (tmp_path / "trace_2").write_bytes(pickle.dumps({"pg_config": {}, "entries": [Command(tmp_path / "ran")]}))
    (tmp_path / "trace_3").write_bytes((tmp_path / "trace_3").read_bytes()[:-40])
    report = diagnose(tmp_path)
    assert not (tmp_path / "ran").exists() and blame(report) == [("hang", [1], "restart")]
    assert "mkdir" in report.notes[0] and "trace_3 is a dump that is cut off" in report.notes[1]


@pytest.mark.parametrize(
    "body", [b"Nr\xff\xff\xff\x7f", b")" + b"\x85" * 2_000_000 + b"Ns"], ids=["a vast memo", "a key nested too deep"]
)
def test_a_pickle_cannot_take_the_machine_down(tmp_path, body):
    with pytest.raises(UsageError, match=r"trace_0 is (no|a) dump"):
        diagnose(tmp_path, trace_0=b"\x80\x02}X\t\0\0\0pg_configNs" + body + b"0K\x01.")


def test_real_dumps_of_gloo_after_a_timeout(tmp_path):
    script = """
    import datetime, os, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    rank, hasty = dist.get_rank(), dist.new_group()
    dist.all_reduce(torch.ones(1), group=hasty)
    if rank == 0:
        options = dist.AllreduceOptions()
        options.timeout = datetime.timedelta(seconds=0.2)
        try:
            hasty.allreduce([torch.ones(1)], options).wait()
        except RuntimeError:
            pass
    with open(f"dumps/trace_{rank}", "wb") as file:
        file.write(torch._C._distributed_c10d._dump_fr_trace())
    dist.barrier()
    os._exit(0)
    """
    write(tmp_path / "train.py", script)
    (tmp_path / "dumps").mkdir()
    command = ["env", "TORCH_FR_BUFFER_SIZE=100", *TORCHRUN, "--nproc-per-node=2", "train.py"]
    subprocess.run(command, cwd=tmp_path, capture_output=True)
    assert blame(diagnose(tmp_path / "dumps")) == [("hang", [1], "restart")]


def nccl(number, op="all_reduce", state="completed", **more):
    return entry(0, number, op) | {"state": state, "retired": state == "completed"} | more


def batch(number, *calls, state="completed"):
    """As batch_isend_irecv leaves it: only its last entry ever changes."""
    whole = nccl(number, "send", state, profiling_name="nccl:coalesced")
    return [*(nccl(number, call, "scheduled") for call in calls), whole]


def diagnose_nccl(folder, *ranks):
    """Each has its entries, and the numbers last enqueued and completed. The keys are in the order of torch's JSON."""
    for rank, (entries, enqueued, completed) in enumerate(ranks):
        dump = {"entries": entries} if entries else {}
        dump["pg_config"] = {"0": {"ranks": str(list(range(len(ranks))))}}
        dump["pg_status"] = {"0": {"last_enqueued_collective": enqueued, "last_completed_collective": completed}}
        (folder / f"trace_{rank}").write_text(json.dumps(dump))
    return diagnose(folder)


@pytest.mark.parametrize("is_only_active", [False, True])
def test_sends_and_receives_of_finished_batches_wait_for_nobody(tmp_path, is_only_active):
    def stage(rank, waits_for=None):
        peers = [f"send {rank}->{peer}" for peer in (rank - 1, rank + 1) if 0 <= peer < 4]
        entries = [one for number in range(1, 80) for one in batch(number, *peers)]
        entries += batch(80, f"recv {rank}<-{waits_for}", state="scheduled") if waits_for is not None else []
        entries = [one for one in entries if not (is_only_active and one["retired"])]
        return entries, 79 + (waits_for is not None), 79

    report = diagnose_nccl(tmp_path, stage(0), stage(1, waits_for=2), stage(2), stage(3))
    assert blame(report) == [("hang", [2], "restart")]
    assert diagnose_nccl(tmp_path, *map(stage, range(4))).verdict == "healthy"


@pytest.mark.parametrize(
    ("waiting", "absent"),
    [
        (([nccl(8), nccl(9, state="started", retired=True)], 9, 9), ([nccl(8)], 8, 8)),
        (([nccl(8), nccl(9, state="scheduled")], -1, -1), ([nccl(8)], -1, -1)),
        (([nccl(8), nccl(9, state="scheduled")], 8, 8), ([nccl(8)], 8, 8)),
    ],
    ids=["retired at its timeout", "blocking wait", "not yet enqueued"],
)
def test_a_call_is_not_done_merely_because_the_watchdog_has_none(tmp_path, waiting, absent):
    assert blame(diagnose_nccl(tmp_path, waiting, absent, waiting)) == [("hang", [1], "restart")]


def test_json_without_entries_is_a_dump(tmp_path):
    waiting = [nccl(9, state="scheduled")], 9, 8
    (finding,) = diagnose_nccl(tmp_path, waiting, ([], 8, 8), waiting).findings
    assert finding.ranks == (1,) and "no dump" not in dict(finding.facts)


def test_the_name_of_an_unfinished_call_keeps_its_capitals(tmp_path):
    write_dumps(tmp_path, WORLD, {rank: [entry(0, 9, "ALLGATHER_base")] for rank in range(4)})
    assert diagnose(tmp_path).findings[0].summary.startswith("ALLGATHER_base 9 of group 0 had not finished.")
