"""The pin ordered-accumulation gives the bits of torch's serial loop, and keeps the rest of its behaviour."""

import json
import random
import sys

import pytest
import torch
from command_line import check, samebits, write
from forked import run_script

from samebits.analysis.compare import differences
from samebits.model.pins import parse_pins
from samebits.model.plan import Window
from samebits.pins.accumulation import native, openmp, portable
from samebits.testing.provoking import threads

needs_library = pytest.mark.skipif(native.WRITE is None, reason="needs the C kernel")

# The pin cannot be taken back, so it is applied in a process of its own. `same_as_torch` runs a case before and after.
PINNED = """
import samebits, warnings
def outcome(case):
    torch.manual_seed(0)
    try:
        result = case()
        return samebits.fingerprint(result), result._version
    except (IndexError, RuntimeError) as error:
        return type(error), str(error)
def same_as_torch(**cases):
    torch.set_num_threads(1)
    expected = {name: outcome(case) for name, case in cases.items()}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        samebits.pin("ordered-accumulation")
    for count in (1, 3):
        torch.set_num_threads(count)
        assert not [name for name, case in cases.items() if outcome(case) != expected[name]]
        assert torch.get_num_threads() == count and not torch.are_deterministic_algorithms_enabled()
    return expected
N = 70_000
randn, zeros = torch.randn, torch.zeros
def index(size, *shape): return torch.randint(-size, size, shape or (N,))
def gradient(pick, *shape):
    picked = pick(x := randn(shape, requires_grad=True))
    return torch.autograd.grad(picked, x, randn(picked.shape))[0]
"""


def pinned(folder, script, **variables):
    return run_script(folder, PINNED + script, **{"probed": False, **variables})


def agrees_with_torch(target, indices, values, accumulate, counts):
    expected = target.clone()
    with threads(1):
        torch.ops.aten.index_put_(expected, indices, values, accumulate)
    for count in counts:
        with threads(count):
            found = target.clone()
            if not native.write_in_order(found, indices, values, accumulate, openmp.find_runtime().pool):
                assert torch.equal(found, target)
                return False
        assert torch.equal(found, expected), (target.shape, values.shape, values.stride(), count)
    return True


@needs_library
@pytest.mark.parametrize("accumulate", [True, False])
@pytest.mark.parametrize(
    ("before", "sizes", "after", "count"),
    [
        ((), (7,), (), 100_001),  # on one thread
        ((), (1_100_001,), (), 100_001),  # cut between rows
        ((), (5,), (33,), 3001),
        ((), (3,), (515,), 301),  # between columns
        ((), (3,), (257,), 701),  # both
        ((3,), (9,), (2,), 30_001),  # in front of the index
        ((), (1051, 1053), (), 100_001),
    ],
)
def test_every_way_to_share_the_work_gives_the_serial_bits(before, sizes, after, count, accumulate):
    indices = [None] * len(before) + [torch.randint(-size, size, (count,)) for size in sizes]
    target, values = torch.randn(*before, *sizes, *after), torch.randn(*before, count, *after)
    assert agrees_with_torch(target, indices, values, accumulate, (1, 2, 5))


@needs_library
def test_any_layout_gives_the_serial_bits_or_is_left_to_torch():
    chance, taken = random.Random(0), 0

    def shape(least, most):
        return [chance.choice([1, 2, 5]) for _ in range(chance.randint(least, most))]

    def laid_out(make, full):
        sizes = [chance.choice([size] * 5 + [1]) for size in full]
        order = chance.choice([list(range(len(full))), chance.sample(range(len(full)), len(full))])
        return make([sizes[dim] for dim in order]).permute([order.index(dim) for dim in range(len(full))])

    for _ in range(400):
        before, sizes, after, picks = shape(0, 2), shape(1, 2), shape(0, 2), shape(1, 3)
        dtype = chance.choice([torch.float32, torch.float64, torch.float32, torch.bfloat16, torch.uint8])
        kind = chance.choice([torch.int64, torch.int32])
        indices = [laid_out(lambda shape, n=n: torch.randint(-n, n, shape), picks).to(kind) for n in sizes]
        values = laid_out(torch.rand, [*before, *torch.broadcast_tensors(*indices)[0].shape, *after])
        target, values = (torch.rand(*before, *sizes, *after) * 99).to(dtype), (values * 99).to(dtype)
        taken += agrees_with_torch(target, [None] * len(before) + indices, values, chance.random() < 0.5, (1,))
    assert taken > 200


@needs_library
@pytest.mark.parametrize("bad", [5, -6, 2**63 - 1, -(2**63)])
def test_nothing_is_written_if_an_index_is_out_of_range(bad):
    target, index = torch.zeros(5), torch.tensor([0, -5, 4, bad])
    assert not native.write_in_order(target, [index], torch.ones(4), True, None)
    assert not target.any()


@needs_library
def test_all_threads_flush_denormals_if_the_caller_does():
    target, index, values = torch.zeros(4000, 256), torch.arange(4000), torch.full((4000, 256), 1e-40)
    with threads(2):
        target.add_(0)  # the threads exist already
        if not torch.set_flush_denormal(True):
            pytest.skip("this processor cannot flush denormals")
        try:
            assert native.write_in_order(target, [index], values, True, openmp.find_runtime().pool)
        finally:
            torch.set_flush_denormal(False)
    assert not target.view(torch.int32).any()


@pytest.mark.parametrize("accumulate", [True, False])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_put_from_other_ops(accumulate, device):
    target, index, source = torch.zeros(5, 7).T, torch.randint(-35, 35, (20, 9)), torch.arange(180.0)
    expected, found = target.put(index, source, accumulate), target.to(device)
    portable.put_in_order(found, index.to(device), source.to(device), accumulate)
    assert torch.equal(found.cpu(), expected)


@pytest.mark.parametrize("has_library", [True, False])
def test_the_pin_gives_the_bits_errors_and_versions_of_torch_on_one_thread(tmp_path, has_library):
    script = """
from samebits.pins.accumulation import native
native.WRITE = native.WRITE if HAS_LIBRARY else None
def add(x, *indices, values): return torch.ops.aten.index_put_(x, indices, values, True)
def inferred():
    with torch.inference_mode():
        result = add(zeros(9), index(9), values=randn(N))
    return result.clone()
results = same_as_torch(
    backward=lambda: gradient(lambda x: x[index(50)], 50),
    columns=lambda: gradient(lambda x: x[:, index(50, 40, 500)], 4, 50),
    apart=lambda: gradient(lambda x: x[index(5), :, index(5)], 5, 2, 5),
    take=lambda: gradient(lambda x: x.take(index(50)), 5, 10),
    small=lambda: add(zeros(9), index(9, 20), values=randn(20)),
    broadcast=lambda: add(zeros(9, 3), index(9), values=randn(3)),
    transposed=lambda: add(zeros(2, 9).T, index(9), values=randn(N, 2)),
    mask=lambda: add(randn(N), randn(N) > 0, values=randn(())),
    mask_and_index=lambda: add(zeros(2, 9), torch.tensor([True, False]), index(9), values=randn(N)),
    half=lambda: add(zeros(9).half(), index(9), values=randn(N).half()),
    conjugate=lambda: add(zeros(9).cfloat(), index(9), values=randn(N, dtype=torch.cfloat).conj()),
    negated=lambda: add(zeros(9), index(9), values=randn(N, dtype=torch.cfloat).conj().imag),
    empty=lambda: add(zeros(9, 0), index(9), values=randn(N, 0)),
    inferred=inferred,
    assigned=lambda: zeros(N).index_put_((index(N),), randn(N)),
    mapped=lambda: torch.vmap(lambda x, i, v: x.index_put((i,), v, True))(zeros(2, 9), index(9, 2, N), randn(2, N)),
    put=lambda: zeros(N).put_(index(N), randn(N)),
    put_sum=lambda: zeros(3, 3).put_(index(9), randn(N), True),
    put_transposed=lambda: zeros(3, 3).T.put_(index(9), randn(N), True),
    put_strided=lambda: zeros(3, 3).T.put_(index(9, 2 * N)[::2], randn(N)),
    bad_range=lambda: add(zeros(9), index(10), values=randn(N)),
    bad_shape=lambda: add(zeros(9), index(9), values=randn(N + 1)),
    bad_pair=lambda: add(zeros(9, 9), index(9), index(9, 5), values=randn(N)),
    bad_count=lambda: add(zeros(9), index(9), index(9), values=randn(N)),
    bad_dtype=lambda: add(zeros(9), index(9), values=randn(N).double()),
    bad_index=lambda: add(zeros(9), randn(N), values=randn(N)),
    bad_overlap=lambda: add(x := randn(N), index(9), values=x[:]),
    bad_leaf=lambda: add(zeros(9, requires_grad=True), index(9), values=randn(N)),
    bad_put=lambda: zeros(9).put_(index(10), randn(N)),
    bad_put_size=lambda: zeros(9).put_(index(9), randn(1), True),
    bad_put_index=lambda: zeros(9).put_(index(9).int(), randn(N), True),
    bad_put_overlap=lambda: zeros(1).expand(9).put_(index(9), randn(N), True),
)
assert all(isinstance(result[0], type) == name.startswith("bad") for name, result in results.items())
torch.set_deterministic_debug_mode("error")
assert zeros(2).put_(torch.tensor([0, 1, -2]), torch.tensor([1.0, 2, 3])).tolist() == [3, 2]
"""
    pinned(tmp_path, script, HAS_LIBRARY=has_library)


COMPILED = """
def loss(x, picks, weights): return (x[picks] * weights).sum()
def run(function):
    x = randn(50, requires_grad=True)
    return torch.autograd.grad(function(x, index(50), randn(N)), x)[0]
run(torch.compile(loss, backend=BACKEND)); torch.compiler.reset()  # what this has cached must not be taken
expected = same_as_torch(eager=lambda: run(loss))["eager"][0]
assert outcome(lambda: run(torch.compile(loss, backend=BACKEND, fullgraph=True)))[0] == expected
"""


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled_code_gets_the_same_bits(tmp_path, backend):
    pinned(tmp_path, COMPILED, BACKEND=backend)


def test_modes_and_the_tracer_see_only_the_programs_ops(tmp_path):
    script = """
class Noting(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        seen.append(function)
        return function(*args, **kwargs or {})
torch.set_num_threads(1)
samebits.pin(PINS)
weight, seen = randn(50, requires_grad=True), []
for _ in range(2):
    (weight[index(50)] * randn(N)).sum().backward()
    weight.data -= weight.grad
arguments = zeros(9), (index(9),), randn(N), True
with Noting():
    torch.index_put_(*arguments)
assert seen == [torch.index_put_]
"""
    plain, ours = (
        pinned(tmp_path, script, probed=True, window=Window(0, 9), PINS=pins) for pins in ([], ["ordered-accumulation"])
    )
    assert plain.last_step == 2 and not differences([plain], [ours])


def test_all_is_as_it_was():
    assert "ordered-accumulation" not in parse_pins("all")


TRAINER = """
import torch
torch.manual_seed(0); torch.set_num_threads(2)
weight = torch.randn(1 << 16, requires_grad=True)
for _ in range(3):
    noise = torch.zeros(1 << 16).put_(torch.randint(1 << 16, (1 << 18,)), torch.randn(1 << 18))
    (weight * noise).square().sum().backward()
    weight.data -= 0.1 * weight.grad
    weight.grad = None
"""


@pytest.mark.slow
def test_a_check_with_the_pin(tmp_path):
    write(tmp_path / "train.py", TRAINER)
    assert check(tmp_path, sys.executable, "train.py", options=["--pin", "ordered-accumulation"])["verdict"] == "same"


@pytest.mark.gpu
def test_put_on_a_gpu(tmp_path):
    script = """
samebits.pin("ordered-accumulation")
torch.set_deterministic_debug_mode("error")
for accumulate in (True, False):
    put = lambda: zeros(9).cuda().put_(index(9).cuda(), randn(N).cuda(), accumulate)
    assert len({outcome(put) for _ in range(5)}) == 1 and put().is_cuda
"""
    pinned(tmp_path, script)


KERNEL = """
import samebits, torch
samebits.pin("ordered-accumulation")

def inputs():
    return torch.randn(1_100_000), torch.randint(1_100_000, (200_000,)), torch.randn(200_000)

def accumulate(table, index, values):
    return table.index_put((index,), values, accumulate=True)[index]

def reference(table, index, values):
    return table.index_add(0, index, values).index_select(0, index)
"""


@pytest.mark.slow
def test_the_kernel_harness_finds_it_healthy(tmp_path):
    write(tmp_path / "pinned.py", KERNEL)
    required = "threads,layout,backward"  # not batch: rows with the same index are meant to affect each other
    result = samebits(tmp_path, "kernel", "pinned.py:accumulate", "--require", required, "--json")
    assert json.loads(result.stdout)["verdict"] == "healthy", result.stdout
