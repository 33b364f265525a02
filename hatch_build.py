"""Compiles the C kernels into the wheel. Without a compiler the wheel is pure Python."""

import os
import shlex
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# Each source, with what is slower without it.
SOURCES = {
    "src/samebits/fingerprints/kernel.c": "fingerprints",
    "src/samebits/pins/accumulation/ordered.c": "the pin ordered-accumulation",
}


class KernelHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        compiler = shlex.split(os.environ.get("CC", "cc"))
        flags = ["-O3", "-std=gnu11", "-shared", "-fPIC", "-pthread"]
        for source, purpose in SOURCES.items():
            library = str(Path(source).with_name(f"lib{Path(source).stem}.so"))
            Path(self.root, library).unlink(missing_ok=True)
            try:
                subprocess.run([*compiler, *flags, source, "-o", library, "-lm"], cwd=self.root, check=True)
            except (OSError, subprocess.CalledProcessError) as error:
                self.app.display_warning(f"A C kernel was not built ({error}); {purpose} will be slower.")
                continue
            # The library links to neither Python nor torch, so one wheel serves every version of both.
            platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data.update(pure_python=False, tag=f"py3-none-{platform}")
            build_data["artifacts"].append(library)
