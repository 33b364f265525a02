"""The other forms in which stock DCP writes a folder."""

import subprocess

import pytest
import torch
import torch.distributed.checkpoint as dcp
from command_line import TORCHRUN, write
from torch.distributed.checkpoint.filesystem import SerializationFormat

from samebits.checkpoint.diff import diff_checkpoints
from samebits.model.errors import FormatError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def state(weight=1.0, step=3):
    return {"model": {"w": torch.full((2, 3), weight), "b": torch.arange(4), "none": torch.zeros(0)}, "step": step}


class AsRank(dcp.FileSystemWriter):
    def __init__(self, path, rank):
        super().__init__(path)
        self.as_rank = rank

    def set_up_storage_writer(self, is_coordinator, *args, **kwargs):
        super().set_up_storage_writer(is_coordinator, rank=self.as_rank, use_collectives=False)


def save_apart(folder, *states):
    for rank, own in enumerate(states):
        dcp.save(own, storage_writer=AsRank(folder, rank), no_dist=True, use_collectives=False)


@pytest.fixture
def differences(tmp_path):
    def from_the_plain(folder):
        report = diff_checkpoints(str(tmp_path / "plain.pt"), str(folder), ())
        names = sorted(entry.name for finding in report.findings for entry in finding.entries)
        assert report.verdict == ("different" if names else "same")
        return names

    torch.save(state(), tmp_path / "plain.pt")
    return from_the_plain


@pytest.mark.parametrize(("weight", "expected"), [(1.0, []), (2.0, ["model.w"])])
def test_data_in_the_format_of_safetensors(tmp_path, differences, weight, expected):
    writer = dcp.FileSystemWriter(tmp_path / "a", serialization_format=SerializationFormat.SAFETENSORS)
    dcp.save(state(weight), storage_writer=writer, no_dist=True)
    assert differences(tmp_path / "a") == expected


def test_of_the_copies_that_ranks_save_apart_only_those_that_differ_are_kept(tmp_path, differences):
    save_apart(tmp_path / "a", state(), state(), state())
    save_apart(tmp_path / "b", state(), state(weight=2.0), state(step=4))
    assert (differences(tmp_path / "a"), differences(tmp_path / "b")) == ([], ["rank1.model.w", "rank2.step"])
    (tmp_path / "a" / "__1.metadata").unlink()
    with pytest.raises(FormatError, match=r"__1\.metadata' is missing"):
        differences(tmp_path / "a")


def test_indices_that_dcp_would_not_load_are_not_read(tmp_path, differences):
    save_apart(tmp_path / "a", state(2.0), state(2.0))
    dcp.save(state(), checkpoint_id=tmp_path / "a", no_dist=True)
    (tmp_path / "a" / ".metadata.tmp").write_bytes((tmp_path / "a" / ".metadata").read_bytes()[:200])
    assert differences(tmp_path / "a") == []


@pytest.mark.slow
def test_shards_that_ranks_save_apart(tmp_path, differences):
    script = """
    import torch, torch.distributed.checkpoint as dcp
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
    mesh = init_device_mesh("cpu", (3,))
    model = {"w": distribute_tensor(torch.ones(2, 3), mesh, [Shard(0)]), "b": torch.arange(4), "none": torch.zeros(0)}
    dcp.save({"model": model, "step": 3}, checkpoint_id="a", use_collectives=False)
    torch.distributed.destroy_process_group()
    """
    write(tmp_path / "train.py", script)
    subprocess.run([*TORCHRUN, "--nproc-per-node=3", "train.py"], cwd=tmp_path, check=True, capture_output=True)
    assert differences(tmp_path / "a") == []
