"""Reads checkpoints as inert data, with the standard library only. Tensors stay in their files."""
