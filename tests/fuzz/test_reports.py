"""Stored reports, through `samebits report`."""

import gzip
from pathlib import Path

from fuzz import campaign, mutations
from fuzz.campaign import SAMPLES, shown

from samebits.runs.reports import read_report


def test_reports(tmp_path):
    samples = [path.read_bytes() for path in sorted(SAMPLES.glob("1/report*.json"))]

    def harness(rng):
        data = mutations.of_json(rng, rng.choice(samples))
        Path("saved").write_bytes(
            mutations.of_bytes(rng, gzip.compress(data, mtime=0)) if rng.random() < 0.05 else data
        )
        shown(read_report(Path("saved")), is_copied=True)

    campaign.run(harness, tmp_path, 40, naming="saved")
