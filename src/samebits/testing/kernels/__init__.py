"""The host's side of `samebits kernel`: a process for each candidate, its limits, and the report. No torch."""
