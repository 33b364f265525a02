"""How to add a package to the environment that samebits itself runs in."""

from __future__ import annotations

import importlib.util
import os
import shlex
import shutil
import sys


def install_command(package: str) -> str:
    """Under pipx or `uv tool`, a plain `pip install` would go to another environment, and the error would stay."""
    if os.path.isfile(os.path.join(sys.prefix, "pipx_metadata.json")):
        return shlex.join(["pipx", "inject", os.path.basename(sys.prefix), package])
    if importlib.util.find_spec("pip") is None:
        return shlex.join(["uv", "pip", "install", "--python", sys.executable, package])
    if os.path.dirname(shutil.which("pip") or "") == os.path.dirname(sys.executable):
        return shlex.join(["pip", "install", package])
    return shlex.join([sys.executable, "-m", "pip", "install", package])
