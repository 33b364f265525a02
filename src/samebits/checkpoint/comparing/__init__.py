"""What `samebits diff` needs for checkpoints: which values belong together, and how far apart they are."""
