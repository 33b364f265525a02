"""Records, recordings and traces, through `diff`, `diagnose` and the readers of `check`."""

import gzip
import zlib
from dataclasses import replace
from pathlib import Path

from fuzz import campaign, mutations
from fuzz.campaign import SAMPLES, shown
from incidents import diagnose

from samebits.check.diff_records import diff_records
from samebits.model.recordings import FRAME_KEY, KEY_BYTES
from samebits.model.records import FILE_HEADER, FRAME_HEADER, Kind, frame_check
from samebits.model.traces import CHUNK_HEADER
from samebits.runs import reading
from samebits.runs.recording import read_recording, write_recording

RECORD = SAMPLES / "1" / "traced.record"
RECORDINGS = [SAMPLES / "2" / "two-ranks.rec", SAMPLES / "2" / "restarted.rec"]


def forged(rng, data):
    """With a changed frame whose CRC is right."""
    lead, skipped = (b"", 0) if data[8] == 1 else (FRAME_KEY, KEY_BYTES)
    parts, position = [data[: FILE_HEADER.size]], FILE_HEADER.size
    while (start := data.find(lead, position)) in range(len(data)):
        end = start + len(lead) + FRAME_HEADER.size + FRAME_HEADER.unpack_from(data, start + len(lead))[1]
        parts += [data[position:start], data[start:end]]
        position = end
    for place in rng.sample(range(2, len(parts), 2), rng.choice([1, 1, 2])):
        kind, payload = parts[place][len(lead) :][:1], parts[place][len(lead) + FRAME_HEADER.size :]
        payload = payload[:skipped] + changed_payload(rng, kind, payload[skipped:])
        parts[place] = lead + FRAME_HEADER.pack(kind, len(payload), frame_check(kind, payload)) + payload
    if rng.random() < 0.2:
        parts[1:] = mutations.of_list(rng, parts[1:])
    return b"".join(parts) + data[position:]


def changed_payload(rng, kind, payload):
    if kind == b"T" and rng.random() < 0.9:
        (step, size), body = CHUNK_HEADER.unpack_from(payload), zlib.decompress(payload[CHUNK_HEADER.size :])
        tables, words = body[:size], body[size:]
        if rng.random() < 0.5:
            return CHUNK_HEADER.pack(step, size) + zlib.compress(tables + mutations.of_bytes(rng, words))
        tables = mutations.of_json(rng, tables)
        return CHUNK_HEADER.pack(step, len(tables)) + zlib.compress(tables + words)
    if kind == b"C":
        channel, _, table = payload.partition(b"\n")
        if table and not table[1] & 0x20 and rng.random() < 0.5:  # that bit stands for a dictionary
            return channel + b"\n" + zlib.compress(mutations.of_json(rng, zlib.decompress(table)))
        return mutations.of_json(rng, channel) + b"\n" + table
    return (mutations.of_bytes if kind in b"ST" or not payload else mutations.of_json)(rng, payload)


def test_damage_is_neither_a_difference_nor_hides_one(tmp_path):
    first, second = read_recording(RECORDINGS[0]).trainers
    last = second.steps[-1]
    bits = [value ^ (slot.kind is Kind.WEIGHT) for slot, value in last.by_slot().items()]
    other = replace(second, steps=[*second.steps[:-1], replace(last, fingerprints=bits)])
    write_recording(tmp_path / "other.rec", [first, other])
    assert diff_records(str(RECORDINGS[0]), str(tmp_path / "other.rec")).verdict == "different"

    def harness(rng):
        sound = rng.choice([RECORD, *RECORDINGS, RECORDINGS[0]])
        data = gzip.compress(sound.read_bytes(), mtime=0) if rng.random() < 0.1 else sound.read_bytes()
        Path("damaged").write_bytes(mutations.of_bytes(rng, data))
        if sound == RECORDINGS[0]:
            assert diff_records("damaged", str(tmp_path / "other.rec")).verdict != "same"
        assert shown(diff_records("damaged", str(sound))).verdict != "different"

    campaign.run(harness, tmp_path, 30, naming="damaged")


def test_frames_with_odd_contents(tmp_path):
    def harness(rng):
        sound = rng.choice([RECORD, *RECORDINGS])
        Path("forged").write_bytes(forged(rng, sound.read_bytes()))
        other = rng.choice(["forged", str(sound)])
        shown(diagnose(".") if rng.random() < 0.15 else diff_records(*rng.sample(["forged", other], 2)))
        write_recording("again", read_recording("forged").trainers)

    campaign.run(harness, tmp_path, 30, naming="forged")


def test_traces_and_samples(tmp_path):
    def harness(rng):
        Path("forged").write_bytes(rng.choice([forged, forged, mutations.of_bytes])(rng, RECORD.read_bytes()))
        reading.read_trace("forged", 2), reading.read_samples("forged", 2), reading.read_events("forged")

    campaign.run(harness, tmp_path, 100, naming="forged")
