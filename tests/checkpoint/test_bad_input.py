"""What cannot be read gets a clear error, and nothing in a file is ever run."""

import contextlib
import functools
import gzip
import json
import os
import pickle
import random
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

from samebits.checkpoint.diff import diff_checkpoints
from samebits.model.errors import FormatError, PickledObjectError, UsageError
from samebits.model.findings import Report

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
STATE = {"weight": torch.arange(6.0).reshape(2, 3), "bias": torch.ones(2)}
WRITERS = {
    "zip": torch.save,
    "older": functools.partial(torch.save, _use_new_zipfile_serialization=False),
    "safetensors": save_file,
}


def refusal(path, kind=FormatError):
    with pytest.raises(kind) as caught:
        diff_checkpoints(str(path), str(path))
    assert str(caught.value).count("cannot read") == 1
    return str(caught.value)


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("place", ["zip", "older", "pickle", "folder", "item of DCP", "index of DCP"])
def test_a_pickled_object_is_named_and_not_run(tmp_path, place):
    state, path = {**STATE, "extra": MakesAFolder(tmp_path / "ran")}, tmp_path / "saved"
    if place in WRITERS:
        WRITERS[place](state, path)
    elif place == "pickle":
        path.write_bytes(pickle.dumps(state["extra"]))
    else:
        dcp.save(state if place == "item of DCP" else STATE, checkpoint_id=path)
        if place != "item of DCP":
            (path / ("notes" if place == "folder" else ".metadata")).write_bytes(pickle.dumps(state["extra"]))
    assert f"{os.name}.mkdir" in refusal(path, PickledObjectError)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("writer", ["zip", "older"])
def test_a_whole_model_is_refused_by_its_class(tmp_path, writer):
    WRITERS[writer](torch.nn.Linear(1, 1), tmp_path / "model")
    assert "torch.nn.modules.linear.Linear" in refusal(tmp_path / "model", PickledObjectError)


@pytest.mark.parametrize("packed", [bytes, gzip.compress])
@pytest.mark.parametrize("writer", WRITERS)
def test_a_file_that_is_cut_off_anywhere(tmp_path, writer, packed):
    WRITERS[writer](STATE, tmp_path / "whole")
    data = packed((tmp_path / "whole").read_bytes())
    for size in [*range(16, len(data), 13), len(data) - 1]:
        (tmp_path / "cut").write_bytes(data[:size])
        assert "cut off" in refusal(tmp_path / "cut")


@pytest.mark.parametrize("writer", [*WRITERS, "dcp"])
def test_any_damage_gives_a_report_or_our_own_error(tmp_path, writer):
    for name in ("whole", "damaged"):
        WRITERS.get(writer, lambda state, path: dcp.save(state, checkpoint_id=path))(STATE, tmp_path / name)
    file = tmp_path / "damaged" / ".metadata" if writer == "dcp" else tmp_path / "damaged"
    data, choices, outcomes = file.read_bytes(), random.Random(0), set()
    for _ in range(150):
        place = choices.randrange(len(data))
        file.write_bytes(data[:place] + choices.randbytes(1) + data[place + 1 :])
        try:
            outcomes.add(type(diff_checkpoints(str(tmp_path / "whole"), str(tmp_path / "damaged"))))
        except FormatError:
            outcomes.add(FormatError)
    assert outcomes == {Report, FormatError}


def itself():
    state = {"inner": []}
    state["inner"].append(state)
    return state


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "it is empty"),
        (b"step 1, loss 0.5\n", "neither a record"),
        (b'{"step": 1}', "neither a record"),
        (gzip.compress(b"text"), "neither a record"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (pickle.dumps(itself()), "contains itself"),
        (b"\x80\x02})" + b"\x85" * 100_000 + b"Ns.", "nested more than"),
        (b"[" * 200_000, "nested too deeply"),
        (pickle.dumps(functools.reduce(lambda inner, _: [inner, inner], range(60), [])), "repeats its parts"),
        (b"\x80\x04\x8e" + (1 << 60).to_bytes(8, "little"), "cut off"),
        (pickle.dumps(STATE), "save it with torch.save"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_checkpoint(tmp_path, data, message):
    (tmp_path / "file").write_bytes(data)
    assert message in refusal(tmp_path / "file")


def test_what_is_no_file_or_no_checkpoints_folder(tmp_path):
    assert "No such file" in refusal(tmp_path / "missing")
    assert "holds no checkpoint" in refusal(tmp_path)
    (tmp_path / "optimizer.pt").touch()
    assert "optimizer.pt: it is empty" in refusal(tmp_path)
    os.mkfifo(tmp_path / "a pipe")
    assert "not a regular file" in refusal(tmp_path)
    (tmp_path / "loop").symlink_to(tmp_path)
    assert "contains it" in refusal(tmp_path)


def test_a_tensor_that_expands_beyond_reason(tmp_path):
    torch.save(torch.ones(1).expand(1 << 50), tmp_path / "file")
    assert "expands" in refusal(tmp_path / "file")


@pytest.fixture
def folder(tmp_path):
    dcp.save(STATE, checkpoint_id=tmp_path / "dcp")
    return tmp_path / "dcp"


@contextlib.contextmanager
def index_of(folder):
    metadata = dcp.FileSystemReader(folder).read_metadata()
    yield metadata
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


@pytest.mark.parametrize("way", ["..", "{}"])
def test_an_index_that_points_outside_its_folder(folder, tmp_path, way):
    outside = way.format(tmp_path) + "/outside"
    (folder / "__0_0.distcp").rename(tmp_path / "outside")
    with index_of(folder) as metadata:
        for place in metadata.storage_data.values():
            place.relative_path = outside
    assert "outside its folder" in refusal(folder)
    (folder / "index.json").write_text(json.dumps({"weight_map": {"weight": outside}}))
    assert "outside its folder" in refusal(folder / "index.json")


def test_shards_that_leave_a_gap(folder):
    with index_of(folder) as metadata:
        metadata.state_dict_metadata["weight"].size = torch.Size([4, 3])
    assert "do not make up" in refusal(folder)
    with index_of(folder) as metadata:
        metadata.state_dict_metadata["weight"].chunks *= 2
    assert "do not make up" in refusal(folder)


def test_an_unfinished_dcp_folder(folder):
    data = folder / "__0_0.distcp"
    assert "give its folder" in refusal(data)
    (folder / "__1_0.distcp").write_bytes(b"of an earlier save")
    assert "__1_0.distcp" in diff_checkpoints(str(folder), str(folder)).notes[0]
    data.write_bytes(data.read_bytes()[:-1])
    assert "__0_0.distcp: it is cut off" in refusal(folder)
    data.unlink()
    assert "'__0_0.distcp' is missing" in refusal(folder)
    (folder / ".metadata").unlink()
    assert "writes .metadata last" in refusal(folder)


def test_without_torch(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(UsageError, match="needs torch"):
        diff_checkpoints(str(folder), str(folder))
