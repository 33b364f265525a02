"""Watches saves and loads, and puts back the state that a resume has lost."""
