"""Tries an installed samebits, outside the checkout. It needs neither pytest nor torch; with torch it runs the demo.

Usage: python smoke.py [--portable]    (--portable: it was installed without a compiler)
"""

import ctypes
import importlib.util
import json
import os
import random
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import samebits
from samebits.fingerprints import definition, native

CHECKOUT = Path(__file__).resolve().parents[2]
PACKAGE = Path(samebits.__file__).parent
PROGRAM = Path(sysconfig.get_path("scripts"), "samebits")


def run(*command, status=0):
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == status, (command, result.returncode, result.stdout, result.stderr)
    assert "Traceback" not in result.stderr, result.stderr
    return result.stdout


def try_kernels(is_portable):
    assert CHECKOUT / "src" not in PACKAGE.parents, "this is the checkout, and not an installed copy"
    assert (PACKAGE.parent / "samebits.pth").is_file()
    if is_portable:
        assert not list(PACKAGE.rglob("*.so"))
        return
    assert native.KERNEL is not None
    assert ctypes.CDLL(str(PACKAGE / "pins" / "accumulation" / "libordered.so")).samebits_write_in_order
    data = random.Random(0).randbytes(300_001)
    address = ctypes.cast(data, ctypes.c_void_p).value
    assert native.KERNEL.sum_spans([address, len(data), 0], threads=2) == [definition.keyed_sum(data)]


def try_commands():
    assert samebits.__version__ in run(PROGRAM, "--version")
    assert "complete" in run(PROGRAM, "completion", "bash")
    text = run(PROGRAM, "diagnose", "--json", "--html", "page.html", CHECKOUT / "examples" / "incident", status=1)
    assert json.loads(text)["findings"][0]["cause"] == "gpu-fault"
    assert "fell off the bus" in Path("page.html").read_text()
    record = CHECKOUT / "tests" / "formats" / "2" / "two-ranks.rec"
    Path("copy.rec").write_bytes(record.read_bytes())
    assert run(PROGRAM, "diff", record, "copy.rec").startswith("same")
    run(PROGRAM, "check", "--", sys.executable, "-c", "open('written', 'w').close()", status=3)
    assert not Path("written").exists()


def try_demo():
    finding = json.loads(run(PROGRAM, "demo", "--json"))["findings"][0]
    assert (finding["cause"], finding["fix"]["proved"]) == ("rng-torch", True)


if __name__ == "__main__":
    has_torch = importlib.util.find_spec("torch") is not None
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        try_kernels("--portable" in sys.argv)
        try_commands()
        if has_torch:
            try_demo()
    print(f"samebits works {'with' if has_torch else 'without'} torch")
