"""Why a resume may not be exact, and what to do about it."""

from __future__ import annotations

import warnings

from ....model.errors import CheckpointWarning

OWN_ITER = (
    "its class has an __iter__ of its own, and batches that it fetches ahead would be skipped. "
    "Use a plain DataLoader, and do that work in the training loop"
)
OWN_ITERATORS = "its class makes its own iterators, so its position is not saved. Use a plain DataLoader"
BEGUN_BEFORE = (
    "it was iterated before the Checkpointer was made, and the position of that iterator and its workers is not "
    "saved. Make the Checkpointer before the first iter() of the loader"
)
LOADED_BY_PROGRAM = (
    "the program called its load_state_dict, and the position in that epoch is not saved. Leave that to the "
    "Checkpointer"
)
UNORDERED = "with in_order=False the order of its batches depends on timing. Leave in_order at True"
CYCLE = (
    "itertools.cycle repeats batches from its own memory, which is not saved. "
    "Use a generator that says `while True: yield from loader`"
)
TWO_ITERATORS = "two of its iterators are in use at once, and only one is saved. Give each a DataLoader of its own"
OTHER_THREAD = (
    "another thread fetches its batches, and those that it has fetched ahead would be skipped. "
    "Iterate over it in the thread that saves, and prefetch with num_workers"
)
RARE_SNAPSHOTS = "its dataset's state is not taken at every batch. Leave snapshot_every_n_steps at 1"
CHANGED = (
    "{what} changed since the save, so it goes on at the same share of the epoch, and may repeat or miss samples. "
    "For the same bits, resume with the same settings"
)
NOT_REPEATED = (
    "its {what} did not repeat what it gave before the save. "
    "Have it draw from a generator that it keeps as an attribute, or seed it by the epoch"
)
LOST_GENERATORS = "these generators were saved but no longer exist: {names}. Make them in __init__"
SKIPPED_REST = (
    "the save came after batch {delivered} of an epoch, but the loop has gone on to the next epoch. "
    "Begin the loop at the epoch of the save"
)
EPOCH_WENT_BACK = (
    "the save came in the sampler's epoch {saved}, but the next epoch is set to {now}. "
    "Count epochs from the steps that restore() returns"
)
PEEKED = (
    "the first iterator after restore() took the saved position and was dropped after one batch. "
    "Look at sample batches before restore()"
)
NO_SOURCE = (
    "the save came after an epoch's last batch, and without the program's source it is not clear whether the loop "
    "has moved on. Run the program from a file"
)


class Warner:
    """Says each thing once."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._said: set[str] = set()

    def __call__(self, flaw: str) -> None:
        if flaw not in self._said:
            self._said.add(flaw)
            warnings.warn(f"The loader {self.name!r} will not resume exactly: {flaw}.", CheckpointWarning, stacklevel=2)
