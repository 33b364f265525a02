"""Checkpoints where they lie: their folders, manifests and storage. Nothing here imports torch."""
