"""What `samebits survey` found out about one of PyTorch's ops."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class SurveyedOp:
    name: str
