"""Writes logs, dumps and metrics in the forms of the real tools, and diagnoses them."""

import json
import pickle
from datetime import datetime
from pathlib import Path

from samebits.diagnose.answer import answer
from samebits.diagnose.catalogue import load_catalogue
from samebits.diagnose.gathering import Request, gather

NOON = datetime(2026, 3, 9, 12).timestamp()
NCCL_LOST = "torch.distributed.DistBackendError: NCCL error in: NCCLUtils.hpp:275, remote process exited or there was a network error"  # noqa: E501
GLOO_LOST = "RuntimeError: [../third_party/gloo/gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.2]:41"
NO_MEMORY = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 3.00 GiB. GPU 1 has a total capacity of 79 GiB"
)


def diagnose(folder, *, signatures=(), **files):
    """Each keyword is a file, whose name says nothing of its kind."""
    for name, content in files.items():
        Path(folder, name).write_bytes(content if isinstance(content, bytes) else content.encode())
    sources = [str(Path(folder, name)) for name in files] or [str(folder)]
    return answer(gather(sources, Request(load_catalogue(signatures))))


def blame(report):
    return [(finding.cause, finding.ranks and list(finding.ranks), finding.action) for finding in report.findings]


def cited(finding):
    return [(Path(place.file).name, place.line) for place in finding.locations if place.is_evidence]


def clock(seconds, form):
    return datetime.fromtimestamp(NOON + seconds).strftime(form)


def steps(first=1, last=10):
    return "".join(f"step {n}/1000 loss {3 / n:.4f} lr 3e-4\n" for n in range(first, last + 1))


def raised(error, rank=None, line=41, outermost="<module>"):
    rows = [
        "Traceback (most recent call last):",
        f'  File "/home/ada/train.py", line 90, in {outermost}',
        "    main()",
        f'  File "/home/ada/train.py", line {line}, in main',
        "    loss = model(batch)",
        '  File "/opt/venv/lib/python3.11/site-packages/torch/nn/modules/module.py", line 1751, in _call_impl',
        "    return forward_call(*args, **kwargs)",
        error,
    ]
    return "".join(f"{'' if rank is None else f'[rank{rank}]: '}{row}\n" for row in rows)


def timed_out(ranks, at=0, number=77, op="ALLREDUCE", elements=4096, seconds=600):
    return "".join(
        f"[rank{rank}]:[E{clock(at, '%-m%d %H:%M:%S')}.100000000 ProcessGroupNCCL.cpp:632] [Rank {rank}] "
        f"Watchdog caught collective operation timeout: WorkNCCL(SeqNum={number}, OpType={op}, NumelIn={elements}, "
        f"NumelOut={elements}, Timeout(ms)={seconds}000) ran for {seconds}021 milliseconds before timing out.\n"
        for rank in ranks
    )


def torchrun_ends(rank, status, size=4, host="node-1", at=0):
    """On the node that has `rank`, of `size` ranks."""
    stamp = f"{clock(at, '%m%d %H:%M:%S')}.500000 900 torch/distributed/elastic/multiprocessing/api.py:874]"
    first, pid = rank - rank % size, 1000 + rank
    others = [1000 + other for other in range(first, first + size) if other != rank]
    return "".join(f"W{stamp} Sending process {other} closing signal SIGTERM\n" for other in others) + (
        f"E{stamp} failed (exitcode: {status}) local_rank: {rank % size} (pid: {pid}) of binary: /usr/bin/python\n"
        "Traceback (most recent call last):\n"
        '  File "/opt/venv/bin/torchrun", line 8, in <module>\n'
        "    sys.exit(main())\n"
        "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: \n"
        "Root Cause (first observed failure):\n[0]:\n"
        f"  time      : {clock(at, '%Y-%m-%d_%H:%M:%S')}\n  host      : {host}\n"
        f"  rank      : {rank} (local_rank: {rank % size})\n  exitcode  : {status} (pid: {pid})\n"
    )


def address(index):
    return f"0000:{0x18 + 0x10 * index:02x}:00"


def nccl_places(size, per_node=8):
    return "".join(
        f"node-{rank // per_node}:{1000 + rank}:1 [{rank % per_node}] NCCL INFO comm 0x5a rank {rank} nranks {size} "
        f"cudaDev {rank % per_node} nvmlDev {rank % per_node} "
        f"busId {0x18 + 0x10 * (rank % per_node):x}000 - Init COMPLETE\n"
        for rank in range(size)
    )


def journal(host, *messages):
    """Each message has its seconds after noon."""
    rows = [(-9000, "eth0: renamed from veth1"), *messages]
    return "".join(f"{clock(at, '%b %d %H:%M:%S')} {host} kernel: {text}\n" for at, text in rows)


def dmesg(*messages):
    rows = [(-9000, "eth0: renamed from veth1"), *messages]
    return "".join(f"[{clock(at, '%a %b %e %H:%M:%S %Y')}] {text}\n" for at, text in rows)


def xid(code, index=5, details="", pid="'<unknown>'"):
    return f"NVRM: Xid (PCI:{address(index)}): {code}, pid={pid}, name=python, {details}"


def entry(group, number, op="all_reduce", is_done=False, size=8, backend="nccl"):
    is_between_two = op.startswith(("send", "recv"))
    return {
        "frames": [{"name": "main", "filename": "/home/ada/train.py", "line": 41}],
        "pg_id": int(group),
        "process_group": (str(group), "undefined"),
        "collective_seq_id": 0 if is_between_two else number,
        "p2p_seq_id": number * is_between_two,
        "profiling_name": f"{backend}:{op}",
        "time_created_ns": int((NOON - 600) * 1e9),
        "input_sizes": [[size]],
        "input_dtypes": ["Float"],
        "state": "scheduled",
        "retired": is_done,
        "is_p2p": is_between_two,
    }


def write_dumps(folder, groups, entries, as_json=False):
    """`groups` has the ranks of each group, and `entries` those of each rank that leaves a dump."""
    Path(folder).mkdir(exist_ok=True)
    for rank, own in entries.items():
        config = {
            str(n): {"name": str(n), "desc": "", "ranks": str(list(rs))} for n, rs in groups.items() if rank in rs
        }
        dump = {"version": "2.10", "pg_config": config, "pg_status": {}, "entries": own}
        data = json.dumps(dump).encode() if as_json else pickle.dumps(dump, 2)
        Path(folder, f"trace_{rank}").write_bytes(data)


def gpu_labels(index, host="node-1", **more):
    labels = {"gpu": str(index), "UUID": f"GPU-{host}-{index}", "pci_bus_id": f"0000{address(index).upper()}.0"}
    return labels | {"modelName": "NVIDIA H100", "Hostname": host} | more


def series(name, labels, value, minutes=60, end=NOON):
    """A sample a minute. `value` may be a function of the minute, which gives None where there is no sample."""
    values = [(end - 60 * (minutes - n), value(n) if callable(value) else value) for n in range(minutes + 1)]
    metric = {"__name__": name if name.startswith("DCGM") else f"DCGM_FI_DEV_{name}", **labels}
    return {"metric": metric, "values": [[time, str(number)] for time, number in values if number is not None]}


def busy_node(host="node-1", without=(), **how):
    usual = {"GPU_UTIL": 98, "XID_ERRORS": 0, "GPU_TEMP": 62, "SM_CLOCK": 1980}
    pairs = [(name, index) for name in usual for index in range(4) if {(name, index), index}.isdisjoint(without)]
    return [series(name, gpu_labels(index, host), usual[name], **how) for name, index in pairs]


def saved_query(*every):
    return json.dumps({"status": "success", "data": {"resultType": "matrix", "result": list(every)}})


def scrape(*every, with_times=False):
    rows = []
    for one in every:
        labels = dict(one["metric"])
        name = labels.pop("__name__") + "{" + ",".join(f'{key}="{text}"' for key, text in labels.items()) + "}"
        samples = one["values"] if with_times else one["values"][-1:]
        rows += [f"{name} {value}{f' {time * 1000:.0f}' * with_times}\n" for time, value in samples]
    return "".join(rows)
