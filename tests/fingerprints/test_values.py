"""Containers, unusual tensors and shards."""

import itertools
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensor_strategies import tensors

from samebits import SamebitsError, combine_shards, fingerprint, fingerprint_shard

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_a_state_dict_is_its_keys_and_values_in_any_order():
    a, b = torch.ones(2), torch.zeros(2)
    assert fingerprint({"a": a, "b": {0: b}}) == fingerprint({"b": {0: b.clone()}, "a": a})
    values = [{"a": a, "b": b}, {"a": b, "b": a}, {"a": a}, {"c": a}, [a, b], [b, a], [[a], b], a, [a], {}, [], set()]
    values += [1, 1.0, True, "1", b"1", None, 1j, 10**5000, torch.tensor(1), torch.float32]
    values += [np.array(["a", None]), np.array(["a"]), np.ma.array([1], mask=[0]), np.ma.array([1], mask=[1])]
    values += [np.zeros(2, "i1,f8"), np.ones(2, "i1,f8")]
    assert len({fingerprint(value) for value in values}) == len(values)


def test_an_optimizer_state_dict():
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    before = fingerprint(optimizer.state_dict())
    assert fingerprint(optimizer.state_dict()) == before
    optimizer.state[model.bias]["exp_avg"][0] += 1
    assert fingerprint(optimizer.state_dict()) != before


@pytest.mark.parametrize(
    "convert",
    [
        torch.Tensor.to_sparse,
        torch.Tensor.to_sparse_csr,
        torch.Tensor.to_sparse_csc,
        torch.Tensor.to_mkldnn,
        lambda dense: dense.to_sparse_bsr((2, 2)),
        lambda dense: torch.quantize_per_tensor(dense, 0.1, 0, torch.qint8),
        lambda dense: torch.nested.nested_tensor([dense, dense[:1]], layout=torch.jagged),
    ],
)
def test_other_layouts(convert):
    dense = torch.eye(4)
    assert fingerprint(convert(dense)) == fingerprint(convert(dense.clone()))
    assert len({fingerprint(convert(other)) for other in (dense, 2 * dense, dense.flip(0), torch.eye(6)[:4])}) == 4


def test_the_order_of_sparse_entries_does_not_count():
    forward = torch.sparse_coo_tensor([[0, 2]], [1.0, 2.0], (3,))
    assert fingerprint(forward) == fingerprint(torch.sparse_coo_tensor([[2, 0]], [2.0, 1.0], (3,)))
    assert not forward.is_coalesced()


def test_lazy_conjugation_and_negation_are_resolved():
    value = torch.tensor([1 + 2j, 3 - 4j])
    assert fingerprint(value.conj()) == fingerprint(torch.tensor([1 - 2j, 3 + 4j]))
    assert fingerprint(value.conj().imag) == fingerprint(torch.tensor([-2.0, 4.0]))


def freed():
    tensor = torch.ones(100)[50:]
    tensor.untyped_storage().resize_(0)
    return tensor


def circular():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.nn.Linear(1, 1), "pass its state_dict"),
        (lambda: torch.ones(3, device="meta"), "no data"),
        (lambda: torch.nn.LazyLinear(1).weight, "no data"),
        (freed, "no data"),
        (circular, "contains itself"),
        (lambda: np.zeros(2, np.longdouble), "padding"),
    ],
)
def test_what_has_no_fingerprint_is_refused(make, message):
    with pytest.raises(SamebitsError, match=message):
        fingerprint(make())


@given(tensors(), st.data())
def test_shards_along_any_dimensions_combine(tensor, data):
    cuts = [sorted([0, *data.draw(st.lists(st.integers(0, size), max_size=2)), size]) for size in tensor.shape]
    shards = [
        fingerprint_shard(tensor[tuple(slice(*edge) for edge in box)], [start for start, _ in box], tensor.shape)
        for box in itertools.product(*map(itertools.pairwise, cuts))
    ]
    assert combine_shards(reversed(shards)) == fingerprint(tensor)


def test_shards_must_cover_the_tensor_once():
    first = fingerprint_shard(torch.zeros(2), [0], [4])
    with pytest.raises(SamebitsError, match="leave out 2"):
        combine_shards([first])
    with pytest.raises(SamebitsError, match="overlap"):
        combine_shards([first, first])
    with pytest.raises(SamebitsError, match="does not fit"):
        fingerprint_shard(torch.zeros(2), [3], [4])


def test_a_dtensor_has_the_fingerprint_of_the_whole(tmp_path):
    (tmp_path / "ranks.py").write_text("""
import os, torch, samebits
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh

rank = 2 * (os.fork() == 0) + (os.fork() == 0)  # four ranks for one import of torch
torch.distributed.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=4)
line, grid = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2))
torch.manual_seed(0)
whole = torch.randn(3, 701).bfloat16()
layouts = [(line, [Shard(0)]), (line, [Shard(1)]), (line, [Replicate()]), (grid, [Shard(1), Shard(0)]),
           (grid, [Replicate(), Shard(1)]), (grid, [Shard(1), Shard(1)])]
state = [distribute_tensor(whole, mesh, placements) for mesh, placements in layouts]
assert samebits.fingerprint(state) == samebits.fingerprint([whole] * len(state))
partial = DTensor.from_local(torch.ones(3), line, [Partial()])
assert samebits.fingerprint(partial) == samebits.fingerprint(torch.full((3,), 4.0))
print("checked", flush=True)
torch.distributed.barrier()
os._exit(0)
""")
    result = subprocess.run([sys.executable, "ranks.py"], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout.count("checked") == 4, result.stderr
