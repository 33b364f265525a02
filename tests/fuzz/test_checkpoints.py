"""Checkpoints of torch, safetensors, DCP and the Checkpointer, through `diff`, `verify`, `export` and `restore`."""

import argparse
import gzip
import io
import json
import pickle
import pickletools
import shutil
import warnings
import zipfile
from pathlib import Path

import numpy
import pytest
import safetensors.torch
import torch
from fuzz import campaign, mutations
from fuzz.campaign import shown

import samebits
from samebits.checkpoint.diff import diff_checkpoints
from samebits.checkpoint.stored.manifest import of_bytes
from samebits.checkpoint.verify import verify_checkpoints

WEIGHT = torch.arange(1.0, 25.0).reshape(4, 6) / 7
TENSORS = {"weight": WEIGHT, "half": torch.ones(3, dtype=torch.bfloat16), "count": torch.tensor(3)}
PLAIN = {
    "array": numpy.arange(6.0).reshape(2, 3),
    "best": numpy.float32(0.5),
    "options": argparse.Namespace(rate=0.1, out=Path("runs"), layers={1, 2}, betas=(0.9, 0.99), name=b"a", z=1j),
}


def saved(**how):
    views = {"turned": WEIGHT.t()[1:], "wide": torch.ones(1).expand(2, 3), "conjugate": torch.tensor([1j]).conj()}
    state = {"model": TENSORS, **views, "own": torch.nn.Parameter(torch.ones(2)), "sparse": torch.eye(2).to_sparse()}
    torch.save(state | PLAIN, file := io.BytesIO(), **how)
    return file.getvalue()


def with_odd_pickle(rng, archive):
    with zipfile.ZipFile(io.BytesIO(archive)) as old, zipfile.ZipFile(file := io.BytesIO(), "w") as new:
        packing = rng.choice([zipfile.ZIP_STORED] * 4 + [zipfile.ZIP_DEFLATED])
        for name in old.namelist():
            data = mutations.of_pickle(rng, old.read(name)) if name.endswith(".pkl") else old.read(name)
            new.writestr(zipfile.ZipInfo(name), data, packing)
    return mutations.of_bytes(rng, file.getvalue()) if packing and rng.random() < 0.5 else file.getvalue()


def with_odd_older_pickle(rng, data):
    file = io.BytesIO(data)
    for _ in range(rng.choice([2, 3, 3, 3, 4])):
        list(pickletools.genops(file))
    return data[: file.tell()] + mutations.of_pickle(rng, file.read())


def with_odd_header(rng, data):
    end = 8 + int.from_bytes(data[:8], "little")
    header = mutations.of_json(rng, data[8:end])
    return len(header).to_bytes(8, "little") + header + data[end:]


FILES = {
    "archive": (saved, with_odd_pickle),
    "older": (lambda: saved(_use_new_zipfile_serialization=False), with_odd_older_pickle),
    "pickle": (lambda: pickle.dumps(PLAIN, 5), mutations.of_pickle),
    "safetensors": (lambda: safetensors.torch.save(TENSORS, {"format": "pt"}), with_odd_header),
}


@pytest.mark.filterwarnings("ignore:invalid .*escape")
@pytest.mark.parametrize("kind", FILES)
def test_files(tmp_path, kind):
    data, weight = FILES[kind][0](), WEIGHT.numpy().tobytes()
    (sound := tmp_path / "sound").write_bytes(data)

    def harness(rng):
        changed = rng.choice([mutations.of_bytes, FILES[kind][1]])(rng, data)
        if is_packed := rng.random() < 0.05:
            changed = mutations.of_bytes(rng, gzip.compress(changed, mtime=0))
        Path("changed").write_bytes(changed)
        report = shown(diff_checkpoints(*rng.sample(["changed", str(sound)], 2)))
        if report.verdict == "same" and weight in data and not is_packed:
            assert weight in changed or zipfile.ZipFile("changed").infolist()[-1].compress_type
        assert diff_checkpoints("changed", "changed").verdict != "different"

    campaign.run(harness, tmp_path, 30, naming="changed")


def test_the_index_of_shards(tmp_path):
    index = {"metadata": {"total_size": 110}, "weight_map": {name: f"{name}.safetensors" for name in TENSORS}}
    (sound := tmp_path / "sound").mkdir()
    for name, tensor in TENSORS.items():
        safetensors.torch.save_file({name: tensor}, sound / f"{name}.safetensors")
    (sound / "model.safetensors.index.json").write_text(json.dumps(index))
    (sound / "config.json").write_text(json.dumps({"layers": [1, 2], "rate": 0.1, "name": "a", "more": {"b": None}}))

    def harness(rng):
        path = rng.choice(sorted(shutil.copytree(sound, Path("changed")).glob("*.json")))
        path.write_bytes(mutations.of_json(rng, path.read_bytes()))
        shown(diff_checkpoints("changed", str(sound)))

    campaign.run(harness, tmp_path, 15, naming="changed")


def job(directory, fill):
    model = torch.nn.Linear(3, 2)
    model.weight.data.fill_(fill), model.bias.data.fill_(fill)
    state = {"model": model, "progress": {"best": fill, "turned": WEIGHT.t() * fill}}
    return state, samebits.Checkpointer(directory, state)


def bits_of(state):
    return samebits.fingerprint([state["model"].state_dict(), state["progress"]])


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    state, checkpoints = job(directory := tmp_path_factory.mktemp("saved"), 2.0)
    with checkpoints:
        checkpoints.save(1)
    return directory, bits_of(state)


def copy_of(directory):
    (step,) = shutil.copytree(directory, Path("changed")).glob("step-*")
    return step


def restored():
    state, checkpoints = job("changed", 5.0)
    with checkpoints, warnings.catch_warnings(), torch.random.fork_rng([]):
        warnings.simplefilter("ignore")
        return checkpoints.restore(), bits_of(state)


def test_the_metadata_of_dcp(tmp_path, ours):
    def harness(rng):
        step = copy_of(ours[0])
        (step / "manifest.json").unlink()
        change = rng.choice([mutations.of_bytes, mutations.of_pickle, mutations.of_pickle])
        (step / ".metadata").write_bytes(change(rng, (step / ".metadata").read_bytes()))
        shown(diff_checkpoints(str(step), str(ours[0] / step.name)))

    campaign.run(harness, tmp_path, 15, naming="changed")


def test_no_damage_to_our_checkpoints_goes_unseen(tmp_path, ours):
    def harness(rng):
        path = rng.choice(sorted(copy_of(ours[0]).iterdir()))
        data = path.read_bytes()
        path.write_bytes(changed := mutations.of_bytes(rng, data))
        assert (shown(verify_checkpoints("changed")).verdict == "healthy") == (changed == data)
        try:
            assert restored() == (1, ours[1])
        except samebits.CheckpointError as error:
            assert changed != data and "changed" in str(error)

    campaign.run(harness, tmp_path, 15, naming="changed")


def rewrite_manifest(step, change):
    """With a fingerprint that is right."""
    fields = json.loads((step / "manifest.json").read_bytes())
    del fields["fingerprint"]
    text = mutations.as_json(change(fields), separators=(",", ":"))
    (step / "manifest.json").write_bytes(text[:-1] + f',"fingerprint":"{of_bytes(text)}"}}'.encode())


@pytest.mark.parametrize(
    ("dim", "size", "said"), [(0, 2**50, r".* model\.weight"), (1, 2**62, "'model.weight' is larger")]
)
def test_no_memory_is_taken_for_a_shape_that_the_pieces_do_not_fill(tmp_path, monkeypatch, ours, dim, size, said):
    def enlarged(fields):
        next(item for item in fields["items"] if item["key"] == "model.weight")["shape"][dim] = size
        return fields

    monkeypatch.chdir(tmp_path)
    rewrite_manifest(copy_of(ours[0]), enlarged)
    with pytest.raises(samebits.CheckpointError, match=f"is damaged: {said}"):
        samebits.export_safetensors("changed", "out")


def test_manifests_with_odd_contents(tmp_path, ours):
    def harness(rng):
        rewrite_manifest(copy_of(ours[0]), lambda fields: mutations.of_tree(rng, fields))
        shown(verify_checkpoints("changed"))
        samebits.export_safetensors("changed", "out") if rng.random() < 0.3 else restored()

    campaign.run(harness, tmp_path, 15)
