"""Logs, dumps, metrics, events and signatures, through `diagnose`."""

import bz2
import contextlib
import gzip
import json
import lzma
import pickle
import re
import socketserver
import threading
from pathlib import Path

import incidents as made
import pytest
from fuzz import campaign, mutations
from fuzz.campaign import SAMPLES, shown

from samebits.diagnose.catalogue import load_catalogue
from samebits.diagnose.metrics.prometheus import Asking, fetch_metrics
from samebits.diagnose.metrics.series import METRICS, Metrics
from samebits.model.errors import UsageError
from samebits.model.findings import Finding
from samebits.watch.kernel_log import dated, recent_faults, with_its_cause

parse_pattern = (getattr(re, "_parser", None) or __import__("sre_parse")).parse
CLASSES = {"DIGIT": "0123456789", "SPACE": " ", "WORD": "ab_19"}
PREFIXES = ["", "", "", "[rank1]: ", "3: ", "node-1: ", "2026-03-09T12:00:00.5+01:00 ", "[ 81.400000] "]
PREFIXES += ["Mar  9 12:00:00 node-1 kernel: ", "E0309 12:00:00.5 ", "[Mon Mar  9 12:00:00 2026] "]
SMI = """\
==============NVSMI LOG==============
Timestamp                                 : Mon Mar  9 12:00:00 2026
Attached GPUs                             : 2
GPU 00000000:18:00.0
    ECC Errors
        Volatile
            DRAM Uncorrectable            : 2
|   3  NVIDIA H100          On  | 00000000:48:00.0 Off |                    1 |
"""
LOGS = [
    made.nccl_places(4) + made.steps() + made.raised(made.NO_MEMORY, 1) + made.torchrun_ends(1, 1),
    made.steps() + made.timed_out([0, 1, 3]) + made.raised(made.NCCL_LOST, 0) + made.torchrun_ends(0, -6),
    made.steps() + made.raised(made.GLOO_LOST) + "JobID|State|ExitCode\n7|FAILED|1:0\n" + made.steps(11, 20),
    made.journal("node-0", (-5, made.xid(79, 1)), (7200, made.xid(48, pid=1001))),
    made.dmesg((0, made.xid(94)), (1, "Out of memory: Killed process 1001 (python)")),
    f"[  100.000000] audit: type=1400 audit({made.NOON:.3f}:7): a\n3,912,8123400000,-;{made.xid(79)}\n",
    SMI,
]


def matching(rng, parts):
    """A text that a parsed pattern matches, with its repeats at their extremes."""
    text = ""
    for kind, what in ((kind.name, what) for kind, what in parts):
        if kind == "LITERAL":
            text += chr(what)
        elif kind in ("ANY", "NOT_LITERAL") or (kind == "IN" and what[0][0].name == "NEGATE"):
            text += rng.choice("ab 19.-")
        elif kind == "IN":
            text += matching(rng, [rng.choice(what)])
        elif kind == "RANGE":
            text += chr(rng.randint(*what))
        elif kind == "CATEGORY":
            text += rng.choice(CLASSES.get(what.name.removeprefix("CATEGORY_"), "ab19:-."))
        elif kind in ("BRANCH", "SUBPATTERN"):
            text += matching(rng, rng.choice(what[1]) if kind == "BRANCH" else what[-1])
        elif kind.endswith("_REPEAT"):
            times = min(what[0] + rng.choice([0, 0, 0, 0, 1, 1, 1, 2, 2, 25, 400 * (len(what[2]) == 1)]), what[1])
            text += "".join(matching(rng, what[2]) for _ in range(times) if len(text) < 2000)
    return text


def diagnosed(rng, *contents, is_copied=False, **how):
    """Beside a sound log half of the time, since what is read of both is joined."""
    files = {f"given_{number}": data for number, data in enumerate(contents)}
    files |= {"sound": rng.choice(LOGS)} if rng.random() < 0.5 else {}
    shown(made.diagnose(".", **files, **how), is_copied)


def test_logs(tmp_path):
    def harness(rng):
        data = mutations.of_text(rng, "".join(rng.sample(LOGS, rng.choice([1, 1, 2]))).encode())
        if rng.random() < 0.1:
            rows = data.decode(errors="replace").splitlines()
            fields = {"_HOSTNAME": "node-1", "SYSLOG_IDENTIFIER": "kernel", "__REALTIME_TIMESTAMP": "1773057600000000"}
            data = b"\n".join(mutations.as_json(mutations.of_tree(rng, {"MESSAGE": row, **fields})) for row in rows)
        if rng.random() < 0.1:
            data = mutations.of_bytes(rng, rng.choice([bz2.compress, lzma.compress, packed])(data))
        diagnosed(rng, data)

    campaign.run(harness, tmp_path, 20, naming="given")


def test_damage_to_a_packed_log_hides_no_fault(tmp_path):
    log = made.dmesg(*((at, "usb 1-2: probe failed") for at in range(30)), (40, made.xid(79))).encode()

    def harness(rng):
        Path("given").write_bytes(mutations.of_bytes(rng, rng.choice([bz2.compress, lzma.compress, packed])(log)))
        assert made.diagnose(".").verdict != "healthy"

    campaign.run(harness, tmp_path, 20, naming="given")


def test_the_kernel_log_of_a_watched_node(tmp_path):
    failure = Finding("crash", "Rank 1 failed.", ranks=(1,), time=made.NOON, node="node-0")

    def harness(rng):
        record = dated(mutations.of_text(rng, f"3,912,8123400000,-;{made.xid(79)}\n".encode()))
        Path("given").write_bytes(record + mutations.of_text(rng, rng.choice(LOGS[3:6]).encode()))
        with_its_cause(failure, {"node-0": recent_faults("given", load_catalogue())}, 0)

    campaign.run(harness, tmp_path, 20)


def test_the_replies_of_a_server(tmp_path, monkeypatch):
    body = made.saved_query(*made.busy_node(minutes=2)[:1]).encode()
    heads = [b"200 OK", b"200 OK", b"400 Bad Request", b"302 Found\r\nLocation: http://[::1]/login"]

    class Server(socketserver.StreamRequestHandler):
        reply = b""

        def handle(self):
            while self.rfile.readline().strip():
                pass
            with contextlib.suppress(OSError):
                self.wfile.write(Server.reply)

    def harness(rng):
        text = rng.choice([body, body, b'{"status": "error", "error": "no"}'])
        text = mutations.of_json(rng, text) if rng.random() < 0.5 else text
        sized = b"Content-Length: %d\r\n\r\n%s" % (len(text), text)
        chunked = b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n\r\n" % (len(text), text)
        reply = b"HTTP/1.1 " + rng.choice(heads) + b"\r\n" + rng.choice([sized, chunked])
        Server.reply = mutations.of_text(rng, reply[:90]) + reply[90:] if rng.random() < 0.5 else reply
        Path("reply").write_bytes(Server.reply)
        fetch_metrics(url, made.NOON - 600, made.NOON, Asking(), Metrics())

    monkeypatch.setenv("no_proxy", "*")
    with socketserver.TCPServer(("127.0.0.1", 0), Server) as server:
        url = f"http://127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            campaign.run(harness, tmp_path, 30, naming=url)
            for Server.reply in (
                b'HTTP/1.1 400 No\r\n\r\n{"status":' + b"[" * 1900,
                b"HTTP/1.1 300 No\r\nLocation: //[\r\n\r\n",
            ):
                with pytest.raises(UsageError, match="no reason"):
                    fetch_metrics(url, made.NOON - 600, made.NOON, Asking(), Metrics())
        finally:
            server.shutdown()


def packed(data):
    return gzip.compress(data, mtime=0)


def test_lines_that_the_signatures_match(tmp_path):
    patterns = [parse_pattern(signature.pattern) for signature in load_catalogue().signatures]

    def harness(rng):
        rows = rng.choice([*LOGS, ""]).splitlines()
        for pattern in rng.sample(patterns, rng.choice([1, 3, 10])):
            rows.insert(rng.randint(0, len(rows)), rng.choice(PREFIXES) + matching(rng, pattern))
        diagnosed(rng, "\n".join(rows) + "\n")

    campaign.run(harness, tmp_path, 20, naming="given")


def test_dumps_of_the_flight_recorder(tmp_path):
    done = made.entry(0, 8, is_done=True)
    entries = {0: [done, made.entry(0, 9)], 1: [done, made.entry(1, 1, "recv 0<-1")], 2: [done]}
    made.write_dumps(tmp_path / "sound", {0: range(3), 1: [1, 2]}, entries, as_json=True)
    status = {"pg_status": {"0": {"last_enqueued_collective": "9", "last_completed_collective": "8"}}}
    dumps = [json.loads(path.read_bytes()) | status for path in sorted((tmp_path / "sound").iterdir())]

    def harness(rng):
        files, rank = list(map(pickle.dumps, dumps)), rng.randrange(3)
        odd, text = mutations.of_tree(rng, dumps[rank]), json.dumps(dumps[rank]).encode()
        choices = [pickle.dumps(odd), mutations.as_json(odd), mutations.of_text(rng, text)]
        files[rank] = rng.choice([*choices, mutations.of_bytes(rng, files[rank])])
        diagnosed(rng, *files[: rng.choice([3, rank + 1])])

    campaign.run(harness, tmp_path, 8, naming="given")


@pytest.mark.parametrize("form", ["query", "scrape"])
def test_metrics(tmp_path, form):
    def harness(rng):
        more = rng.choice([{}, {"pod": "a"}, {"GPU_I_ID": "1", "GPU_I_PROFILE": "3g.40gb", "xid": "79"}])
        levels = [0, 0, 1, 48, 79, 98, 1980, rng.choice(mutations.FLOATS)]
        every = []
        for name in [METRICS[0], *rng.sample(METRICS, 3)]:
            for index in range(4):
                values = [rng.choice(levels)] * rng.randrange(9) + [rng.choice(levels)] * 9
                series = made.series(name, made.gpu_labels(index, **more), values.__getitem__, minutes=8)
                series["values"] = [[made.NOON + 6 * (time - made.NOON), value] for time, value in series["values"]]
                every.append(series)
        if form == "query":
            diagnosed(rng, mutations.of_json(rng, made.saved_query(*every).encode()))
        else:
            diagnosed(rng, mutations.of_text(rng, made.scrape(*every, with_times=rng.random() < 0.7).encode()))

    campaign.run(harness, tmp_path, 12, naming="given")


def test_the_events_and_the_report_of_a_watch(tmp_path):
    events, report = (
        (SAMPLES / "1" / name).read_bytes() for name in ("watched-job/events.jsonl", "report-of-watch.json")
    )

    def harness(rng):
        data = mutations.of_json_lines(rng, events) if rng.random() < 0.5 else mutations.of_json(rng, report)
        diagnosed(rng, data, is_copied=True)

    campaign.run(harness, tmp_path, 15, naming="given")


def test_the_signatures_of_a_site(tmp_path):
    fields = ["rank", "member", "pid", "status", "signal", "size", "place", "pci", "index", "time", "host", "job"]
    fields += ["number", "op", "elements", "absent", "closed", "spawned", "local", "seconds", "code", "epoch"]
    roles = ["fault", "vague", "timeout", "echo", "outside", "exit", "ended", "hint", "start", "finished", "fact"]

    def harness(rng):
        pattern = rng.choice(["Quota", "NCCL", "Xid", "GPU"])
        pattern += "".join(
            rf".*?(?P<{name}>{rng.choice(['.*', '[0-9]+', '[a-z]+'])})" for name in rng.sample(fields, 3)
        )
        text = f"""
        [[signature]]
        name = "ours"
        pattern = '{pattern}'
        role = "{rng.choice(roles)}"
        log = "{rng.choice(["job", "job", "kernel", "nvidia-smi"])}"
        says = "went over its quota"
        [[xid]]
        codes = [79, 48]
        says = "has gone"
        when = 'pid=[0-9]+'
        """.encode()
        Path("site.toml").write_bytes(mutations.of_text(rng, text) if rng.random() < 0.5 else text)
        diagnosed(rng, rng.choice(LOGS) + "Quota of 12 files reached on node-1 at 12:00:00\n", signatures=["site.toml"])

    campaign.run(harness, tmp_path, 6, naming="site.toml")
