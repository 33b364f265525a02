"""Compares the ranks of one run with each other: what they share, where they part, and why."""
