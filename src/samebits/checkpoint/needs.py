"""The command line may be installed without torch."""

from __future__ import annotations

import importlib.util

from ..model.errors import UsageError
from ..model.installing import install_command


def require_torch(purpose: str) -> None:
    if importlib.util.find_spec("torch") is None:
        raise UsageError(f"{purpose} needs torch in the Python that runs samebits: {install_command('torch')}")
