"""`samebits --help`, beside starting Python and importing torch."""

import subprocess
import sys

from timing import interleave, ratio, row


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True)


if __name__ == "__main__":
    imported = {
        line.split("|")[-1].strip()
        for line in python("-X", "importtime", "-m", "samebits", "--help").stderr.splitlines()
    }
    contenders = {"help": lambda: python("-m", "samebits", "--help"), "torch": lambda: python("-c", "import torch")}
    seconds = interleave(contenders, rounds=7, warm_up=1)
    row("samebits --help", "imports torch" if "torch" in imported else "imports no torch", "imports no torch")
    row("  time beside importing torch", ratio(seconds["help"], seconds["torch"]))
