"""The stored baselines behind the fixture `samebits_baseline`."""
