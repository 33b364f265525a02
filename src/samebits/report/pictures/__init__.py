"""Lays out a report's pictures, in percent of their frames. The templates draw them."""
