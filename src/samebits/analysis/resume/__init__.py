"""Pure functions for the resume guarantee: which checkpoints to try, how a resumed run joins, what it lost."""
