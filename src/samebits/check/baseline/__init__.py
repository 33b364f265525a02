"""The baseline guarantee: a run equals a record, another program, or itself on another kind of machine."""
