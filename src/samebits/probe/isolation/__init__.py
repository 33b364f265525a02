"""Keeps the runs of a check apart from each other, and away from the user's files and trackers."""
