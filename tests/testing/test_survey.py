"""The survey says what varies and nothing else. The ops that race here are made to, so that nothing is left to luck."""

import itertools
import json

import command_line
import pytest
import torch
from click.testing import CliRunner
from torch.nn import functional as F

from samebits import SamebitsError
from samebits.cli.main import samebits
from samebits.testing.provoking import host_garbage, threads
from samebits.testing.survey import catalogue, reporting, running
from samebits.testing.survey.calls import Subject, make_inputs
from samebits.testing.survey.documented import is_listed
from samebits.testing.survey.entries import op, real, rows
from samebits.testing.survey.experiments import Conditions

CPU = torch.device("cpu")
is_held = torch.are_deterministic_algorithms_enabled


@pytest.fixture(autouse=True)
def _keep_the_generator():
    with torch.random.fork_rng(devices=[]):
        yield


def surveyed(function, *inputs, backward=False):
    entry = op("made up", function, *inputs or [rows(5, 8)], backward=backward)
    return running.survey([entry], Conditions(CPU, 4, 2, (1, 3)))


def varies(row):
    assert row.error is None
    return row.varies_between_runs, row.varies_with_threads, row.varies_with_batch


def racing(when=lambda: True):
    calls = itertools.count(1)
    return lambda x: x + (next(calls) if when() else 0)


def in_backward(change):
    def function(x):
        if (result := x * 2).requires_grad:
            result.register_hook(change)
        return result

    return function


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (torch.neg, (False, False, False)),
        (lambda x: x * float("nan"), (False, False, False)),
        (lambda x: x + (torch.get_num_threads() == 3), (False, True, False)),
        (lambda x: x + (len(x) == 1), (False, False, True)),
        (racing(), (True, None, None)),
        (racing(lambda: torch.get_num_threads() == 3), (True, None, None)),
    ],
)
def test_each_kind_of_variation_is_told_from_the_others(function, expected):
    before = torch.get_num_threads()
    assert varies(*surveyed(function)) == expected
    assert (torch.get_num_threads(), is_held()) == (before, False)


def test_a_race_that_shows_late_is_not_blamed_on_threads_or_batches():
    for late in (4, 7):  # the first call with other threads, and the first with a row alone
        calls = itertools.count()
        (row,) = surveyed(lambda x, calls=calls, late=late: x + (next(calls) == late))
        assert varies(row) == (True, None, None)
        assert row.deterministic_mode is None  # it never came again, so no cure is claimed


def test_a_race_that_repeats_itself_for_long_is_not_blamed_on_threads():
    calls = itertools.count()
    (row,) = surveyed(lambda x: x + (torch.get_num_threads() == 3 and not is_held() and next(calls) < 50))
    assert varies(row) == (True, None, None)


def test_directions_are_kept_apart():
    forward, backward = surveyed(in_backward(racing()), backward=True)
    assert (varies(forward), varies(backward)) == ((False, False, False), (True, None, None))
    noise = racing()
    forward, backward = surveyed(lambda x: noise(x).square(), backward=True)
    assert (varies(forward), varies(backward)) == ((True, None, None), (False, False, None))


def test_a_weights_gradient_is_not_expected_to_ignore_the_batch():
    assert varies(surveyed(torch.mul, rows(5, 8), real(8), backward=True)[1]) == (False, False, False)


def test_random_ops_and_unwritten_memory_raise_no_alarm():
    assert [varies(row) for row in surveyed(F.dropout, real(5, 8), backward=True)] == [(False, False, None)] * 2
    assert varies(*surveyed(lambda x: torch.empty(5000), real(1))) == (False, False, None)


def test_a_small_result_is_tried_on_several_inputs():
    first = make_inputs(op("", torch.neg, real(1)), CPU, 0)[0]
    assert varies(*surveyed(lambda x: x + (x != first) * torch.get_num_threads(), real(1)))[1]


def test_what_deterministic_mode_does():
    def refused(x):
        return x.put(torch.tensor([0]), x[0, :1]) if is_held() else x

    noise = racing()
    functions = racing(lambda: not is_held()), racing(), lambda x: refused(noise(x))
    assert [surveyed(function)[0].deterministic_mode for function in functions] == ["cures", "does not cure", "raises"]


DOCSTRING = """
    These act deterministically:

        * :class:`torch.nn.AvgPool3d` when attempting to differentiate a CUDA tensor
        * :func:`torch.Tensor.put_` with ``accumulate=True`` when called on a CPU
          tensor
        * :func:`torch.nn.functional.interpolate` in these modes:

          - ``linear``

    Another paragraph, about CUDA.
"""


def test_the_list_of_torch_is_read_with_its_conditions():
    listed = ["avg_pool3d backward cuda", "put(accumulate=True) forward cpu", "interpolate(mode=linear) forward cpu"]
    unlisted = ["avg_pool3d forward cuda", "avg_pool3d backward cpu", "put(accumulate=False) forward cpu"]
    unlisted += ["put(accumulate=True) forward cuda", "interpolate(mode=area) forward cpu", "take backward cpu"]
    assert [case for case in listed + unlisted if is_listed(DOCSTRING, *case.split())] == listed
    assert is_listed(None, "take", "forward", "cpu") is None
    assert is_listed(torch.use_deterministic_algorithms.__doc__, "getitem(rows)", "backward", "cpu")


def test_an_op_that_cannot_run_is_never_the_same():
    def verdict(*functions):
        found = [row for function in functions for row in surveyed(function)]
        return reporting.report_of(found, "torch", 4, [2, 1], []).verdict.value

    assert verdict(torch.neg) == "same"
    assert verdict(torch.neg, torch.linalg.inv) == "inconclusive"
    assert verdict(racing(), torch.linalg.inv) == "different"


def survey(*arguments):
    return CliRunner().invoke(samebits, ["survey", *map(str, arguments)], catch_exceptions=False)


def test_the_command(tmp_path, monkeypatch):
    result = survey("masked_fill", "--runs", 2, "--json", "--html", tmp_path / "report.html")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["verdict"]) == (0, "same")
    assert [(row["name"], row["direction"], row["runs"]) for row in report["ops"]] == [
        ("masked_fill", direction, 2) for direction in ("forward", "backward")
    ]
    assert "does not mean deterministic" in report["caveat"]
    assert "indexing" in result.stderr
    assert (tmp_path / "report.html").exists()
    assert survey("--list", "conv?d", "recurrent").stdout.split()[1::2] == [
        *("conv1d", "conv2d", "conv3d", "lstm", "gru", "rnn_tanh")
    ]
    for wrong in (["no such op"], ["--device", "tpu"], ["--device", "cuda:99"]):
        with pytest.raises(SamebitsError, match=wrong[-1]):
            survey(*wrong)
    monkeypatch.setattr(catalogue, "OPS", [op("shaky", racing(), rows(2, 2), backward=False)])
    result = survey("--quiet")
    assert (result.exit_code, result.stderr) == (1, "")
    assert "forward: deterministic mode does not cure it; not in torch's list" in result.stdout


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("group", catalogue.GROUPS)
def test_the_catalogue_runs_with_defined_results_and_independent_rows(group):
    assert len({entry.name for entry in catalogue.OPS}) == len(catalogue.OPS) >= 150
    with threads(1):
        for entry in catalogue.GROUPS[group]:
            inputs = make_inputs(entry, CPU, 0)
            for direction in ("forward", "backward")[: 1 + entry.has_backward]:
                subject, name = Subject(entry, direction, inputs), f"{entry.name} {direction}"
                with host_garbage(0xFF):  # NaN
                    results = subject.prepare()()
                assert results and all(result.isfinite().all() for result in results), name
                if subject.has_rows:
                    whole, alone = (subject.prepare(part)() for part in (slice(0, subject.batch_size), slice(1, 2)))
                    for theirs, ours in zip(whole, alone, strict=True):
                        tolerance = 0.05 if ours.dtype == torch.bfloat16 else 1e-3
                        assert (theirs[1:2] - ours).abs().max() <= tolerance * ours.abs().max(), name


@pytest.mark.slow
def test_the_whole_survey_blames_only_indexed_writes_for_races(tmp_path):
    found = json.loads(command_line.samebits(tmp_path, "survey", "--json").stdout)["ops"]
    assert not [row for row in found if row["error"]]
    assert {row["group"] for row in found if row["varies_between_runs"]} <= {"indexing"}


@pytest.mark.gpu
def test_on_a_gpu():
    found = json.loads(survey("--device", "cuda", "--json", "masked_fill", "scatter_add(flat)").stdout)["ops"]
    assert not any(row["error"] or row["varies_with_threads"] is not None for row in found)
    assert not any(row["varies_between_runs"] for row in found if row["name"] == "masked_fill")
