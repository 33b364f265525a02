"""Launches, stops and stores runs, and reads their records."""
