"""What the probe is to do about checkpoints."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ResumePlan:
    stops: bool = False  # the run is to be resumed, so it must not go on after its last step

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> ResumePlan:
        return cls(**fields)
