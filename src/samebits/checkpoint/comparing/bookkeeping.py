"""What frameworks save about where, when and with what a run took place. It is shown, but decides no verdict."""

from __future__ import annotations

import re

from ..reading.safetensors import METADATA
from ..reading.values import Leaves, gather

_CALLBACK = r"callbacks\.\w*(Checkpoint|Timer)(\{.*\})?"
_BOOKKEEPING = re.compile(
    rf"""(^|\.)(
        trainer_state\.(best_model_checkpoint|log_history\.\d+\.\w+_(runtime|per_second|preparation_time))
      | training_args\.(output_dir|logging_dir|run_name|resume_from_checkpoint)
      | (generation_)?config\.(transformers_version|_name_or_path)
      | pytorch-lightning_version
      | {_CALLBACK}\.(dirpath|(best|kth_best|last)_model_path|time_elapsed\.\w+)
    )$""",
    re.VERBOSE,
)
_FOLDER_IN_KEY = re.compile(rf"({_CALLBACK}\.best_k_models\.).*[/\\]")
_SECRET = re.compile(r"(^|[._])(token|secret|password|api_?key|access_key)$", re.IGNORECASE)
_MAX_NAME = 2000  # no framework's is longer, and the patterns could take long on such a one


def is_bookkeeping(name: str) -> bool:
    return len(name) < _MAX_NAME and _BOOKKEEPING.search(name) is not None


def is_annotation(name: str) -> bool:
    """The free text in the header of a safetensors file, which loading it does not return."""
    return name.startswith(f"{METADATA}.") or f".{METADATA}." in name


def bookkeeping_key(name: str) -> str:
    """The short end of such a name."""
    return "time_elapsed" if ".time_elapsed." in name else name.rpartition(".")[2]


def may_be_secret(name: str) -> bool:
    return _SECRET.search(name) is not None


def without_folders_in_keys(leaves: Leaves) -> Leaves:
    """Lightning keeps the scores of its best checkpoints under their full paths."""
    return gather(
        (_FOLDER_IN_KEY.sub(r"\1", name) if "best_k_models" in name and len(name) < _MAX_NAME else name, value)
        for name, value in leaves.items()
    )
