"""Which writes are undone, which stay, and which are not allowed."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Iterable, Mapping

from ..model.plan import Plan

# Variables that name a cache, with the parts of it that hold nothing but downloads and compiled code.
_CACHE_VARIABLES = {
    "HF_HOME": ("hub", "datasets", "modules", "assets", "xet"),
    "TORCH_HOME": ("hub",),
    **dict.fromkeys(
        (
            *("HF_HUB_CACHE", "HF_DATASETS_CACHE", "HUGGINGFACE_HUB_CACHE", "TRANSFORMERS_CACHE", "KAGGLEHUB_CACHE"),
            *("TIKTOKEN_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"),
            *("CUDA_CACHE_PATH", "UV_CACHE_DIR", "PIP_CACHE_DIR", "PYTHONPYCACHEPREFIX"),
        ),
        ("",),
    ),
}
_CACHE_NAME = re.compile(
    r"cache|hub|hf|hugging|transformers|datasets|modules|assets|xet|triton|inductor|ext|uv|pip", re.I
)
_USER_CACHES = ("huggingface", "torch", "torch_extensions", "kagglehub", "matplotlib", "miopen", "pip", "uv")
_HOME_CACHES = (".triton", ".nv", ".local/share/uv", "nltk_data", "tensorflow_datasets", "scikit_learn_data")
_TOOL_FOLDERS = re.compile(
    r"/\.venv(/|$)"  # which `uv run` builds
    r"|/lib/python3[^/]*/(.+/)?__pycache__(/|$)"
    r"|/(models|datasets)--[^/]+/(blobs|snapshots|refs|\.no_exist)(/|$)"  # a Hugging Face cache, wherever it is
)


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def is_virtual(path: str) -> bool:
    """Devices and the kernel's own files, which hold nothing to keep."""
    return path.startswith(("/proc/", "/sys/", "/dev/")) and not path.startswith("/dev/shm/")


def cache_folders(environment: Mapping[str, str], working_directory: str) -> list[str]:
    """Where well-known tools keep what they would otherwise download or compile again for each run."""
    home = environment.get("HOME") or os.path.expanduser("~")
    user_cache = environment.get("XDG_CACHE_HOME") or os.path.join(home, ".cache")
    temporary = tempfile.gettempdir()
    folders = [os.path.join(user_cache, name) for name in _USER_CACHES]
    folders += [os.path.join(home, name) for name in _HOME_CACHES]
    folders += [os.path.join(temporary, name) for name in ("data-gym-cache", f"torchinductor_{_user_name()}")]
    for variable, parts in _CACHE_VARIABLES.items():
        named = [
            os.path.join(os.path.expanduser(environment[variable]), part) for part in parts if environment.get(variable)
        ]
        # People also point these variables at a whole scratch folder, which holds their checkpoints too.
        folders += [folder for folder in named if _CACHE_NAME.search(os.path.basename(folder.rstrip("/")))]
    real = [os.path.realpath(folder) for folder in folders]
    return [folder for folder in real if not is_within(working_directory, folder)]


def _user_name() -> str:
    import getpass

    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return f"uid_{os.getuid()}"


class Scope:
    """Sorts the real, absolute paths that a run writes to."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._kept = _as_prefixes(plan.kept)
        self._caches = _as_prefixes(plan.caches)
        self._own = _as_prefixes([plan.records, plan.out, plan.trackers])

    def is_protected(self, path: str) -> bool:
        """The store holds the originals, so the job may neither change it nor move it away."""
        store = self._plan.store
        return is_within(store, path) or (is_within(path, store) and not (path + "/").startswith(self._own))

    def is_in_cache(self, path: str) -> bool:
        return (path + "/").startswith(self._caches)

    def is_undone(self, path: str) -> bool:
        if self._plan.after and is_within(path, self._plan.out):  # the next resumption must find the same checkpoint
            return True
        if is_virtual(path) or is_within(path, self._plan.store) or (path + "/").startswith(self._kept):
            return False
        tool_folder = _TOOL_FOLDERS.search(path)
        return tool_folder is None or is_within(self._plan.working_directory, path[: tool_folder.end()].rstrip("/"))


def _as_prefixes(folders: Iterable[str]) -> tuple[str, ...]:
    return tuple(folder.rstrip("/") + "/" for folder in folders)
