"""Compiles the fingerprint kernel into the wheel. Without a compiler the wheel is pure Python."""

import os
import shlex
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SOURCE = "src/samebits/fingerprints/kernel.c"
LIBRARY = "src/samebits/fingerprints/libkernel.so"


class KernelHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        Path(self.root, LIBRARY).unlink(missing_ok=True)
        compiler = shlex.split(os.environ.get("CC", "cc"))
        flags = ["-O3", "-std=gnu11", "-shared", "-fPIC", "-pthread"]
        try:
            subprocess.run([*compiler, *flags, SOURCE, "-o", LIBRARY], cwd=self.root, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"The C kernel was not built ({error}); fingerprints will be slower.")
            return
        # The library links to neither Python nor torch, so one wheel serves every version of both.
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data.update(pure_python=False, tag=f"py3-none-{platform}")
        build_data["artifacts"].append(LIBRARY)
