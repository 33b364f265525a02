"""What a node says of itself: its kernel log, and nvidia-smi."""
