"""The speed and memory of `samebits diagnose` on one core, beside grep -E and ripgrep with the same patterns.

python benchmarks/diagnosing.py [MEGABYTES]. ripgrep is left out if `rg` is not on PATH.
"""

import json
import os
import pickle
import random
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from timing import ratio, row, take_turns

from samebits.diagnose.catalogue import load_catalogue
from samebits.diagnose.jobs.reader import JobReader
from samebits.diagnose.nodes.kernel import KernelReader
from samebits.diagnose.nodes.smi import SmiReader

DIAGNOSE = [sys.executable, "-m", "samebits", "diagnose", "--json"]
RANKS, SILENT = 512, 37
TIMEOUT = (
    "[rank{0}]:[E309 12:00:00.100000000 ProcessGroupNCCL.cpp:632] [Rank {0}] Watchdog caught collective operation "
    "timeout: WorkNCCL(SeqNum=77, OpType=ALLREDUCE, NumelIn=4096, NumelOut=4096, Timeout(ms)=600000) ran for 600021\n"
)
LINES = {
    "Steps, NCCL's news and warnings": [
        "[rank{r}]: 2026-03-09 11:{m:02}:07,120 INFO step {n}/900000 | loss {x:.4f} | lr 3.0e-04 | {n} tokens/s\n",
        "node-{m}:{n}:{n} [3] NCCL INFO Channel 0{m}/0 : {r}[3] -> {r}[4] via P2P/CUMEM\n",
        "[rank{r}]:[W309 11:{m:02}:07.{n} reducer.cpp:1400] Warning: Grad strides do not match bucket view strides\n",
    ],
    "Progress bars in colour": [
        "\r\x1b[32mEpoch 3\x1b[0m: {m}%|████▍     | {n}/900000 [01:{m:02}<09:12, loss={x:.3f}]"
    ],
    "A kernel log flooded with XIDs": [
        "[Mon Mar  9 09:00:{m:02} 2026] NVRM: Xid (PCI:0000:3b:00): 13, pid={n}, Graphics Exception: ESR 0x{n:x}\n"
    ],
}


def write_log(path, forms, megabytes):
    chance = random.Random(0)
    values = (
        {"r": chance.randrange(RANKS), "m": chance.randrange(60), "n": n, "x": chance.random()} for n in range(10**5)
    )
    block = "".join(chance.choice(forms).format(**fields) for fields in values).encode()
    with open(path, "wb") as file:
        file.writelines([block] * (megabytes * 10**6 // len(block) + 1))
        file.write(("\n" + "".join(TIMEOUT.format(rank) for rank in range(RANKS) if rank != SILENT)).encode())
    return path.stat().st_size / 1e6


def write_patterns(folder):
    catalogue = load_catalogue()
    cues = [cue for reader in (KernelReader, SmiReader, JobReader) for cue in reader("", catalogue).cues]
    patterns = [re.sub(r"\(\?(?:P<\w+>|:)", "(", cue.pattern) for cue in cues]
    (folder / "for-rg").write_text("\n".join(patterns))

    def as_posix(match):
        if match[0][0] != "[":
            return "[0-9]" if match[0] == r"\d" else match[0]
        return match[0].replace(r"\d", "0-9").replace(r"\w", "[:alnum:]_").replace(r"\n", "")

    (folder / "for-grep").write_text("\n".join(re.sub(r"\\.|\[(?:\\.|[^]])+\]", as_posix, text) for text in patterns))
    return len(patterns)


def run(command, peaks=None, cores=1):
    chosen = sorted(os.sched_getaffinity(0))[:cores]
    began, environment = time.perf_counter(), os.environ | {"LC_ALL": "C"}
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, env=environment, preexec_fn=lambda: os.sched_setaffinity(0, chosen)
    ) as process:
        printed = process.stdout.read()
        usage = os.wait4(process.pid, 0)[2]
    if peaks is None:
        assert int(printed) >= RANKS - 1
    else:
        assert json.loads(printed)["findings"][0]["ranks"] == [SILENT]
        peaks.append(usage.ru_maxrss / 1024)
    return time.perf_counter() - began


def logs(folder, megabytes):
    path = folder / "log"
    print(f"{write_patterns(folder)} patterns")
    for label, forms in LINES.items():
        size, peaks = write_log(path, forms, megabytes), []
        contenders = {"samebits": lambda peaks=peaks: run([*DIAGNOSE, path], peaks)}
        contenders["grep -E"] = lambda: run(["grep", "-acEf", folder / "for-grep", path])
        if shutil.which("rg"):
            contenders["ripgrep"] = lambda: run(["rg", "-ac", "--no-unicode", "-f", folder / "for-rg", path])
        seconds = take_turns(contenders, 3, warm_up=0)
        ours = seconds.pop("samebits")
        row(f"{label}, {size:.0f} MB", f"{size / statistics.median(ours):.0f} MB/s", "at least 100")
        row("  memory", f"{max(peaks):.0f} MiB", "under 200")
        for name, theirs in seconds.items():
            row(f"  speed beside {name}, at {size / statistics.median(theirs):.0f} MB/s", ratio(theirs, ours))


def log_for_each_rank(folder, lines=2000):
    (folder := folder / "ranks").mkdir()
    step = LINES["Steps, NCCL's news and warnings"][0]
    for rank in range(RANKS):
        steps = "".join(step.format(r=rank, m=n % 60, n=n, x=1.5) for n in range(lines))
        (folder / f"{rank}.log").write_text(steps + TIMEOUT.format(rank) * (rank != SILENT))
    size = sum(path.stat().st_size for path in folder.iterdir()) / 1e6
    seconds = statistics.median(run([*DIAGNOSE, folder], []) for _ in range(3))
    row(f"A log for each of {RANKS} ranks, {size:.0f} MB in all", f"{size / seconds:.0f} MB/s", "at least 100")


def entry(number, frames):
    return {
        "frames": list(frames),
        "record_id": number,
        "pg_id": 0,
        "process_group": ("0", "default_pg"),
        "collective_seq_id": number,
        "p2p_seq_id": 0,
        "op_id": number,
        "profiling_name": "nccl:all_reduce",
        "time_created_ns": 1_773_057_600 * 10**9 + number,
        **{name: [[number, 4096]] for name in ("input_sizes", "output_sizes")},
        **{name: ["Float"] for name in ("input_dtypes", "output_dtypes")},
        **dict.fromkeys(("time_discovered_started_ns", "time_discovered_completed_ns")),
        "state": "scheduled",
        "retired": True,
        "timeout_ms": 600_000,
        "is_p2p": False,
    }


def dumps(folder, ranks=1024, entries=2000):
    """Each buffer is full, at PyTorch's default size, and each entry has a stack of 12 frames."""
    frames = [{"name": "forward", "filename": "/home/ada/train.py", "line": line} for line in range(12)]
    done = [entry(number, frames) for number in range(1, entries)]
    whole = {"version": "2.10", "pg_config": {"0": {"name": "0", "desc": "", "ranks": str(list(range(ranks)))}}}
    waiting = pickle.dumps(whole | {"entries": [*done, entry(entries, frames) | {"retired": False}]}, 2)
    (folder := folder / "dumps").mkdir()
    for rank in range(ranks):
        (folder / f"trace_{rank}").write_bytes(
            pickle.dumps(whole | {"entries": done}, 2) if rank == SILENT else waiting
        )
    peaks, load = (
        [],
        "import gc, pickle, sys; gc.disable(); print(sum(len(pickle.load(open(p, 'rb'))) for p in sys.argv[1:]))",
    )
    contenders = {cores: lambda cores=cores: run([*DIAGNOSE, folder], peaks, cores) for cores in (1, 2)}
    contenders["pickle"] = lambda: run([sys.executable, "-c", load, *folder.iterdir()])
    seconds = take_turns(contenders, 3, warm_up=0)
    label = f"The dumps of {ranks} ranks, {ranks * len(waiting) / 1e6:.0f} MB"
    for cores in (2, 1):
        row(f"{label}, on {cores} of the cores", f"{statistics.median(seconds[cores]):.1f} s", "at most 10")
    row("  time on one core, beside only unpickling them", ratio(seconds[1], seconds["pickle"]))
    row("  memory of the largest process", f"{max(peaks):.0f} MiB", "under 200")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        logs(Path(scratch), int(sys.argv[1]) if len(sys.argv) > 1 else 1000)
        log_for_each_rank(Path(scratch))
        dumps(Path(scratch))
