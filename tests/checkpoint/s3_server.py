"""A real S3 server on loopback, behind a proxy that makes chosen requests fail or wait."""

import contextlib
import http.client
import math
import os
import re
import shutil
import socket
import ssl
import struct
import subprocess
import threading
import uuid
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

KEY, SECRET, REGION = "dummy-access-id", "dummy-secret-text", "us-east-1"
PATIENCE_SECONDS = 60
INSTALLED = Path(__file__).parents[2] / ".venv" / "s3" / "bin"


def answer(status, code=None):
    """In place of the server's: an S3 error, or without `code`, a gateway's page."""
    body = f"<Error><Code>{code}</Code><Message>Injected</Message></Error>" if code else "<html><p>Gateway</p></html>"
    return lambda request: request.reply(status, {}, body.encode())


def reset(request):
    request.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    os.close(request.connection.detach())  # the server's own way would first end the stream politely
    request.close_connection = True


def lose_answer(request):
    request.forward()
    reset(request)


def cut_answer(request):
    status, headers, body = request.forward()
    request.reply(status, {**headers, "Content-Length": len(body)}, body[: len(body) // 2])
    request.close_connection = True


def flip_answer(request):
    status, headers, body = request.forward()
    request.reply(status, headers, flipped(body))


def flip_upload(request):
    request.body = flipped(request.body)
    pass_on(request)


def pass_on(request):
    request.reply(*request.forward())


def flipped(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


class Hold:
    """Keeps requests waiting until `release`."""

    def __init__(self):
        self._arrivals, self._released = threading.Semaphore(0), threading.Event()

    def __call__(self, request):
        self._arrivals.release()
        self._released.wait()
        pass_on(request)

    def wait_for(self, requests=1):
        assert all(self._arrivals.acquire(timeout=PATIENCE_SECONDS) for _ in range(requests))

    def release(self):
        self._released.set()


@dataclass
class Rule:
    fault: object
    pattern: str
    times: float
    hits: int = 0


class _Request(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self):
        if tls := self.server.bucket.tls:
            self.request = tls.wrap_socket(self.request, server_side=True, do_handshake_on_connect=False)
        super().setup()

    def finish(self):
        super().finish()
        self.request.close()

    def serve(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.bucket.fault_for(f"{self.command} {self.path}")(self)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    def forward(self):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.upstream)) as upstream:
            upstream.request(self.command, self.path, self.body, dict(self.headers))  # the Host header is signed
            response = upstream.getresponse()
            headers = {name: value for name, value in response.getheaders() if name != "Transfer-Encoding"}
            return response.status, headers, response.read()

    def reply(self, status, headers, body):
        self.send_response_only(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def handle(self):
        with contextlib.suppress(ConnectionError, ssl.SSLError):  # the client gave up
            super().handle()

    def log_message(self, *_):
        pass


class _Proxy(ThreadingHTTPServer):
    request_queue_size = 64


@dataclass
class Bucket:
    """`folder` holds its objects as files. `requests` has a line for each, such as "GET /bucket/key?query"."""

    folder: Path
    port: int
    requests: list = field(default_factory=list)
    rules: list = field(default_factory=list)
    lock: object = field(default_factory=threading.Lock)
    tls: object = None

    @property
    def url(self):
        return f"s3://{self.folder.name}/run"

    @property
    def options(self):
        endpoint = f"{'https' if self.tls else 'http'}://127.0.0.1:{self.port}"
        return {"key": KEY, "secret": SECRET, "endpoint_url": endpoint, "client_kwargs": {"region_name": REGION}}

    def secure(self, folder):
        """From now on the proxy speaks TLS. Returns the path of its certificate."""
        if not shutil.which("openssl"):
            pytest.skip("needs openssl")
        key, certificate = folder / "key.pem", folder / "certificate.pem"
        request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
        subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.tls.load_cert_chain(certificate, key)
        return str(certificate)

    def inject(self, fault, pattern="", times=math.inf):
        """Into the next requests in whose line `pattern` is found. The first rule that fits wins."""
        self.rules.append(Rule(fault, pattern, times))
        return self.rules[-1]

    def hold(self, pattern="", times=math.inf):
        return self.inject(Hold(), pattern, times).fault

    def heal(self):
        rules, self.rules = self.rules, []
        for rule in rules:
            if isinstance(rule.fault, Hold):
                rule.fault.release()

    def count(self, pattern=""):
        return sum(bool(re.search(pattern, line)) for line in self.requests)

    def fault_for(self, line):
        with self.lock:
            self.requests.append(line)
            for rule in self.rules:
                if rule.hits < rule.times and re.search(rule.pattern, line):
                    rule.hits += 1
                    return rule.fault
        return pass_on


def _find_rclone():
    for program in filter(None, [shutil.which("rclone", path=INSTALLED), shutil.which("rclone")]):
        if "--auth-key" in subprocess.run([program, "serve", "s3", "--help"], capture_output=True, text=True).stdout:
            return program
    pytest.skip("needs an rclone that has `serve s3`: micromamba create -y -p .venv/s3 -c conda-forge rclone")


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    """The folder whose subfolders are the buckets, and the port."""
    program, root = _find_rclone(), tmp_path_factory.mktemp("s3")
    command = [program, "serve", "s3", root, "--addr", "127.0.0.1:0", "--auth-key", f"{KEY},{SECRET}"]
    # Tests change the files behind its back. This is less than any request takes, and with 0s it would spin.
    command += ["--config", os.devnull, "--dir-cache-time", "500us"]
    command += ["--etag-hash", ""]  # or it reads the whole file for each range
    with subprocess.Popen(command, env={"HOME": str(root)}, stderr=subprocess.PIPE, text=True) as server:
        try:
            started = next(
                filter(None, (re.search(r"http://127\.0\.0\.1:(\d+)", line) for line in server.stderr)), None
            )
            assert started, "rclone did not start"
            reader = threading.Thread(target=server.stderr.read, daemon=True)  # or a full pipe would stop it
            reader.start()
            yield root, int(started[1])
        finally:
            server.kill()
        reader.join()


@pytest.fixture
def bucket(s3_server, monkeypatch):
    """An empty one. The environment leads to it, and nowhere else."""
    root, upstream = s3_server
    with _Proxy(("127.0.0.1", 0), _Request) as proxy:
        proxy.upstream, proxy.bucket = upstream, Bucket(root / f"b{uuid.uuid4().hex[:12]}", proxy.server_port)
        proxy.bucket.folder.mkdir()
        for name in list(os.environ):
            if name.startswith(("AWS_", "FSSPEC_")) or name.lower().endswith("_proxy"):
                monkeypatch.delenv(name)
        for name, value in _environment(proxy.bucket.options["endpoint_url"]).items():
            monkeypatch.setenv(name, value)
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        yield proxy.bucket
        proxy.bucket.heal()
        proxy.shutdown()
    shutil.rmtree(proxy.bucket.folder, ignore_errors=True)


def _environment(endpoint):
    return {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": REGION,
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }
