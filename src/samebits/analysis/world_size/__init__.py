"""Compares runs that have different numbers of ranks."""
