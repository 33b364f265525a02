"""What `samebits survey` found out about one of PyTorch's ops."""

from __future__ import annotations

from dataclasses import dataclass

FORWARD, BACKWARD = "forward", "backward"
CURES, RAISES, DOES_NOT_CURE = "cures", "raises", "does not cure"


@dataclass(frozen=True)
class SurveyedOp:
    """One direction of one op. False means "not seen to vary", and None that it was not or could not be tried."""

    name: str
    direction: str = FORWARD
    group: str = ""
    inputs: tuple[str, ...] = ()  # the dtype and shape of each
    runs: int = 0  # on the same inputs, with the same settings
    results: int = 0  # distinct ones among those
    varies_between_runs: bool | None = None
    varies_with_threads: bool | None = None
    varies_with_batch: bool | None = None
    deterministic_mode: str | None = None  # of an op that was not seen to race, only whether it raises
    listed: bool | None = None  # for this device and direction, by torch.use_deterministic_algorithms' docstring
    error: str | None = None  # why it could not be surveyed

    @property
    def varies(self) -> bool:
        return bool(self.varies_between_runs or self.varies_with_threads or self.varies_with_batch)
