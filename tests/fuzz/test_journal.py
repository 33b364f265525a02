"""The journal of a check that was killed, through the recovery that the next one makes."""

import os
from pathlib import Path

from command_line import write
from fuzz import campaign, mutations
from fuzz.campaign import SAMPLES

from samebits.journal.log import Log
from samebits.runs.store import Store

MORE = """\
{"kind": "left", "path": "/project/new.txt", "signature": [1, 3, 5]}
{"kind": "response", "size": 3, "crc": 7}
{"kind": "fetched", "path": "/project/data", "fetched": true}
{"kind": "refused", "path": "/project/large", "reason": "no room"}
{"kind": "restoring", "path": "/project/best.pt"}
"""


def stays_inside(folder):
    """Undoing a journal changes the files that it names, so one that names any outside is only read."""
    with (log := Log(folder)).locked():
        originals = [*log.originals.values(), *log.superseded]
    paths = [log.header.get("written", "unnamed"), *(original.path for original in originals)]
    paths += [os.path.join(folder, str(original.blob)) for original in originals]
    return all(isinstance(path, str) and Path.cwd() in Path(os.path.abspath(path)).parents for path in paths)


def test_the_journal(tmp_path):
    sound = (SAMPLES / "1" / "journal.jsonl").read_text().rpartition("\n")[0] + "\n" + MORE

    def harness(rng):
        (store := Store(Path(".samebits"), Path.cwd())).create()
        write(store.journal / "5a.copy", "original"), write(store.journal / "heartbeat")
        write(Path("best.pt"), "run"), write(Path("new.txt"), "run")
        data = mutations.of_json_lines(rng, sound.encode())
        (store.journal / "log.jsonl").write_bytes(data.replace(b'"/project', b'"' + os.getcwdb()))
        if stays_inside(str(store.journal)):
            store.recover()

    campaign.run(harness, tmp_path, 100, naming="journal")
