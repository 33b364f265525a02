"""Renders reports. Nothing here knows a feature."""
