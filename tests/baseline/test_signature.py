"""The platform's signature: what it holds, that taking it disturbs nothing, and what is concluded from it."""

import dataclasses
import json
from dataclasses import replace

import pytest
from programs import run_program

from samebits.analysis.baseline import explain_change
from samebits.analysis.compare import differences
from samebits.model.findings import Finding
from samebits.model.platforms import Platform, Program
from samebits.probe.signing.program import arguments_digest

FUSSY = """
import os, random, sys, threading, numpy
random.seed(0); numpy.random.seed(0)
torch.set_num_threads(THREADS)
sys.argv[1:] = ["--api-key", "hunter2-in-the-arguments"]
os.environ["SERVICE_TOKEN"] = "hunter2-in-the-environment"
model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 1))
opt = torch.optim.SGD(model.parameters(), 0.1)
def train():
    for _ in range(3):
        model(torch.randn(2, 4)).float().sum().backward()
        opt.step()
%s
assert torch.get_num_threads() == THREADS and threading.active_count() == 1
"""
IN_MODES = """
class Counting(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert "softmax" not in str(function)
        return function(*args, **kwargs or {})
step = opt.step
def step_on_meta():
    with torch.device("meta"): step()
opt.step = step_on_meta
torch.set_default_dtype(torch.float16)
with torch.autocast("cpu"), Counting():
    train()
"""


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return run_program(tmp_path_factory.mktemp("plain"), FUSSY % "train()", THREADS=1, signs=True).lead


def test_a_record_has_every_op_of_the_battery_and_no_secret(plain):
    ops = plain.platform.signature["cpu"]
    assert {"matmul", "convolution", "reductions", "softmax", "attention", "random numbers"} <= ops.keys()
    assert len(set(ops.values())) == len(ops)
    assert "torch" in plain.platform.versions and plain.platform.threads == 1
    assert "train.py" in plain.platform.program.sources
    with open(plain.path, "rb") as file:
        assert b"hunter2" not in file.read()
    assert '"/' not in json.dumps(dataclasses.asdict(plain.platform))


def test_neither_the_programs_modes_nor_the_battery_reach_the_other(tmp_path, plain):
    signed, unsigned = (run_program(tmp_path, FUSSY % IN_MODES, THREADS=7, signs=signs) for signs in (True, False))
    assert signed.lead.platform.signature == plain.platform.signature
    assert unsigned.lead.platform is None and not differences(signed.trainers, unsigned.trainers)
    assert [step.fingerprints for step in signed.lead.steps] == [step.fingerprints for step in unsigned.lead.steps]


def test_the_program_can_still_fork(tmp_path):
    forking = """
train()
if not (child := os.fork()):
    import signal; signal.alarm(60)
    torch.ones(1 << 20).exp().sum(); os._exit(0)
assert os.waitpid(child, 0)[1] == 0
"""
    without_pool = FUSSY.replace("nn.Dropout(), ", "").replace("nn.Linear(4, 4), ", "")
    assert run_program(tmp_path, without_pool % forking, THREADS=2, signs=True).lead.platform.signature["cpu"]


def test_the_arguments_digest_ignores_secrets_and_places(tmp_path):
    usual = arguments_digest(["--lr", "0.1", "--out_dir=runs/a", "--token", "1234", str(tmp_path / "a")])
    assert usual == arguments_digest(["--lr=0.1", "--out_dir", str(tmp_path), "--token=9", str(tmp_path / "b")])
    assert usual != arguments_digest(["--lr", "0.2", "--out_dir=runs/a", "--token", "1234", str(tmp_path / "a")])


BEFORE = Platform(
    versions={"torch": "2.12", "python": "3.11.1"},
    hardware={"CPU": "one"},
    threads=4,
    settings={"precision": "ieee"},
    signature={"cpu": {"matmul": "1", "softmax": "2", "random numbers": "3"}},
    program=Program("train.py", {"train.py": "aa", "net.py": "bb"}, "cc"),
)
EDITED = {"program": replace(BEFORE.program, sources={"train.py": "aa", "net.py": "ff"})}
ROUNDS = {"signature": {"cpu": {"matmul": "9", "softmax": "2", "random numbers": "3"}}}


@pytest.mark.parametrize(
    ("changes", "cause", "words"),
    [
        (EDITED, "code-change", "edits in net.py"),
        ({"program": replace(BEFORE.program, arguments="dd")}, "code-change", "other arguments"),
        ({"program": Program("new.py", {"new.py": "ee"}, "cc")}, "code-change", "new.py in place of train.py"),
        (EDITED | {"hardware": {"CPU": "another"}}, "code-change", "no change in rounding"),
        (EDITED | ROUNDS | {"settings": {"precision": "bf16"}}, "code-change", "edits"),
        (ROUNDS, "platform", "this machine's matmul rounds differently"),
        ({"versions": {"torch": "2.13"}}, "platform", "torch 2.12, then 2.13"),
        ({"threads": 1}, "threads", "4 threads, then 1"),
        (EDITED | ROUNDS, "unknown", "either may be"),
        (EDITED | {"threads": 1}, "unknown", "either may be"),
        ({"hardware": {"CPU": "another"}}, "unknown", "no test op shows it"),
        (ROUNDS | {"battery": 99}, "unknown", "Neither"),
        ({"program": replace(BEFORE.program, sources={"train.py": "aa"})}, "unknown", "Neither"),
        ({}, "unknown", "Neither"),
    ],
)
def test_a_change_is_named_only_if_it_is_the_only_one(changes, cause, words):
    finding = explain_change(BEFORE, replace(BEFORE, **changes), Finding("unknown", "It differs.", step=3))
    assert (finding.cause, finding.step) == (cause, 3) and words in finding.summary


def test_other_input_is_not_blamed_on_rounding_and_no_signature_proves_nothing():
    finding = Finding("unknown", "It differs.")
    assert explain_change(BEFORE, replace(BEFORE, **ROUNDS), finding, input_differs=True).cause == "unknown"
    assert explain_change(None, BEFORE, finding).cause == "unknown"
