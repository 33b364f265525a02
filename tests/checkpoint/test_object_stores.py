"""Checkpoints on object stores: the storage itself, then whole saves and restores."""

import functools
import os
import random
import socket
import subprocess
import sys
import textwrap
import traceback
import types
import uuid
from concurrent.futures import ThreadPoolExecutor, wait

import command_line
import pytest
import torch
from checkpoint import s3_server as faults
from checkpoint.s3_server import KEY, PATIENCE_SECONDS, SECRET, answer, bucket, s3_server  # noqa: F401

import samebits
from samebits.checkpoint.stored import driver, remote
from samebits.checkpoint.stored.s3 import S3Store
from samebits.checkpoint.stored.storage import PAGE, open_storage
from samebits.model.errors import UsageError

# ruff: noqa: F811 (the fixtures are imported)

fsspec = pytest.importorskip("fsspec")
pytest.importorskip("s3fs")

ATTEMPTS = 3
PART = 16 * PAGE
DATA = random.Random(0).randbytes(5 * PART + 100)


@pytest.fixture(autouse=True)
def quick_and_small(monkeypatch):
    monkeypatch.setattr(driver, "PAUSE_SECONDS", (0,) * (ATTEMPTS - 1))
    monkeypatch.setattr(remote, "PART_BYTES", PART)


@functools.cache
def shared_session():
    """A new one spends a fifth of a second reading the description of S3."""
    from aiobotocore.session import AioSession

    return AioSession()


@pytest.fixture
def options(bucket):
    return {**bucket.options, "session": shared_session()}


@pytest.fixture
def s3(bucket, options):
    return open_storage(bucket.url, options)


@pytest.fixture
def memory():
    return open_storage(f"memory://{uuid.uuid4().hex}/run")


@pytest.fixture(params=["s3", "memory"])
def storage(request):
    return request.getfixturevalue(request.param)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def read_into(storage, path, size=8 * PART):
    buffer = bytearray(size)
    storage.read_into(path, [(0, memoryview(buffer))])
    return bytes(buffer)


def every_operation(storage):
    return [
        storage.entries,
        lambda: storage.read("file"),
        lambda: read_into(storage, "file", PAGE),
        lambda: storage.write("file", [b"new"]),
        lambda: storage.remove("file"),
    ]


def failure_of(operation):
    with pytest.raises(OSError) as caught:
        operation()
    assert not isinstance(caught.value, FileNotFoundError)
    return caught.value


def run_script(source, *arguments):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", textwrap.dedent(source), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=2 * PATIENCE_SECONDS)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def test_files_are_written_listed_read_and_removed(storage):
    assert storage.entries() == storage.entries("step") == {}
    storage.write("step/data", [DATA[:7], b"", memoryview(DATA)[7 : 3 * PART], DATA[3 * PART :]])
    storage.write("step/marker", [])
    storage.write("step two/a+b %20", [b"old"])
    storage.write("step two/a+b %20", [b"newer"])
    assert storage.entries() == {"step": None, "step two": None}
    assert storage.entries("step") == {"data": len(DATA), "marker": 0}
    assert storage.entries("step two") == {"a+b %20": 5}
    assert (storage.read("step/data"), storage.read("step/marker")) == (DATA, b"")
    assert storage.mapped("step/data", [(0, PAGE)]) is None
    storage.remove_folder("step")
    for path in ("step/data", "step/marker", "step/marker"):
        storage.remove(path)
    storage.remove_folder("step")
    assert storage.entries("step") == {}
    for read in (storage.read, lambda path: read_into(storage, path)):
        with pytest.raises(FileNotFoundError, match="/run/step/data"):
            read("step/data")


def test_places_are_filled_up_to_the_end_of_the_file(storage):
    storage.write("data", [DATA])
    storage.write("empty", [])
    spans = [(5 * PART, 2 * PAGE), (PAGE, 3 * PART), (0, PAGE), (2 * PAGE, PAGE), (9 * PART, PAGE), (PART, 0)]
    places = [(offset, memoryview(bytearray(b"?" * size))) for offset, size in spans]
    storage.read_into("data", places)
    assert [bytes(view) for _, view in places] == [DATA[at : at + size].ljust(size, b"?") for at, size in spans]
    assert read_into(storage, "empty", PAGE) == bytes(PAGE)


def test_small_neighbours_share_a_request(s3, bucket):
    s3.write("data", [DATA])
    s3.read_into("data", [(page * PAGE, memoryview(bytearray(PAGE))) for page in range(0, 32, 2)])
    assert bucket.count("^GET") == 2


@pytest.mark.slow
def test_listings_are_fresh_and_whole(s3, bucket):
    top = open_storage(f"s3://{bucket.folder.name}/", bucket.options)
    assert top.entries() == s3.entries() == {}
    (bucket.folder / "run").mkdir()
    for number in range(1001):
        (bucket.folder / "run" / str(number)).touch()
    assert s3.entries() == {str(number): 0 for number in range(1001)}
    assert bucket.count("continuation-token") == 1
    assert top.entries() == {"run": None}


def test_parts_grow_to_stay_within_the_limit(s3, bucket, monkeypatch):
    monkeypatch.setattr(remote, "MOST_PARTS", 3)
    s3.write("data", [DATA])
    assert bucket.count("partNumber") == 3
    assert s3.read("data") == DATA


def test_parts_and_ranges_travel_together_and_the_object_appears_whole(s3, bucket):
    with ThreadPoolExecutor(1) as background:
        parts = bucket.hold("partNumber")
        writing = background.submit(s3.write, "data", [DATA])
        parts.wait_for(6)
        assert s3.entries() == {}
        parts.release()
        writing.result()
        ranges = bucket.hold("^GET")
        reading = background.submit(read_into, s3, "data")
        ranges.wait_for(driver.REQUESTS_AT_ONCE)
        ranges.release()
        assert reading.result().startswith(DATA)


@pytest.mark.parametrize(("name", "has_md5"), [("runs", True), ("runs--usw2-az1--x-s3", False)])
def test_only_a_directory_bucket_is_sent_no_md5(monkeypatch, options, name, has_md5):
    calls = []
    monkeypatch.setattr(S3Store, "_call", lambda _, method, **given: calls.append(given) or {"UploadId": "1"})
    storage = open_storage(f"s3://{name}/run", options)
    storage.write("small", [b"abc"])
    storage.write("big", [DATA])
    assert ["ContentMD5" in call for call in calls if "Body" in call] == [has_md5] * 7


EACH_KIND_OF_REQUEST = ["^PUT .*small", r"\?uploads", "partNumber=2", "^POST .*uploadId", "list-type", "^DELETE"]
TRANSIENT = {
    "500": answer(500, "InternalError"),
    "503": answer(503, "SlowDown"),
    "throttled": answer(400, "RequestLimitExceeded"),
    "gateway": answer(502),
    "reset": faults.reset,
    "lost": faults.lose_answer,
}


@pytest.mark.parametrize("fault", ["500", "throttled", "reset", *(slow(fault) for fault in ("503", "gateway", "lost"))])
def test_transient_failures_are_survived_without_the_global_generator(s3, bucket, fault):
    before = random.getstate()
    rules = [bucket.inject(TRANSIENT[fault], kind, 1) for kind in [*EACH_KIND_OF_REQUEST, "^GET .*small", "^GET .*big"]]
    s3.write("small", [b"abc"])
    s3.write("big", [DATA])
    assert s3.entries() == {"small": 3, "big": len(DATA)}
    assert s3.read("small") == b"abc"
    assert read_into(s3, "big").startswith(DATA)
    s3.remove("small")
    assert os.listdir(bucket.folder / "run") == ["big"]
    assert all(rule.hits for rule in rules)
    assert random.getstate() == before


def test_an_upload_whose_end_went_unheard_succeeds(s3, bucket):
    bucket.inject(faults.lose_answer, "^POST .*uploadId", 1)
    s3.write("data", [DATA])
    assert s3.read("data") == DATA


def test_an_upload_that_is_damaged_on_its_way_is_sent_again(s3, bucket):
    for pattern, data in [("^PUT", b"abc"), ("partNumber=2", DATA)]:
        rule = bucket.inject(faults.flip_upload, pattern, 1)
        s3.write("data", [data])
        assert (s3.read("data"), rule.hits) == (data, 1)


def test_it_works_over_tls_with_a_trusted_certificate(bucket, tmp_path):
    certificate = bucket.secure(tmp_path)
    options = {**bucket.options, "session": shared_session()}
    assert "CERTIFICATE_VERIFY_FAILED" in str(failure_of(open_storage(bucket.url, options).entries))
    storage = open_storage(bucket.url, {**options, "client_kwargs": {"verify": certificate}})
    for data in (b"", b"abc", DATA):
        storage.write("data", [data])
        assert storage.read("data") == data


def test_an_answer_that_is_cut_off_is_asked_for_again(s3, bucket):
    s3.write("data", [DATA])
    for read in (s3.entries, lambda: s3.read("data"), lambda: read_into(s3, "data", PART)):
        expected = read()
        rule = bucket.inject(faults.cut_answer, "^GET", 1)
        assert read() == expected
        assert rule.hits == 1
    bucket.inject(faults.cut_answer)
    failure_of(lambda: read_into(s3, "data", PART))


@pytest.mark.slow
def test_a_request_that_hangs_is_made_again(s3, bucket, monkeypatch):
    s3.write("data", [b"abc"])
    monkeypatch.setattr("samebits.checkpoint.stored.s3.DEADLINE_SECONDS", 0.5)
    bucket.hold("^GET", 1)
    assert s3.read("data") == b"abc"
    assert bucket.count("^GET") > 1


LASTING = {
    "outage": (answer(503, "ServiceUnavailable"), ATTEMPTS, "HTTP 503"),
    "denied": (answer(403, "AccessDenied"), 1, "AccessDenied"),
    "gateway": (answer(404), 1, "HTTP 404"),
}


@pytest.mark.parametrize("kind", LASTING)
def test_a_lasting_failure_never_looks_like_absence(s3, bucket, kind):
    fault, attempts, words = LASTING[kind]
    bucket.inject(fault)
    for operation in every_operation(s3):
        bucket.requests.clear()
        message = str(failure_of(operation))
        assert words in message and bucket.url in message
        assert bucket.count() == attempts


def test_a_missing_bucket_never_looks_like_absence(s3, bucket):
    bucket.folder.rmdir()
    for operation in every_operation(s3):
        assert "NoSuchBucket" in str(failure_of(operation))


def test_wrong_credentials_are_refused_at_once(bucket):
    for operation in every_operation(open_storage(bucket.url, {**bucket.options, "secret": "wrong-secret"})):
        assert isinstance(failure_of(operation), PermissionError)
    assert bucket.count() == 5


def test_a_server_that_is_down_is_an_error(bucket):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{not_listening.getsockname()[1]}"
        storage = open_storage(bucket.url, {**bucket.options, "endpoint_url": endpoint})
        assert "Could not connect" in str(failure_of(storage.entries))


def test_a_server_that_is_not_quite_s3_is_an_error(s3, bucket):
    bucket.inject(answer(200), "list-type")
    assert "not an S3 listing" in str(failure_of(s3.entries))
    bucket.inject(lambda request: request.reply(200, {}, DATA))
    assert "range" in str(failure_of(lambda: read_into(s3, "data", PAGE)))


@pytest.mark.parametrize("pattern", ["partNumber=3", "^POST .*uploadId"])
def test_a_failed_upload_is_aborted_and_leaves_the_old_object(s3, bucket, pattern):
    s3.write("data", [b"old"])
    bucket.inject(answer(500, "InternalError"), pattern)
    failure_of(lambda: s3.write("data", [DATA]))
    assert bucket.requests[-1].startswith("DELETE") and "uploadId" in bucket.requests[-1]
    assert (s3.entries(), s3.read("data")) == ({"data": 3}, b"old")


def test_messages_hold_no_secrets(s3, bucket):
    def printed(operation):
        return "".join(traceback.format_exception(failure_of(operation)))

    bucket.inject(answer(403, f"{KEY} {SECRET} http://127.0.0.1/?signature={SECRET[::-1]}"))
    assert not any(secret in printed(s3.entries) for secret in (KEY, SECRET, SECRET[::-1]))
    in_url = open_storage(f"s3://user:{SECRET[::-1]}/tail-of-it@bucket/run?token=in-query", bucket.options)
    assert in_url.name_of("file") == "s3://user:***@bucket/run/file"
    assert not any(secret in printed(in_url.entries) for secret in (SECRET[::-1], "tail-of-it", "in-query"))


@pytest.mark.parametrize(
    ("url", "hidden", "advice"),
    [
        ("s3://bucket", "fsspec", "pip install .*s3fs"),
        ("memory://run", "fsspec", "pip install .*fsspec"),
        ("gs://bucket", "gcsfs", "pip install .*gcsfs"),
        ("sftp://127.0.0.1/run", "paramiko", "pip install .*paramiko"),
        ("s4://bucket", "nothing", "knows no s4://"),
        ("simplecache::memory://run", "nothing", "store's own URL"),
    ],
)
def test_a_url_without_a_driver_says_what_to_do(monkeypatch, url, hidden, advice):
    monkeypatch.setitem(sys.modules, hidden, None)
    with pytest.raises(UsageError, match=advice):
        open_storage(url)


def test_botocore_draws_nothing_for_credentials_either(s3):
    """It fetches them with clients of its own, whose retries are not ours to turn off."""
    from botocore import retryhandler, utils
    from botocore.retries import standard

    before = random.getstate()
    retryhandler.delay_exponential("rand", 2, 1)
    standard.ExponentialBackoff().delay_amount(standard.RetryContext(1))
    utils.InstanceMetadataFetcher()._evaluate_expiration({"expiry_time": "2000-01-01T00:00:00Z"})  # makes no request
    assert random.getstate() == before


OTHER_DRIVER = """
import random
from random import uniform
from fsspec.implementations.memory import MemoryFileSystem

class Store(MemoryFileSystem):
    "It has buckets, and jitter."
    protocol, failures = "other", []

    @classmethod
    def _strip_protocol(cls, path):
        return path.removeprefix("other://").strip("/")

    def _open(self, path, *arguments, **keywords):
        file = super()._open(path, *arguments, **keywords)
        random.random(), uniform(0, 1)
        if self.failures:
            file.write(b"half")
            raise self.failures.pop()
        return file
"""


def test_another_driver_gets_the_same_care(monkeypatch):
    module = types.ModuleType("other_driver")
    exec(OTHER_DRIVER, vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    fsspec.register_implementation("other", module.Store, clobber=True)
    name, before = uuid.uuid4().hex, random.getstate()
    storage = open_storage(f"other://{name}/run")
    assert "bucket" in str(failure_of(storage.entries)) and "bucket" in str(failure_of(lambda: storage.read("data")))
    module.Store().pipe_file(f"{name}/unrelated", b"")
    assert storage.entries() == {}
    module.Store.failures += [ConnectionResetError(), TimeoutError()]
    storage.write("data", [DATA])
    module.Store.failures += [ValueError("for good")]
    assert "for good" in str(failure_of(lambda: storage.write("data", [b"new"])))
    assert (storage.entries(), storage.read("data")) == ({"data": len(DATA)}, DATA)
    assert random.getstate() == before


def test_it_works_beside_forks_and_while_python_exits_without_torch(bucket):
    script = """
        import multiprocessing, sys, threading
        from samebits.checkpoint.stored.storage import open_storage

        def at_exit():
            unused.write("last", [bytes(9 << 20)])
            print(unused.entries(), "torch" in sys.modules)

        threading._register_atexit(at_exit)  # first, so that it runs after the pools have shut down
        used, unused = (open_storage(sys.argv[1], {"endpoint_url": sys.argv[2]}) for _ in range(2))
        used.write("first", [b"1"])
        child = multiprocessing.get_context("fork").Process(target=lambda: open_storage(sys.argv[1]).remove("first"))
        child.start()
        child.join()
        assert used.entries() == {}
    """
    by_name = f"http://localhost:{bucket.port}"  # so that it must be looked up
    assert run_script(script, bucket.url, by_name) == f"{{'last': {9 << 20}}} False\n"


@pytest.mark.slow
def test_a_large_file_takes_little_further_memory(bucket):
    script = """
        import sys, zlib
        from samebits.checkpoint.stored.storage import open_storage

        def peak():
            return int(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1]) >> 10

        storage, data = open_storage(sys.argv[1]), bytearray(range(251)) * ((1 << 30) // 251)
        storage.entries()
        before, expected = peak(), zlib.crc32(data)
        storage.write("data", [memoryview(data)])
        data[::4096] = bytes(len(data[::4096]))
        storage.read_into("data", [(0, memoryview(data))])
        assert zlib.crc32(data) == expected
        print(peak() - before)
    """
    assert int(run_script(script, bucket.url)) < 256  # MiB


class Job:
    """Its data comes from the global generators, as a real job's may."""

    def __init__(self, url, options, seed=0):
        random.seed(seed)
        torch.manual_seed(seed)
        self.model = torch.nn.Linear(128, 128)
        self.optimizer = torch.optim.Adam(self.model.parameters())
        state = {"model": self.model, "optimizer": self.optimizer}
        self.checkpoints = samebits.Checkpointer(url, state, storage_options=options, keep=3)

    def train(self):
        self.optimizer.zero_grad()
        self.model(torch.randn(128) * random.random()).square().sum().backward()
        self.optimizer.step()
        return self.bits()

    def save(self, *steps):
        for step in steps:
            bits = self.train()
            self.checkpoints.save(step)
        self.checkpoints.wait()
        return bits

    def bits(self):
        return samebits.fingerprint([self.model.state_dict(), self.optimizer.state_dict()["state"]])


@pytest.fixture
def start_job(bucket, options):
    jobs = []

    def start(seed=0, url=bucket.url):
        jobs.append(Job(url, options, seed))
        return jobs[-1]

    yield start
    bucket.heal()
    for job in jobs:
        job.checkpoints.close()


def largest_file(bucket, step):
    return max((bucket.folder / "run" / f"step-{step:08}").iterdir(), key=lambda path: path.stat().st_size)


def test_a_job_resumes_exactly_and_three_checkpoints_stay(start_job, s3):
    job = start_job()
    assert job.checkpoints.restore() == 0
    saved, following = job.save(1, 2, 3, 4), job.train()
    assert sorted(s3.entries()) == ["step-00000002", "step-00000003", "step-00000004"]
    resumed = start_job(seed=1)
    assert resumed.checkpoints.restore() == 4
    assert (resumed.bits(), resumed.train()) == (saved, following)


def test_a_job_resumes_through_another_driver():
    url = f"memory://{uuid.uuid4().hex}"
    job = Job(url, {})
    with job.checkpoints:
        saved = job.save(1, 2, 3, 4)
    resumed = Job(url, {}, seed=1)
    with resumed.checkpoints:
        assert (resumed.checkpoints.restore(), resumed.bits()) == (4, saved)
    assert len(open_storage(url).entries()) == 3


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_stock_dcp_opens_a_checkpoint(start_job, bucket):
    from torch.distributed import checkpoint as dcp

    job = start_job()
    job.save(1)
    state = {"model": torch.nn.Linear(128, 128).state_dict()}
    dcp.load(state, checkpoint_id=f"{bucket.url}/step-00000001")
    assert samebits.fingerprint(state["model"]) == samebits.fingerprint(job.model.state_dict())


@pytest.mark.slow
def test_transient_failures_change_no_bit_of_a_job(start_job, bucket):
    undisturbed = start_job()
    expected = [undisturbed.train() for _ in range(3)]
    job = start_job()
    rules = [bucket.inject(answer(500, "InternalError"), kind, 1) for kind in ["^PUT", *EACH_KIND_OF_REQUEST[1:]]]
    rules += [bucket.inject(faults.reset, "partNumber=1", 1)]
    assert [job.save(1), job.save(2)] == expected[:2]
    rules += [bucket.inject(faults.cut_answer, r"^GET [^?]*$", 2), bucket.inject(answer(503), "list-type", 2)]
    resumed = start_job(seed=1)
    assert (resumed.checkpoints.restore(), resumed.train()) == (2, expected[2])
    assert all(rule.hits for rule in rules)


@pytest.mark.parametrize("pattern", ["partNumber", slow("^PUT .*json"), slow("^DELETE"), slow("")])
def test_a_lasting_failure_reaches_the_loop_and_spares_the_last_checkpoint(start_job, bucket, pattern):
    job = start_job()
    saved = job.save(1)
    bucket.inject(answer(500, "InternalError"), pattern)
    with pytest.raises(samebits.CheckpointError, match="HTTP 500"):
        job.save(2)
    bucket.heal()
    resumed = start_job(seed=1)
    assert (resumed.checkpoints.restore(), resumed.bits()) == (1, saved)


def test_two_saves_return_and_the_third_waits_for_a_slow_store(start_job, bucket):
    job, held = start_job(), bucket.hold("^PUT")
    for step in (1, 2):
        job.train()
        job.checkpoints.save(step)
    held.wait_for()
    with ThreadPoolExecutor(1) as background:
        third = background.submit(job.checkpoints.save, 3)
        has_returned = bool(wait([third], timeout=0.3).done)  # a slow machine can only make this pass
        held.release()
        third.result()
    assert not has_returned
    job.checkpoints.wait()
    assert start_job(seed=1).checkpoints.restore() == 3


@pytest.mark.parametrize("damage", ["flipped", slow("cut"), slow("missing"), slow("flipped as it is read")])
def test_a_damaged_object_falls_back_loudly(start_job, bucket, damage):
    job = start_job()
    saved = job.save(1)
    job.save(2)
    file = largest_file(bucket, 2)
    if damage == "missing":
        file.unlink()
    elif damage == "flipped as it is read":
        bucket.inject(faults.flip_answer, f"^GET .*step-00000002/{file.name}")
    else:
        file.write_bytes(faults.flipped(file.read_bytes()) if damage == "flipped" else file.read_bytes()[:PART])
    resumed = start_job(seed=1)
    with pytest.warns(samebits.CheckpointWarning, match="step-00000002"):
        assert (resumed.checkpoints.restore(), resumed.bits()) == (1, saved)


@pytest.mark.filterwarnings("error::samebits.CheckpointWarning")
def test_an_outage_at_restore_is_neither_a_fresh_start_nor_damage(start_job, bucket):
    start_job().save(1, 2)
    for pattern in ["", "prefix=.*step-00000002", "step-00000002/.*json", f"00002/{largest_file(bucket, 2).name}"]:
        resumed = start_job(seed=1)
        bucket.inject(answer(503, "ServiceUnavailable"), pattern)
        with pytest.raises(samebits.CheckpointError, match="HTTP 503"):
            resumed.checkpoints.restore()
        bucket.heal()
    with pytest.raises(samebits.CheckpointError, match="NoSuchBucket"):
        start_job(url="s3://no-such-bucket/run").checkpoints.restore()


@pytest.mark.slow
def test_verify_tells_sound_from_damaged_from_unreadable(start_job, bucket, tmp_path):
    start_job().save(1, 2)
    assert command_line.samebits(tmp_path, "verify", bucket.url).returncode == 0
    file = largest_file(bucket, 2)
    bucket.inject(answer(403, "AccessDenied"), f"00002/{file.name}")
    refused = command_line.samebits(tmp_path, "verify", bucket.url)
    assert refused.returncode in (2, 3) and "AccessDenied" in refused.stdout + refused.stderr
    bucket.heal()
    file.write_bytes(faults.flipped(file.read_bytes()))
    damaged = command_line.samebits(tmp_path, "verify", bucket.url)
    assert damaged.returncode == 1 and file.name in damaged.stdout


@pytest.mark.slow
def test_a_script_that_never_closes_finishes_its_upload(bucket):
    script = """
        import sys, threading, torch, samebits

        model = torch.nn.Linear(2048, 2048)
        checkpoints = samebits.Checkpointer(sys.argv[1], {"model": model})
        checkpoints.save(1)
        for _ in torch.utils.data.DataLoader(range(2), num_workers=1):
            pass
        threading._register_atexit(print, samebits.fingerprint(model.state_dict()), flush=True)
    """
    held, model = bucket.hold("^PUT"), torch.nn.Linear(2048, 2048)
    command = [sys.executable, "-c", textwrap.dedent(script), bucket.url]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        saved = process.stdout.readline().strip()  # it is exiting
        held.release()
    assert process.returncode == 0
    with samebits.Checkpointer(bucket.url, {"model": model}) as checkpoints:
        assert (checkpoints.restore(), str(samebits.fingerprint(model.state_dict()))) == (1, saved)
