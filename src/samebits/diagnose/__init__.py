"""Why a job died: one reader for each kind of evidence, and the rules that join them (docs/reference/diagnose.md)."""

DEFAULT_IDLE_PERCENT, DEFAULT_IDLE_MINUTES = 1.0, 35.0
