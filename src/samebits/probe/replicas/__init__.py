"""What the probe watches for the replicas guarantee. `watch.py` puts it together."""
