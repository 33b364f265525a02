"""The shared language of host and probe. Standard library only."""
