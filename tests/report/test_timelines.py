"""The timelines of `diagnose` and of `watch`."""

import json
from pathlib import Path

from command_line import samebits, write

from samebits.model.pictures import SAVING
from samebits.watch.chronicle import Chronicle
from samebits.watch.ledger import Ledger

INCIDENT = Path(__file__).parents[2] / "examples" / "incident"


def events_of(folder, *sources):
    pictures = json.loads(samebits(folder, "diagnose", "--json", *sources).stdout)["pictures"]
    return pictures["events"], pictures["left_out"]


def test_events_of_several_sources_are_in_the_order_of_time(tmp_path):
    events, _ = events_of(tmp_path, INCIDENT)
    assert [(e["kind"], e["lane"], e["finding"]) for e in events] == [
        ("fault", "node-1", 0),
        ("symptom", "node-0", 0),
        ("symptom", "node-0", None),
    ]
    assert round(events[1]["time"] - events[0]["time"]) == 602
    for event in events:
        file, line = event["place"].rsplit(":", 1)
        assert Path(file).read_text().splitlines()[int(line) - 1].strip() == event["text"]


def test_harmless_events_do_not_crowd_out_a_fault(tmp_path):
    line = "Mar {:02} 10:00:00 node-{} kernel: NVRM: Xid (PCI:0000:3b:00): {}, pid=7, name=python, Ch 8\n"
    harmless = [line.format(1 + number % 20, number, 63) for number in range(300)]
    write(tmp_path / "kern.log", *sorted(harmless), line.format(25, 999, 79))
    events, left_out = events_of(tmp_path, "kern.log")
    assert (len(events), left_out, events[-1]["lane"], events[-1]["kind"]) == (150, 151, "node-999", "fault")
    assert not any(event["has_year"] for event in events)


def test_the_saves_of_a_long_job_are_thinned_evenly():
    ledger = Ledger()
    chronicle = Chronicle(ledger, None)
    for step in range(1000):
        for rank in range(2):
            chronicle.on_saves({step: (step + rank / 4, step + 0.5)}, offset=10)
    steps = [span.steps[0] for span in ledger.spans if span.kind == SAVING]
    assert (len(steps), ledger.spans_left_out, steps[0], steps[-1]) == (200, 800, 10, 1009)
    assert max(later - earlier for earlier, later in zip(steps, steps[1:], strict=False)) <= 10  # noqa: RUF007
    assert {span.end - span.start for span in ledger.spans} == {0.5}
