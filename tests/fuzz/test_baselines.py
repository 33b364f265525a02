"""The files of the fixture `samebits_baseline`, through its comparison."""

from pathlib import Path

from fuzz import campaign, mutations
from fuzz.campaign import SAMPLES, shown

from samebits.testing.baselines import files
from samebits.testing.baselines.comparing import compare

SOUND = SAMPLES / "1" / "baseline.json"


def test_baselines(tmp_path):
    now = files.read(SOUND, "sound")

    def harness(rng):
        Path("stored").write_bytes(rng.choice([mutations.of_json, mutations.of_text])(rng, SOUND.read_bytes()))
        if report := compare(files.read(Path("stored"), "stored"), now):
            shown(report)

    campaign.run(harness, tmp_path, 60, naming="stored")
