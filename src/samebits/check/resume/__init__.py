"""The resume guarantee: a run that was stopped and resumed equals the uninterrupted run."""
