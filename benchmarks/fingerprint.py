"""The fingerprint of 256 MiB, beside a plain read of memory, xxh3 and torch.hash_tensor."""

import ctypes
import statistics
import subprocess
import tempfile
from pathlib import Path

import torch
import xxhash
from timing import interleave, ratio, row

import samebits
from samebits.fingerprints import native, portable


def plain_reads(tensor):
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("plain_read.c"), Path(folder, "read.so")
        subprocess.run(["cc", "-O3", "-march=native", "-shared", "-fPIC", source, "-o", library], check=True)
        loaded = ctypes.CDLL(str(library))
    arguments = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_uint64(tensor.nbytes)
    return {name: lambda name=name: loaded[name](*arguments) for name in ("read_one_stream", "read_four_streams")}


def on_host():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    tensor = torch.randn(64 << 20)
    reads = plain_reads(tensor)

    def threaded():
        native.KERNEL.sum_spans((tensor.data_ptr(), tensor.nbytes, 0), threads)

    contenders = {
        "samebits": lambda: samebits.fingerprint(tensor),
        "threaded": threaded,
        "xxh3": lambda: xxhash.xxh3_64_intdigest(tensor.numpy()),
        "hash_tensor": lambda: torch.hash_tensor(tensor),
        "portable": lambda: portable.keyed_sum(tensor),
        **reads,
    }
    seconds = interleave(contenders, rounds=40)
    ours, read = seconds["samebits"], min((seconds[name] for name in reads), key=statistics.median)
    row(
        f"Fingerprint of 256 MiB, one thread, {native.KERNEL.isa}",
        f"{tensor.nbytes / statistics.median(ours) / 1e9:.1f} GB/s",
    )
    row("  speed beside the faster of two plain reads", ratio(read, ours), "at least 0.85x")
    row("  speed beside xxh3", ratio(seconds["xxh3"], ours), "at least 1.0x")
    row("  speed beside torch.hash_tensor", ratio(seconds["hash_tensor"], ours), "at least 2.5x")
    row("  speed beside the portable path", ratio(seconds["portable"], ours))
    row(f"  speed-up on {threads} threads", ratio(ours, seconds["threaded"]))


def on_gpu():
    tensor = torch.randn(256 << 20, device="cuda")
    contenders = {
        "samebits": lambda: samebits.fingerprint(tensor),
        "sum": lambda: tensor.sum().item(),
        "hash_tensor": lambda: torch.hash_tensor(tensor).item(),
    }
    seconds = interleave(contenders, rounds=100)
    row(f"Fingerprint of 1 GiB on {torch.cuda.get_device_name()}", "")
    row("  speed beside torch.sum", ratio(seconds["sum"], seconds["samebits"]))
    row("  speed beside torch.hash_tensor", ratio(seconds["hash_tensor"], seconds["samebits"]))


if __name__ == "__main__":
    on_host()
    if torch.cuda.is_available():
        on_gpu()
