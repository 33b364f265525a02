"""What the library raises can be caught by a public name, and a wrong argument is named."""

import warnings

import pytest
import torch

import samebits
import samebits.testing
from samebits import Checkpointer, InvariantDataParallel, ShardError, UsageError

MODEL = torch.nn.Linear(2, 2)
STATE = {"model": MODEL}
WRONG = {
    "directory must be a path": (UsageError, lambda: Checkpointer(STATE, "saves")),
    "timeout must be a positive number, not None": (UsageError, lambda: InvariantDataParallel(MODEL, 2, timeout=None)),
    "checkpoint must be a path": (UsageError, lambda: samebits.export_safetensors(STATE, "model.safetensors")),
    "file must be a path": (UsageError, lambda: samebits.export_safetensors("saves", None)),
    "For a seed": (UsageError, lambda: samebits.pin(42)),
    "must be a dense tensor": (ShardError, lambda: samebits.fingerprint_shard([1.0], [0], [1])),
    "offsets must have": (ShardError, lambda: samebits.fingerprint_shard(torch.ones(2), [4 / 2], [4])),
    "whole_shape must have": (ShardError, lambda: samebits.fingerprint_shard(torch.ones(2), [0], 4)),
    "what fingerprint_shard has returned": (ShardError, lambda: samebits.combine_shards([torch.ones(2)])),
    "pass its state_dict": (samebits.UnsupportedValueError, lambda: samebits.fingerprint(MODEL)),
}


@pytest.mark.parametrize("message", WRONG)
def test_a_wrong_argument_is_named(message):
    kind, call = WRONG[message]
    with pytest.raises(kind, match=message):
        call()


@pytest.mark.parametrize("package", [samebits, samebits.testing])
def test_every_public_name_is_there(package):
    assert [getattr(package, name).__name__ for name in package.__all__] == package.__all__


def test_errors_and_warnings_each_have_one_root():
    for name in samebits.__all__:
        if name.endswith("Error"):
            assert issubclass(getattr(samebits, name), samebits.SamebitsError)
        elif name.endswith("Warning"):
            with warnings.catch_warnings(), pytest.raises(UserWarning):
                warnings.simplefilter("error", samebits.SamebitsWarning)
                warnings.warn("", getattr(samebits, name), stacklevel=1)
