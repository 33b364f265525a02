"""Checkpoints: reading those of other libraries, and comparing them by content."""
