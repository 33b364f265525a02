"""What the fingerprint promises, and the values that may never change."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from tensor_strategies import random_tensor

from samebits import fingerprint
from samebits.fingerprints import definition

PAGE = (Path(__file__).parents[2] / "docs" / "reference" / "fingerprint.md").read_text()
VECTORS = re.findall(r"^\| `(.+)` \| `([0-9a-f]{16})` \|$", PAGE, re.MULTILINE)
BITS = {torch.uint8: 8, torch.int16: 16, torch.int32: 32, torch.int64: 64}


def test_the_page_gives_the_frozen_vectors():
    assert len(VECTORS) >= 10
    assert {source: str(fingerprint(eval(source, {"torch": torch}))) for source, _ in VECTORS} == dict(VECTORS)


def test_the_code_on_the_page_is_the_definition():
    names = {}
    exec(re.search(r"```python\n(def mix.*?)```", PAGE, re.DOTALL)[1], names)
    tensor = random_tensor((3, 1001), torch.int16)
    assert names["tensor_fingerprint"]("int16", [3, 1001], tensor.numpy().tobytes()) == fingerprint(tensor).value


def test_no_two_words_of_8_gib_have_equal_or_opposite_keys():
    """The premises of the proof that swaps and paired changes are always seen."""
    low_bits = {key % 2**10 for key in definition.WORD_KEYS}
    assert len(low_bits | {-key % 2**10 for key in low_bits}) == 2 * definition.BLOCK_WORDS
    assert all(key % 2 == 1 and key < 2**32 for key in definition.WORD_KEYS)
    block_keys = definition.block_key(torch.arange(2**23)) % 2**33
    assert (block_keys % 2**10 == 1).all()
    assert torch.bincount(block_keys >> 10).max() == 1


@given(st.sampled_from(list(BITS)), st.integers(2, 70_000), st.data())
def test_small_changes_are_seen(dtype, size, data):
    tensor = random_tensor((size,), dtype)
    first = data.draw(st.integers(0, size - 1))
    second = (first + data.draw(st.sampled_from([1, 2, 128, 256, 512, 1024]) | st.integers(1, size))) % size
    assume(tensor[first] != tensor[second])
    bit, sign = (
        torch.ones((), dtype=dtype) << n for n in (data.draw(st.integers(0, BITS[dtype] - 1)), BITS[dtype] - 1)
    )
    a, b = tensor[first], tensor[second]
    seen = set()
    for pair in [(a ^ bit, b), (b, a), (a ^ sign, b ^ sign), (a + 1, b + 1), (a + 1, b - 1)]:
        changed = tensor.clone()
        changed[first], changed[second] = pair
        seen.add(fingerprint(changed))
    assert fingerprint(tensor) not in seen


def test_nans_and_zeros_are_compared_by_their_bits():
    nan = torch.tensor([float("nan")])
    assert fingerprint(nan) == fingerprint(nan.clone())
    assert fingerprint(nan) != fingerprint((nan.view(torch.int32) + 1).view(torch.float32))
    assert fingerprint(torch.tensor(0.0)) != fingerprint(torch.tensor(-0.0))
    assert fingerprint(float("nan")) == fingerprint(float("nan"))
    assert fingerprint(0.0) != fingerprint(-0.0)


def test_dtype_and_shape_count():
    zeros = [torch.zeros(shape, dtype=d) for shape in [(), (1,), (6,), (2, 3), (3, 2), (0,), (0, 1)] for d in BITS]
    assert len({fingerprint(tensor) for tensor in zeros}) == len(zeros)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "float32", "complex128"])
def test_an_array_equals_the_tensor_of_its_values(dtype):
    array = (np.arange(24_000).reshape(20, 30, 40) % 251).astype(dtype)
    for view in (array, array.T, array[::-1, 1::2], array[3, 4, 5], array[:0]):
        assert fingerprint(view) == fingerprint(torch.tensor(np.array(view).copy()))
    assert fingerprint(array.astype(array.dtype.newbyteorder(">"))) == fingerprint(array)
