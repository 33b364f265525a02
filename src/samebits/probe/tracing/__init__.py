"""The op-by-op trace of a window of steps, and the reproducer of one op."""
