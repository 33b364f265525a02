"""DCGM metrics."""
