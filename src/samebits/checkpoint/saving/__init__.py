"""From live tensors to a durable checkpoint."""
