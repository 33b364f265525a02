"""The C kernel, the portable path and the Triton kernel all equal the definition."""

import ctypes
import os
import platform
import random
import shutil
import subprocess
import sys
from array import array
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensor_strategies import bytes_of, random_tensor, tensors

import samebits
from samebits import fingerprint
from samebits.fingerprints import native, portable
from samebits.fingerprints.definition import MASK, header, keyed_sum

SOURCE = Path(samebits.__file__).parent / "fingerprints" / "kernel.c"
needs_kernel = pytest.mark.skipif(native.KERNEL is None, reason="the C kernel is not built")
positions = st.integers(0, 3000) | st.integers(2**33 - 3000, 2**33) | st.integers(0, 2**45)


def test_the_kernel_is_built_wherever_there_is_a_compiler():
    assert native.KERNEL is not None or not shutil.which("cc") or os.environ.get("SAMEBITS_PORTABLE")


@given(tensors())
def test_any_layout_equals_the_definition(tensor):
    assert fingerprint(tensor).value == (header(tensor.dtype, tensor.shape) + keyed_sum(bytes_of(tensor))) & MASK


@pytest.fixture(params=["scalar", "avx2", "avx512", "neon"])
def kernel(request):
    best = native.KERNEL.isa
    if not native.KERNEL.select_isa(request.param):
        pytest.skip(f"this processor has no {request.param}")
    yield native.KERNEL
    native.KERNEL.select_isa(best)


@needs_kernel
@given(size=st.integers(0, 20_000), position=positions)
def test_each_instruction_set_equals_the_definition(kernel, size, position):
    data = random_tensor((size,), torch.uint8)
    assert kernel.sum_spans([data.data_ptr(), size, position], 1) == [keyed_sum(bytes_of(data), position)]


def require_exact_copy(kernel, data, position, offset):
    """Torch aligns the target to a cache line, which an offset of 64 keeps."""
    target, sums = torch.zeros(offset + len(data) + 64, dtype=torch.uint8), array("Q", [0])
    span = array("Q", [data.data_ptr(), len(data), position])
    kernel.copy_spans(span, array("Q", [target.data_ptr() + offset]), sums, array("Q", [0, 0]), 1)
    assert bytes_of(target) == bytes(offset) + bytes_of(data) + bytes(64)
    assert sums[0] == keyed_sum(bytes_of(data), position)


@needs_kernel
@given(size=st.integers(1, 20_000), position=positions | st.just(1024), offset=st.sampled_from((64, 64, 4, 33)))
def test_each_instruction_set_copies_as_it_sums(kernel, size, position, offset):
    require_exact_copy(kernel, random_tensor((size,), torch.uint8), position, offset)


@needs_kernel
def test_no_thread_leaves_a_shared_copy_before_all_of_it_is_done():
    data = random_tensor((6 << 20,), torch.uint8)
    target, span = torch.empty_like(data), array("Q", [data.data_ptr(), len(data), 0])

    def join(sums, progress):
        native.KERNEL.copy_spans(span, array("Q", [target.data_ptr()]), sums, progress, 1)
        return sums[0]

    with ThreadPoolExecutor(2) as pool:
        for _ in range(50):
            sums = pool.map(join, [array("Q", [0])] * 2, [array("Q", [0, 0])] * 2)
            assert list(sums) == native.KERNEL.sum_spans(span, 1) * 2


@needs_kernel
@pytest.mark.parametrize("threads", [2, 3, 200])
def test_threads_share_a_list_of_tensors(threads):
    parts = [random_tensor((size,), torch.uint8, size) for size in (5, 9_000_001, 0, 70_000, 4_194_304)]
    spans = [number for part in parts for number in (part.data_ptr(), len(part), 7)]
    assert native.KERNEL.sum_spans(spans, threads) == native.KERNEL.sum_spans(spans, 1)


@given(st.integers(1, 3000), st.lists(positions, min_size=1, max_size=3))
def test_the_portable_path_equals_the_definition(run, starts):
    data = random_tensor((len(starts), run), torch.uint8)
    expected = sum(keyed_sum(bytes_of(row), start) for row, start in zip(data, starts, strict=True))
    assert portable.keyed_sum(data, starts).item() & MASK == expected & MASK


@pytest.mark.filterwarnings("ignore:samebits fingerprints")
@given(tensors() | st.just(random_tensor((300_001,), torch.float32)))
def test_values_are_the_same_without_the_kernel(tensor):
    expected = fingerprint({"tensor": tensor, "array": torch.arange(9).numpy()})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(native, "KERNEL", None)
        assert fingerprint({"tensor": tensor, "array": torch.arange(9).numpy()}) == expected


def test_the_portable_path_says_that_it_is_slower():
    code = "import samebits, torch; print(samebits.fingerprint(torch.arange(5)))"
    environment = {**os.environ, "SAMEBITS_PORTABLE": "1"}
    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=True)
    assert result.stdout.strip() == str(fingerprint(torch.arange(5)))
    assert "slower portable path" in result.stderr


@pytest.mark.skipif(
    not (shutil.which("aarch64-linux-gnu-gcc") and shutil.which("qemu-aarch64")),
    reason="needs Debian's gcc-aarch64-linux-gnu and qemu-user",
)
def test_neon_under_emulation(tmp_path):
    (tmp_path / "main.c").write_text(
        f'#include "{SOURCE}"\n#include <stdio.h>\n'
        "int main(void) { static u8 data[30000]; u64 size = fread(data, 1, sizeof data, stdin); puts(samebits_isa());"
        'for (u64 cut = 0; cut < size; cut += 997) printf("%lu\\n", sum_at(data + cut, size - cut, 3 * cut));'
        "static _Alignas(64) u8 copy[30000]; u64 sum = copy_at(copy, data, size, 0);"
        "return sum != sum_at(data, size, 0) || memcmp(copy, data, size); }"
    )
    subprocess.run(["aarch64-linux-gnu-gcc", "-O3", "-static", "main.c"], cwd=tmp_path, check=True)
    data = random.Random(0).randbytes(30_000)
    isa, *sums = subprocess.check_output(["qemu-aarch64", tmp_path / "a.out"], input=data).split()
    assert isa == b"neon"
    assert list(map(int, sums)) == [keyed_sum(data[cut:], 3 * cut) for cut in range(0, len(data), 997)]


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not Path("/usr/include/simde").exists(), reason="needs Debian's libsimde-dev"
)
def test_avx512_with_emulated_intrinsics(tmp_path):
    (tmp_path / "immintrin.h").write_text(
        "#define SIMDE_NO_NATIVE\n#define SIMDE_ENABLE_NATIVE_ALIASES\n#include <simde/x86/avx512.h>\n"
        "#define target(name) unused\n#define __builtin_cpu_supports(name) 1\n"
        "#ifndef _mm512_stream_si512\n#define _mm512_stream_si512 _mm512_store_si512\n#endif\n"
    )
    subprocess.run(["cc", "-O1", "-w", "-shared", "-fPIC", "-I.", SOURCE, "-o", "k.so"], cwd=tmp_path, check=True)
    emulated = native.Kernel(str(tmp_path / "k.so"))
    assert emulated.isa == "avx512"
    data = random.Random(0).randbytes(30_000)
    address = ctypes.cast(data, ctypes.c_void_p).value
    for cut in range(0, len(data), 997):
        assert emulated.sum_spans([address + cut, len(data) - cut, 3 * cut], 1) == [keyed_sum(data[cut:], 3 * cut)]
    require_exact_copy(emulated, random_tensor((30_000,), torch.uint8), 0, 64)
