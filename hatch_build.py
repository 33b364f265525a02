"""Compiles the C kernels into the wheel. Without a compiler the wheel is pure Python."""

import os
import shlex
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# Each source under src, with what is slower without it.
SOURCES = {
    "samebits/fingerprints/kernel.c": "fingerprints",
    "samebits/pins/accumulation/ordered.c": "the pin ordered-accumulation",
}
# Not CFLAGS: a user's -ffast-math would change the bits, and -march=native would tie the library to one node.
FLAGS = ["-O3", "-std=gnu11", "-shared", "-fPIC", "-pthread"]


class KernelHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="samebits-build-")
        # Only an editable install builds in the checkout, which may be read-only, or in use by such an install.
        is_editable = version == "editable"
        folder = Path(self.root, "src") if is_editable else Path(self._scratch.name)
        for source, purpose in SOURCES.items():
            name = Path(source).with_name(f"lib{Path(source).stem}.so")
            if why := _compile(Path(self.root, "src", source), folder / name):
                self.app.display_info(f"{name.name} was left out ({why}): {purpose} will be slower, with equal bits.")
                continue
            # The library links to neither Python nor torch, so one wheel serves every version of both.
            platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data.update(pure_python=False, tag=f"py3-none-{platform}")
            if not is_editable:
                build_data["force_include"][str(folder / name)] = name.as_posix()

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()


def _compile(source: Path, library: Path) -> str | None:
    """Why it could not be done, if so."""
    library.parent.mkdir(parents=True, exist_ok=True)
    library.unlink(missing_ok=True)
    compiler = shlex.split(os.environ.get("CC", "")) or [next(filter(shutil.which, ("cc", "gcc", "clang")), "cc")]
    command = [*compiler, *FLAGS, source.name, "-o", str(library), "-lm"]
    try:
        ran = subprocess.run(command, cwd=source.parent, capture_output=True, text=True, errors="replace")
    except OSError:
        return f"there is no compiler {compiler[0]}"
    if ran.returncode == 0 and library.is_file():
        return None
    return next((line for line in ran.stderr.splitlines() if "error" in line), f"{compiler[0]} could not build it")
