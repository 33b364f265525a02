"""The Triton kernel: interpreted, compiled for GPUs, and on a GPU where there is one."""

import os
import subprocess
import sys
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensor_strategies import bytes_of, random_tensor, tensors

from samebits import combine_shards, fingerprint, fingerprint_shard
from samebits.fingerprints import native, sums
from samebits.fingerprints.definition import MASK, keyed_sum

triton_kernel = pytest.importorskip("samebits.fingerprints.triton_kernel")
CPU = torch.device("cpu")


@pytest.fixture
def interpreted():
    if os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("Triton runs on the GPU here")
    return triton_kernel


@settings(max_examples=30)
@given(run=st.sampled_from([4, 1024, 20_000]) | st.integers(1, 20_000), data=st.data())
def test_runs_at_any_position_equal_the_definition(interpreted, run, data):
    starts = data.draw(
        st.lists(st.integers(0, 2**43).map(lambda n: 4 * n) | st.integers(0, 5000), min_size=1, max_size=3)
    )
    rows = random_tensor((len(starts), run), torch.uint8).clone()
    expected = sum(keyed_sum(bytes_of(row), start) for row, start in zip(rows, starts, strict=True))
    assert interpreted.keyed_sums([(rows, starts)]).item() & MASK == expected & MASK


@settings(max_examples=30)
@given(values=st.lists(tensors(), max_size=4))
def test_the_device_path_equals_the_host_path(interpreted, values):
    expected = fingerprint(values)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(native, "KERNEL", None)
        patch.setattr(sums, "_kernel_for", lambda device: interpreted.keyed_sums)
        assert fingerprint(values) == expected


def test_the_self_check_accepts_the_kernel(interpreted):
    assert sums.checked_triton_kernel(CPU) is interpreted.keyed_sums


def test_the_self_check_rejects_a_wrong_kernel(interpreted, monkeypatch):
    right = interpreted.keyed_sums
    monkeypatch.setattr(interpreted, "keyed_sums", lambda pieces: right(pieces) ^ 1)
    with pytest.warns(UserWarning, match="wrong result"):
        kernel = sums.checked_triton_kernel(CPU)
    piece = (torch.arange(5), sums.WHOLE)
    assert torch.equal(kernel([piece]), right([piece]))


@pytest.mark.slow
def test_it_compiles_for_gpus(tmp_path):
    code = """
import triton
from triton.backends.compiler import GPUTarget
from samebits.fingerprints.triton_kernel import sum_tiles

for target in [("cuda", 80, 32), ("cuda", 90, 32), ("hip", "gfx942", 64)]:
    for whole_words in (True, False):
        constants = {"whole_words": whole_words, "tile_blocks": 16, "columns": 5}
        signature = {"spans": "*i64", "span_count": "i32", "sums": "*i64", **dict.fromkeys(constants, "constexpr")}
        source = triton.compiler.ASTSource(sum_tiles, signature, constants)
        print(triton.compile(source, target=GPUTarget(*target)).kernel[1:4].decode())
"""
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert result.stdout.split() == ["ELF"] * 6, result.stderr


@pytest.mark.gpu
@given(values=st.lists(tensors(), max_size=4))
def test_a_gpu_equals_the_host(values):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "samebits")
        assert fingerprint([tensor.cuda() for tensor in values]) == fingerprint(values)


@pytest.mark.gpu
def test_shards_on_a_gpu_combine():
    whole = random_tensor((300, 1001), torch.bfloat16)
    left, right = whole.cuda().split(501, dim=1)
    shards = [fingerprint_shard(left, (0, 0), whole.shape), fingerprint_shard(right, (0, 501), whole.shape)]
    assert combine_shards(shards) == fingerprint(whole)


@pytest.mark.gpu
def test_starting_sums_on_a_gpu_does_not_synchronise():
    pieces = [(torch.ones(1000, device="cuda"), sums.WHOLE)] * 3
    expected = sums.finish_sums(sums.start_sums(pieces))
    torch.cuda.set_sync_debug_mode("error")
    try:
        started = sums.start_sums(pieces)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sums.finish_sums(started) == expected
