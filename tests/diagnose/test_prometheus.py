import contextlib
import http.server
import json
import shutil
import socket
import struct
import subprocess
import sys
import threading
import time
import urllib.request
from pathlib import Path

import pytest
from command_line import samebits, wait_until
from incidents import busy_node, gpu_labels, saved_query, scrape, series, steps

PROGRAM = shutil.which("prometheus") or shutil.which("prometheus", path=Path(sys.prefix, "prometheus", "bin"))
ODD_HOST = 'a"b\\c{d}'


def varint(number):
    return bytes([number & 127 | 128]) + varint(number >> 7) if number > 127 else bytes([number])


def field(number, data):
    return bytes([number << 3 | 2]) + varint(len(data)) + data


def remote_write(every):
    """A WriteRequest of Prometheus's protocol, as one literal of Snappy."""
    body = b""
    for one in every:
        labels = (
            field(1, field(1, name.encode()) + field(2, text.encode())) for name, text in sorted(one["metric"].items())
        )
        samples = (
            field(2, b"\x09" + struct.pack("<d", float(v)) + b"\x10" + varint(int(t * 1000))) for t, v in one["values"]
        )
        body += field(1, b"".join([*labels, *samples]))
    return varint(len(body)) + b"\xfc" + struct.pack("<I", len(body) - 1) + body


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    if PROGRAM is None:
        pytest.skip("there is no prometheus")
    folder, how = tmp_path_factory.mktemp("prometheus"), {"minutes": 50, "end": time.time()}
    (folder / "prometheus.yml").write_text("")
    every = [
        *busy_node("node-1", without=[("XID_ERRORS", 2)], **how),
        series("XID_ERRORS", gpu_labels(2), lambda minute: 79 * (minute >= 45), **how),
        *busy_node(ODD_HOST, **how),
        series("GPU_UTIL_RATIO", gpu_labels(0, "node-3", pod="notebook-0"), 0, **how),  # its name from DCGM 4.6 on
    ]
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = f"127.0.0.1:{unused.getsockname()[1]}"
    url, options = f"http://{address}", [f"--web.listen-address={address}", "--web.enable-remote-write-receiver"]
    with open(folder / "log", "w") as log, subprocess.Popen([PROGRAM, *options], cwd=folder, stderr=log) as server:
        try:
            wait_until(lambda: server.poll() is not None or "ready to receive" in (folder / "log").read_text())
            headers = {"Content-Type": "application/x-protobuf", "Content-Encoding": "snappy"}
            urllib.request.urlopen(urllib.request.Request(f"{url}/api/v1/write", remote_write(every), headers)).close()
            yield url
        finally:
            server.kill()


def ask(folder, *arguments, **variables):
    result = samebits(folder, "diagnose", "--json", *arguments, **variables)
    return result.returncode, json.loads(result.stdout) if result.stdout else result.stderr


def test_a_real_prometheus(tmp_path, prometheus):
    status, report = ask(tmp_path, f"{prometheus}/query?g0.expr=up")
    fault, idle = report["findings"]
    assert (status, fault["summary"], fault["xids"]) == (1, "GPU 2 of node-1 fell off the bus.", [79])
    assert (idle["action"], idle["node"]) == ("reclaim", "node-3") and 0.8 <= idle["gpu_hours"] <= 0.85
    assert ask(tmp_path, prometheus, "--until=10m", "--idle-minutes=45")[1]["verdict"] == "healthy"
    assert ask(tmp_path, prometheus, f"--label=Hostname={ODD_HOST}")[1]["verdict"] == "healthy"
    status, report = ask(tmp_path, prometheus, "--since=3d", "--until=2d")
    assert status == 3 and "gave an empty reply" in report["findings"][0]["summary"]
    status, message = ask(tmp_path, f"{prometheus}/elsewhere")
    assert status == 2 and "answered 404" in message


@contextlib.contextmanager
def server(reply):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.headers.get("Authorization"))
            status, headers, body = reply(self)
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            with contextlib.suppress(OSError):
                self.wfile.writelines(body)

        def log_message(self, *_):
            pass

    asked = []
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{running.server_port}", asked
        finally:
            running.shutdown()


def trickle():
    while True:
        time.sleep(0.05)
        yield b" "


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ((200, {}, trickle()), "is too slow"),
        (
            (503, {}, [b'{"status":"error","error":"too many \\u001b[2J queries"}']),
            "503 Service Unavailable: too many ?",
        ),
        ((401, {}, []), "wants a token"),
        ((302, {"Location": "/login"}, []), "/login is the right address"),
        ((200, {"Transfer-Encoding": "chunked"}, [b"-" + b"f" * 20 + b"\r\n"]), "cannot ask"),
        ((400, {"Transfer-Encoding": "chunked"}, [b"-" + b"f" * 20 + b"\r\n"]), "400 Bad Request: no reason"),
        ((200, {}, []), "gave an empty reply"),
        ((200, {}, [b"<html>Sign in</html>"]), "is no answer of Prometheus"),
    ],
)
def test_a_bad_reply_is_reported_as_that(tmp_path, reply, message):
    with server(lambda _: reply) as (url, asked):
        status, said = ask(tmp_path, url.replace("//", "//ada:secret@"), f"--timeout={1 if 'slow' in message else 60}")
    assert status == 2 and message in said and "secret" not in said and len(asked) == 1


def test_a_failing_prometheus_leaves_the_other_evidence_and_is_never_healthy(tmp_path):
    (tmp_path / "log").write_text(steps() + "Training complete\n")
    with server(lambda _: (500, {}, [])) as (url, _):
        status, report = ask(tmp_path, "log", url)
    assert status == 3 and "answered 500" in report["findings"][0]["summary"]


def test_the_token_is_sent_and_an_exporter_can_be_read(tmp_path):
    (tmp_path / "token").write_text("\ufeffopen-sesame\r\n")

    def reply(request):
        return 200, {}, [(scrape(*busy_node()) if request.path == "/metrics" else saved_query()).encode()]

    with server(reply) as (url, asked):
        assert ask(tmp_path, url, "--token-file=token")[0] == 3
        assert ask(tmp_path, f"{url}/metrics", SAMEBITS_PROMETHEUS_TOKEN="open-sesame")[0] == 0
    assert set(asked) == {"Bearer open-sesame"}


def test_a_port_out_of_range_is_refused(tmp_path):
    result = samebits(tmp_path, "diagnose", "http://127.0.0.1:99999")
    assert result.returncode == 2 and "port over 65535" in result.stderr
