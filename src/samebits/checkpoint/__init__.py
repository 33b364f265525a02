"""The Checkpointer, and the verifying, exporting and comparing of checkpoints, also those of other libraries."""
