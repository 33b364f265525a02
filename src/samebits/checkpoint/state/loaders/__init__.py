"""The exact position of a DataLoader. docs/reference/loaders.md says what is exact and what warns."""

from .position import Position, follow

__all__ = ["Position", "follow"]
