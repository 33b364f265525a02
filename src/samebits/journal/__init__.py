"""Keeps the originals of what a run changes, and puts them back. Standard library only."""
