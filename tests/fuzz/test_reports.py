"""Stored reports, through `samebits report`, and what the process of a judged kernel says."""

import gzip
import json
from dataclasses import asdict
from pathlib import Path

from fuzz import campaign, mutations
from fuzz.campaign import SAMPLES, shown

from samebits.model import pictures
from samebits.runs.reports import read_report
from samebits.testing.kernels.events import Account

NOON = 1_773_057_600.0
ROWS = (pictures.MapRow("a", "=+#"), pictures.MapRow("b", "==."))
PICTURES = [
    pictures.Pictures(
        pictures.Divergence(
            2, ("a", "b"), 0, ((1, 2.0, 2.0), (2, 1.0, 1.5), (3, 0.5, None)), True, (1, 2, 3), ROWS, ROWS
        )
    ),
    pictures.Pictures(
        spans=(pictures.Span("starting", NOON, NOON + 5), pictures.Span("training", NOON + 5, NOON + 60, (1, 9)))
    ),
    pictures.Pictures(
        events=tuple(pictures.Event("fault", "node-1", "gone", NOON + at, True, "a:1", "Xid", 0) for at in (0, 9))
    ),
]


def test_reports(tmp_path):
    samples = [path.read_bytes() for path in sorted(SAMPLES.glob("1/report*.json"))]

    def harness(rng):
        data = rng.choice(samples)
        if rng.random() < 0.5:
            data = mutations.as_json(
                json.loads(data) | {"pictures": mutations.of_tree(rng, asdict(rng.choice(PICTURES)))}
            )
        else:
            data = mutations.of_json(rng, data)
        Path("saved").write_bytes(
            mutations.of_bytes(rng, gzip.compress(data, mtime=0)) if rng.random() < 0.05 else data
        )
        shown(read_report(Path("saved")), is_copied=True)

    campaign.run(harness, tmp_path, 40, naming="saved")


def test_the_events_of_a_judged_kernel(tmp_path):
    report = json.loads((SAMPLES / "1" / "report-of-kernel.json").read_bytes())
    events = [
        {"activity": {"doing": "a"}},
        {"trial": report["candidates"][0]["trials"][0]},
        {"finding": report["findings"][0]},
    ]

    def harness(rng):
        lines = mutations.of_json_lines(rng, b"\n".join(map(mutations.as_json, events)))
        Path("events").write_bytes(lines + b'{"done": true}\n')
        (account := Account(Path("events"))).catch_up()
        assert account.events[-1].done

    campaign.run(harness, tmp_path, 40)
