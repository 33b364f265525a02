"""Where a baseline lies: a folder for each check of a test, and in it a file for each platform."""

from __future__ import annotations

import hashlib
import json
import re
from pathlib import Path

from ...model.platforms import Platform

FOLDER = "samebits-baselines"
_PLAIN = re.compile(r"[a-z0-9_]{1,60}")
# Libraries such as NumPy are left out: whether they are loaded depends on which other tests have run.
_KEY_VERSIONS = ("torch", "CUDA", "cuDNN")
# CPUs of many names round alike, and the signature shows it. A GPU's size shapes its sums beyond the battery's.
_KEY_HARDWARE = ("architecture", "instruction set", "GPU")


def folder_of(test_file: Path, test: str, name: str) -> Path:
    return test_file.parent / FOLDER / _safe(test_file.stem) / f"{_safe(test)}.{_safe(name)}"


def file_name(platform: Platform) -> str:
    """Platforms that get the same name are expected to give the same bits."""
    key = [
        platform.battery,
        platform.signature,
        platform.threads,
        platform.settings,
        platform.variables,
        [platform.versions.get(name) for name in _KEY_VERSIONS],
        [platform.hardware.get(name) for name in _KEY_HARDWARE],
    ]
    devices = "-".join(sorted(set(platform.signature) - {"cpu"})) or "cpu"
    release = re.match(r"[\d.]*\d|", platform.versions.get("torch", ""))
    label = f"{devices}-torch{release[0] if release else ''}-threads{platform.threads}"
    return f"{label}-{_digest(json.dumps(key, sort_keys=True))}.json"


def _safe(text: str) -> str:
    """Distinct texts get distinct names, also on file systems that ignore case."""
    if _PLAIN.fullmatch(text):
        return text
    return f"{re.sub(r'[^A-Za-z0-9_]+', '-', text)[:60].strip('-') or '_'}-{_digest(text)}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:10]
