"""`samebits survey`: which of PyTorch's ops vary on this machine."""
