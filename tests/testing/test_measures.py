"""The arithmetic behind a verdict: errors, intervals and the roofline."""

import os
import random
import sys

import pytest
import torch

from samebits.model.kernels import Input
from samebits.testing.judge.cases import awkward_shapes, case_of
from samebits.testing.judge.channel import Channel
from samebits.testing.judge.intervals import FEWEST_VALUES, median_interval
from samebits.testing.judge.oracle import Oracle
from samebits.testing.judge.problems import Loader
from samebits.testing.judge.roofline import roofline
from samebits.testing.judge.subjects import OUTPUT, Subject
from samebits.testing.kernels.request import Request


def oracle(reference, *arguments, direction="forward"):
    return Oracle(Subject(reference), case_of(arguments, Input(0)), direction)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_the_allowed_error_follows_the_size_of_the_result_and_its_type(dtype):
    torch.manual_seed(0)
    x = torch.rand(4, 2000).to(dtype)
    judge = oracle(lambda x: x.softmax(-1), x)
    right = x.double().softmax(-1)
    assert judge.accepts({OUTPUT: right.to(dtype)})
    assert not judge.accepts({OUTPUT: torch.zeros_like(x)})
    too_much = torch.finfo(dtype).eps * (5 if dtype.itemsize == 2 else 200)
    assert not judge.accepts({OUTPUT: (right * (1 + too_much)).to(dtype)})


def test_the_truth_is_float64_through_weights_constants_and_casts():
    torch.manual_seed(0)
    layer, shift, x = torch.nn.Linear(8, 8), torch.randn(8), torch.randn(3, 8)
    truth = oracle(lambda x: layer(x.float()).to(torch.float32) + shift, x).truth[OUTPUT]
    assert torch.equal(
        truth, torch.nn.functional.linear(x.double(), layer.weight.double(), layer.bias.double()) + shift
    )
    assert oracle(lambda x: x.half().float(), x).truth[OUTPUT].equal(x.half().double())
    assert not oracle(lambda x: x.view(torch.int32).float(), x).truth


def test_where_rounding_tips_a_comparison_either_side_is_right_and_nowhere_else():
    torch.manual_seed(0)
    a = torch.randn(1000)
    b = torch.randn(1000)
    b[0] = a[0].nextafter(torch.tensor(-9.0)).nextafter(torch.tensor(-9.0)).nextafter(torch.tensor(-9.0))
    judge = oracle(lambda a, b: (a > b) * a, a, b)
    for index, is_accepted in ((0, True), (1, False)):
        tipped = (a > b) ^ (torch.arange(1000) == index)
        assert judge.accepts({OUTPUT: tipped * a}) == is_accepted


def test_a_kernel_is_not_blamed_for_being_better_than_its_reference():
    x = torch.rand(100, generator=torch.Generator().manual_seed(0)) * 1e-9
    assert oracle(lambda x: x.exp() - 1, x).accepts({OUTPUT: x.expm1()})
    assert not oracle(lambda x: x.exp() - 1, x).accepts({OUTPUT: x + 1})


def test_an_infinity_must_be_met_and_a_nan_need_not():
    x = torch.tensor([0.0, -1.5, 2.5])
    judge = oracle(torch.log, x)
    assert judge.accepts({OUTPUT: x.log().nan_to_num(0, neginf=-torch.inf)})
    assert not judge.accepts({OUTPUT: x.log().nan_to_num(0)})


def test_awkward_shapes_keep_indices_and_stated_sizes_valid():
    def shapes(*arguments):
        return [case.input.arguments for case in awkward_shapes(case_of(arguments, Input(0)))]

    assert shapes(torch.randn(16, 32), torch.arange(16) + 16) == [
        ("float32[16, 35]", "int64[16]"),
        ("float32[13, 32]", "int64[13]"),
    ]
    assert shapes(torch.randn(16, 32), 32) == [("float32[13, 32]", "32")]
    assert shapes(torch.randn(16), torch.tensor([0, 7, 16])) == []


@pytest.mark.parametrize("size", [FEWEST_VALUES, 30, 200])
def test_the_interval_holds_the_median_of_skewed_times_as_often_as_it_says(size):
    chance = random.Random(size)
    intervals = [median_interval([chance.lognormvariate(0, 1) for _ in range(size)]) for _ in range(1500)]
    assert 0.983 < sum(interval.low <= 1 <= interval.high for interval in intervals) / len(intervals) < 0.999


def test_a_time_below_the_physical_limit_is_suspect_unless_the_reference_has_one_too():
    def roof(seconds, reference_seconds):
        return roofline(1 << 20, 0, torch.device("cpu"), torch.float32, seconds, reference_seconds)

    assert roof(1e-9, 100.0).suspect and not roof(100.0, 100.0).suspect
    assert (roof(1e-9, 1e-9).suspect, roof(1e-9, 1e-9).share) == (False, None)


def test_the_judge_does_the_same_before_it_times_either(tmp_path, monkeypatch):
    """What it did before only one of them would cool that one's caches."""
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sys, "argv", [*sys.argv])
    file = tmp_path / "twins.py"
    file.write_text("import torch\ninputs = lambda: (torch.ones(4),)\nkernel = reference = lambda x: x.sum()\n")
    problem = Loader(Request(str(file), None), Channel(os.devnull)).load()
    case = problem.make(0)

    def calls_before(subject):
        calls = []
        sys.setprofile(lambda frame, event, _: calls.append((frame.f_code, event)))
        with subject.calling(case):
            sys.setprofile(None)
        return calls

    calls_before(problem.candidate)  # which fills caches
    assert calls_before(problem.candidate) == calls_before(problem.reference) != []
