import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

ZYGOTE = str(Path(__file__).parents[1] / "support" / "zygote.py")


@pytest.fixture(scope="session")
def ranks():
    """Gives the command that runs train.py on so many forked ranks."""
    with tempfile.TemporaryDirectory() as folder:
        socket = f"{folder}/socket"
        with subprocess.Popen(
            [sys.executable, ZYGOTE, socket], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        ) as server:
            server.stdout.readline()
            yield lambda size: [sys.executable, "-S", ZYGOTE, socket, str(size), "train.py"]
            server.stdin.close()
