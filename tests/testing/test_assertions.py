import itertools
import random
from concurrent.futures import ThreadPoolExecutor, as_completed

import numpy
import pytest
import torch

import samebits
from samebits.testing import assert_deterministic


def failure(*arguments, **options):
    with pytest.raises(AssertionError) as raised:
        assert_deterministic(*arguments, repeats=3, **options)
    return raised.value


def test_it_leaves_inputs_buffers_gradients_and_generators_as_they_were():
    model, x = torch.nn.Sequential(torch.nn.ReLU(inplace=True), torch.nn.BatchNorm1d(4)), torch.randn(8, 4)

    def state():
        generators = [torch.get_rng_state(), random.getstate(), numpy.random.get_state()]
        return samebits.fingerprint([x, model.state_dict(), model[1].weight.grad, generators, torch.get_num_threads()])

    before = state()
    assert_deterministic(model, x, repeats=3)
    assert state() == before


def test_it_takes_nested_inputs_and_results_arrays_and_numbers():
    def function(batch, scale):
        return {"sum": (batch["x"] * scale).sum().item(), "rest": [batch["array"] + 1, None, "text"]}

    assert_deterministic(function, {"x": torch.randn(3), "array": numpy.ones(2)}, 2.0, repeats=1)


def test_a_failure_reads_like_a_report_and_shows_the_line():
    def padded(x):
        out = torch.empty(len(x) + 2)  # here
        out[:-2] = x
        return out

    error = failure(padded, torch.randn(5))
    assert str(error).startswith("different: padded is not deterministic.")
    assert "2 of the 7 elements" in str(error)
    assert any(line.startswith("  >") and line.endswith("# here") for line in str(error).splitlines())
    assert error.report.findings[0].cause == "uninitialized-memory"


def test_threads_that_finish_in_any_order_are_made_to():
    def total(x):
        with ThreadPoolExecutor(4) as pool:
            return sum(done.result() for done in as_completed([pool.submit(torch.clone, row) for row in x]))

    with pytest.raises(AssertionError, match="kernel"):
        assert_deterministic(total, torch.randn(8, 100), repeats=25)


@pytest.mark.parametrize(
    "draw, cause",
    [(lambda: torch.rand(()), "rng-torch"), (random.random, "rng-python"), (numpy.random.rand, "rng-numpy")],
)
def test_draws_fail_it_unless_they_are_meant(draw, cause):
    assert failure(lambda x: x + draw(), torch.ones(2)).report.findings[0].cause == cause
    assert_deterministic(lambda x: x + draw(), torch.ones(2), seeded=True, repeats=1)
    assert_deterministic(lambda x: x + 0 * draw(), torch.ones(2), repeats=1)


def test_a_counter_is_not_taken_for_garbage():
    calls = itertools.count()
    assert failure(lambda x: x + next(calls) % 2, torch.ones(2)).report.findings[0].cause == "kernel"


def test_the_backward_pass_counts_where_a_gradient_is_required():
    calls = itertools.count()

    def function(x):
        y = 2 * x
        if y.requires_grad:
            y.register_hook(lambda gradient: gradient + next(calls))
        return y

    assert_deterministic(function, torch.ones(2), repeats=1)
    assert_deterministic(function, torch.ones(2, requires_grad=True), repeats=1, backward=False)
    assert failure(function, torch.ones(2, requires_grad=True)).report.findings[0].fault.direction == "backward"


def test_it_reaches_the_backward_pass_through_weights_that_are_only_captured():
    weight, calls = torch.ones(2, requires_grad=True), itertools.count()

    def function(x):
        y = weight * x
        y.register_hook(lambda gradient: gradient + next(calls))
        return y

    assert "captured tensor 1" in str(failure(function, torch.ones(2))) and weight.grad is None


def test_lazy_modules_and_inputs_in_mid_graph_are_no_error():
    assert_deterministic(torch.nn.LazyBatchNorm1d(), torch.randn(8, 4), repeats=1)
    assert_deterministic(torch.relu_, torch.randn(4, requires_grad=True) * 2, repeats=1)


def test_nothing_to_compare_is_no_pass_and_an_error_is_the_functions_own():
    assert str(failure(lambda x: None, torch.ones(2))).startswith("inconclusive")
    with pytest.raises(ZeroDivisionError):
        assert_deterministic(lambda: 1 / 0)
    with pytest.raises(samebits.SamebitsError, match="takes a function"):
        assert_deterministic(torch.ones(2))
