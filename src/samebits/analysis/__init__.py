"""Pure functions over records: compare, align, and find where a difference began."""
