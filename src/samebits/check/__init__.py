"""The experiments: one file for each guarantee."""
