"""From a stored checkpoint to verified tensors."""
