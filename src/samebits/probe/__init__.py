"""Our code inside the training process. It is loaded by path, and needs the standard library and torch only."""
