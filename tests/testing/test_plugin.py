import dataclasses
import json
import os
import sys
from pathlib import Path

import numpy
import pytest
import torch
import torch._dynamo  # optimizers import it, and pytester would unload it again
from torch import nn
from torch.optim import optimizer as optimizers

import samebits
from samebits.model.errors import FormatError, UnsupportedValueError, UsageError
from samebits.model.platforms import Platform
from samebits.probe import marker
from samebits.testing.baselines import files, places
from samebits.testing.baselines.fixture import Baselines
from samebits.testing.failing import BitsDifferError

pytest_plugins = ["pytester"]

SAMPLE = Path(__file__).parents[1] / "formats" / "1" / "baseline.json"


class Project:
    """Calls a test's body as the plugin would."""

    def __init__(self, folder):
        self.folder = folder

    def run(self, body, *arguments, updates=False, skips=False, **keywords):
        baselines = Baselines(self.folder / "test_it.py", "test_it", self.folder, updates, skips)
        body(baselines, *arguments, **keywords)
        return list(baselines.store(has_passed=True))

    def store(self, body, *arguments, **keywords):
        return self.run(body, *arguments, updates=True, **keywords)

    def report(self, body, *arguments, **keywords):
        with pytest.raises(BitsDifferError) as caught:
            self.run(body, *arguments, **keywords)
        return caught.value.report

    @property
    def files(self):
        return sorted(path for path in (self.folder / places.FOLDER).rglob("*") if path.is_file())

    @property
    def tensors(self):
        return json.loads(self.files[0].read_text())["tensors"]


@pytest.fixture
def project(tmp_path):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield Project(tmp_path)
    torch.set_num_threads(threads)


def check(baselines, value):
    baselines.check(value)


def entries(report):
    return {entry.name: entry.summary for entry in report.findings[0].entries}


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.2), nn.Linear(6, 1))


def loop(model, optimizer, steps=3, fault=None):
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()
        if fault and step == 2:
            fault(model, optimizer)
        optimizer.step()


def train(baselines, steps=3, fault=None):
    model = make_model()
    with baselines.training(model):
        loop(model, torch.optim.Adam(model.parameters()), steps, fault)


def by_hand(baselines, rate=0.25):
    """Its arithmetic is exact, so it has the same bits everywhere."""
    weight = torch.tensor([1.0, -2.0, 4.0], requires_grad=True)
    with baselines.training({"weight": weight}):
        for _ in range(2):
            (weight * weight).sum().backward()
            weight.data -= rate * weight.grad
            weight.grad = None
            samebits.step()


def hooks():
    tables = optimizers._global_optimizer_pre_hooks, optimizers._global_optimizer_post_hooks, marker.listeners
    return torch.autograd._engine_run_backward, [len(table) for table in tables]


# Values


@dataclasses.dataclass
class Output:
    logits: object


def test_values_are_compared_one_by_one(project):
    def state(**changes):
        model = nn.Linear(2, 2)
        nn.init.ones_(model.weight), nn.init.ones_(model.bias)
        fields = {"model": model, "out": Output(torch.arange(4.0)), "array": numpy.ones(3), "losses": [0.5, 0.25]}
        return fields | {1: torch.zeros(2), "1": "text", "odd": torch.tensor([float("nan"), 1j])} | changes

    project.store(check, state())
    project.run(check, dict(state(), losses=(0.5, 0.25)))
    changed = state(out=Output(torch.tensor([0, 1, 2.5, 3])), array=numpy.ones(4), losses=[0.5, 0.75], new=1)
    report = project.report(check, changed | {1: -torch.zeros(2)})
    assert (report.verdict, report.guarantee, report.findings[0].step) == ("different", "baseline", None)
    assert entries(report) == {
        "out.logits": "1 of 4 sampled values; the furthest 2, then 2.5",
        "array": "float64[3], then float64[4]",
        "losses": "1 of 2 sampled values; the furthest 0.25, then 0.75",
        "1": "2 of 2 sampled values; the furthest 0, then -0",
        "new": "not in the baseline",
    }
    assert report.findings[0].size.largest == 0.5


def test_a_bit_outside_the_samples_and_a_renamed_key_both_count(project):
    values = torch.ones(1000)
    project.store(check, {"a": values})
    assert list(entries(project.report(check, {"b": values}))) == ["a", "b"]
    values.view(torch.int32)[1] ^= 1
    assert entries(project.report(check, {"a": values}))["a"].startswith("other bits, though not in")


@pytest.mark.parametrize("nothing", [None, {}, [], {"gradients": [None, None]}], ids=repr)
def test_nothing_is_no_baseline(project, nothing):
    assert project.report(check, nothing, updates=True).verdict == "inconclusive"


def test_misuse_is_explained(project):
    endless = {}
    endless["self"] = endless
    for value, message in ({"a": [object()]}, "a.0: cannot fingerprint"), (endless, "contains itself"):
        with pytest.raises(UnsupportedValueError, match=message):
            project.store(check, value)
    with pytest.raises(UsageError, match="Give each its own"):
        project.store(lambda baselines: [baselines.check(1), baselines.check(2)])
    with pytest.raises(UsageError, match="finds optimizers by itself"):
        project.store(lambda baselines: baselines.training(torch.optim.SGD(make_model().parameters())))
    with pytest.raises(UsageError, match="inside the block"):
        project.store(lambda baselines: baselines.training().step())
    assert not project.files


# Training


def test_observing_changes_no_bit_and_leaves_no_hook(project):
    plain, before = make_model(), hooks()
    loop(plain, torch.optim.Adam(plain.parameters()))
    generator = torch.get_rng_state()
    project.store(train)
    assert torch.equal(torch.get_rng_state(), generator)
    assert hooks() == before
    last = {key: fields["fingerprints"].split()[-1] for key, fields in project.tensors.items()}
    assert last["weight:0.weight"] == str(samebits.fingerprint(plain[0].weight))
    assert {key.partition(":")[0] for key in last} == {"loss", "gradient", "weight", "buffer", "optimizer"}
    project.run(train)
    assert project.store(train) == ["unchanged"]


@pytest.mark.parametrize(
    ("fault", "first"),
    [
        (lambda model, _: model[3].weight.grad.mul_(2), "the gradient of 3.weight"),
        (lambda model, _: model[0].bias.data.add_(1), "0.bias"),
        (lambda model, _: model[1].running_var.add_(1), "1.running_var"),
    ],
    ids=["gradient", "weight", "buffer"],
)
def test_the_first_step_and_tensor_that_differ_are_named(project, fault, first):
    project.store(train)
    report = project.report(train, fault=fault)
    (finding,) = report.findings
    assert (finding.step, finding.entries[0].name, report.drift.step) == (2, first, 3)
    assert finding.size.largest > 0
    assert dict(finding.locations[0].source)[finding.locations[0].line].strip() == "optimizer.step()"


def test_another_number_of_steps_differs(project):
    project.store(train)
    assert project.report(train, steps=2).summary == "The run made 2 steps, and its baseline 3."
    assert project.report(train, steps=4).findings[0].step == 4


def test_a_loop_without_an_optimizer(project):
    assert project.store(by_hand)[0].endswith("(2 steps)")
    assert project.tensors["gradient:weight"]["samples"] == ["", "2.0 -4.0 8.0", "1.0 -2.0 4.0"]
    report = project.report(by_hand, rate=0.5)
    assert (report.findings[0].step, list(entries(report))) == (1, ["weight"])


def test_a_step_takes_a_loss_and_further_state(project):
    def search(baselines, best):
        with baselines.training() as run:
            run.step({"best": torch.ones(2)}, loss=2.0)
            run.step({"best": torch.ones(2)}, loss=best)

    project.store(search, 1.0)
    assert entries(project.report(search, 1.5)) == {"the loss": "1, then 1.5"}


class Wrapping(torch.optim.SGD):
    def step(self):
        self.inner.step()


@pytest.mark.parametrize("style", ["closure", "wrapped", "in backward", "marked too", "no model"])
def test_each_update_is_one_step(project, style):
    def body(baselines):
        model = make_model()
        optimizer = (Wrapping if style == "wrapped" else torch.optim.SGD)(model.parameters(), lr=0.1)
        optimizer.inner = torch.optim.SGD(model.parameters(), lr=0.1)
        for weight in model.parameters() if style == "in backward" else ():
            own = torch.optim.SGD([weight], lr=0.1)
            weight.register_post_accumulate_grad_hook(lambda _, own=own: own.step())

        def backward():
            model(torch.randn(8, 4)).sum().backward()

        with baselines.training(None if style == "no model" else model) as run:
            for _ in range(2):
                if style == "closure":
                    optimizer.step(backward)
                    continue
                backward()
                if style != "in backward":
                    optimizer.step()
                if style == "marked too":
                    run.step()

    assert project.store(body)[0].endswith("(2 steps)")
    kinds = [key.partition(":")[0] for key in project.tensors]
    assert (kinds.count("loss"), kinds.count("gradient"), kinds.count("weight")) == (1, 6, 6)
    project.run(body)


def test_no_step_is_inconclusive_and_a_block_that_raises_stores_nothing(project):
    def without_step(baselines):
        with baselines.training(model := make_model()):
            model(torch.randn(8, 4)).sum().backward()

    def without_state(baselines):
        with baselines.training() as run:
            run.step()

    def raising(baselines):
        with pytest.raises(ZeroDivisionError):
            train(baselines, fault=lambda *_: 1 / 0)

    before = hooks()
    for body in (without_step, without_state):
        assert project.report(body, updates=True).verdict == "inconclusive"
    assert (project.store(raising), project.files, hooks()) == ([], [], before)


# Platforms and files


def test_each_platform_has_a_baseline_of_its_own(project):
    assert project.report(check, 1.0, skips=True).summary == "There is no baseline yet."
    project.store(check, 1.0)
    (first,) = project.files
    stored = first.read_bytes()
    torch.set_num_threads(2)
    report = project.report(check, 1.0)
    facts = dict(report.findings[0].facts)
    assert (report.verdict, facts["nearest"], facts["changed"]) == ("inconclusive", first.name, "1 thread, then 2")
    assert facts["against it"] == "The bits are the same."
    with pytest.raises(pytest.skip.Exception, match="1 thread, then 2"):
        project.run(check, 1.0, skips=True)
    project.store(check, 2.0)
    project.run(check, 2.0)
    assert (len(project.files), first.read_bytes()) == (2, stored)


def test_what_makes_another_platform():
    def name(**fields):
        return places.file_name(Platform(**fields))

    assert name() == name(hardware={"CPU": "another"}, versions={"python": "3.99", "numpy": "9"})
    others = [{"signature": {"cpu": {"matmul": "1"}}}, {"signature": {"cuda": {}}}, {"settings": {"oneDNN": "False"}}]
    others += [{"versions": {"torch": "9.0"}}, {"hardware": {"GPU": "A"}}, {"variables": {"MKL_CBWR": "AVX2"}}, {}]
    assert len({name(**fields) for fields in others}) == len(others)


def test_names_are_safe_and_distinct(tmp_path):
    tests = ["t", "T", "A::t", "a::t", "t[a/b]", "t[a b]", "t[../..]", "t[é]", "t[\udc80]", "t" * 300, "t" * 301, "t.a"]
    folders = [places.folder_of(tmp_path / "test_it.py", test, name) for test in tests for name in ("a", "a.a", "..")]
    assert len({folder.name.lower() for folder in folders}) == len(folders)
    for folder in folders:
        assert folder.parent == tmp_path / places.FOLDER / "test_it"
        assert folder.name.isascii() and len(folder.name) < 150 and not folder.name.startswith((".", "-"))


def test_format_1_is_read_with_any_line_ends(project):
    project.store(by_hand, rate=0.5)
    project.files[0].write_bytes(b"\xef\xbb\xbf" + SAMPLE.read_bytes().replace(b"\n", b"\r\n"))
    project.run(by_hand)
    assert project.report(by_hand, rate=0.5).findings[0].size.largest == 2.0


DAMAGE = {
    "cut off": (lambda text: text[:500], "is damaged"),
    "conflict": (lambda text: text.replace("\n", "\n<<<<<<< HEAD\n", 1), "merge conflict"),
    "another file": (lambda _: '{"format": 1}', "not a baseline"),
    "deep": (lambda _: "[" * 10**5, "is damaged"),
    "emptied": (lambda text: json.dumps(json.loads(text) | {"tensors": {}}), "holds no tensor"),
    "mistyped": (lambda text: text.replace('"threads": 1', '"threads": []'), "threads"),
    "uneven": (lambda text: text.replace('"fingerprints": "- ', '"fingerprints": "'), "number of steps"),
    "oversized": (lambda text: text + " " * files.MAX_BYTES, "larger than 16 MiB"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_baseline_is_an_error_until_it_is_updated(project, kind):
    project.store(by_hand)
    (path,), (damage, message) = project.files, DAMAGE[kind]
    path.write_text(damage(path.read_text()))
    with pytest.raises(FormatError, match=f"{path.name}.*{message}.*--samebits-update"):
        project.run(by_hand)
    assert project.store(by_hand)[0].startswith("changed")
    project.run(by_hand)


def test_a_newer_baseline_is_not_replaced(project):
    project.store(check, 1)
    project.files[0].write_text(project.files[0].read_text().replace('"format": 1', '"format": 2'))
    with pytest.raises(FormatError, match="Upgrade samebits"):
        project.store(check, 2)


def test_a_failed_write_keeps_the_old_baseline(project, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    project.store(check, 1)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(UsageError, match="cannot be written: No space"):
        project.store(check, 2)
    assert len(project.files) == 1
    project.run(check, 1)


# Under pytest

TESTS = """
import pytest

@pytest.mark.parametrize("number", [1, 2], ids=["a/b", "a b"])
def test_numbers(samebits_baseline, number):
    samebits_baseline.check([number, 0.5])

class TestOther:
    def test_numbers(self, samebits_baseline):
        samebits_baseline.check(3, name="three")
        assert FINE

FINE = True
"""


@pytest.fixture
def run_pytest(pytester, project, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    return lambda *options: pytester.runpytest_inprocess("-p", "samebits.testing.plugin", "--assert=plain", *options)


def test_from_the_first_run_to_a_change(pytester, run_pytest):
    pytester.makepyfile(test_it=TESTS.replace("True", "False"))
    result = run_pytest()
    result.assert_outcomes(failed=3)
    result.stdout.fnmatch_lines(["*inconclusive: There is no baseline yet.", "*pytest --samebits-update*"])
    result = run_pytest("--samebits-update")
    result.stdout.fnmatch_lines(["not stored: *TestOther*", "written: *test_numbers-a-b*", "written: *"])
    assert len(list(pytester.path.rglob("*.json"))) == 2

    pytester.makepyfile(test_it=TESTS)
    run_pytest("--samebits-update").stdout.fnmatch_lines(["written: *TestOther*three*(1 value)", "2 unchanged"])
    run_pytest().assert_outcomes(passed=3)

    pytester.makepyfile(test_it=TESTS.replace("0.5", "0.75"))
    result = run_pytest()
    result.assert_outcomes(passed=1, failed=2)
    result.stdout.fnmatch_lines([">*samebits_baseline.check(*", "*different: *", "*cause *code-change", "*0.5, then*"])
    result.stdout.no_fnmatch_line("*fixture.py*")

    torch.set_num_threads(2)
    run_pytest("-o", "samebits_unknown_platform=skip").assert_outcomes(skipped=3)
    assert run_pytest("-o", "samebits_unknown_platform=pass").ret == pytest.ExitCode.USAGE_ERROR


@pytest.mark.slow
def test_the_workers_of_xdist_report_what_they_wrote(pytester, run_pytest):
    pytester.makepyfile(test_it=TESTS)
    options = "-p", "samebits.testing.plugin", "-p", "xdist.plugin", "-n", "2"
    result = pytester.runpytest_subprocess(*options, "--samebits-update")
    assert sum(line.startswith("written: ") for line in result.outlines) == 3
    pytester.runpytest_subprocess(*options[:2]).assert_outcomes(passed=3)


def test_the_plugin_loads_nothing_until_it_is_used(pytester, run_pytest):
    pytester.makepyfile("""
        import sys

        def test_modules():
            heavy = ("samebits", "torch", "numpy", "click", "rich", "msgspec", "psutil", "jinja2")
            loaded = {name for name in sys.modules if name.partition(".")[0] in heavy}
            assert loaded == {"samebits", "samebits.testing", "samebits.testing.plugin"}
    """)
    pytester.runpytest_subprocess("-p", "samebits.testing.plugin").assert_outcomes(passed=1)
