"""What the probe watches for the replicas guarantee. `probe/sharing.py` puts it together."""
