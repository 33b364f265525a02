"""Nobody is locked in."""

import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
from click.testing import CliRunner
from safetensors.torch import load_file
from small_job import Job, flip_in
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import samebits
from samebits.checkpoint.diff import diff_checkpoints
from samebits.checkpoint.saving.archives import frame
from samebits.cli.export import export
from samebits.model.errors import UsageError

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
STOCK = ("model", "optimizer", "scheduler", "scaler")


def bits_of(job):
    return samebits.fingerprint([job.state[name].state_dict() for name in STOCK])


def test_stock_dcp_opens_it(tmp_path):
    job = Job(tmp_path)
    job.train_and_save(1, 2, 3)
    dcp.save({name: job.state[name] for name in STOCK}, checkpoint_id=tmp_path / "stock")
    loaded = {}
    for folder in ("stock", "step-00000003"):
        fresh = Job(tmp_path, seed=1).train()
        dcp.load({name: fresh.state[name] for name in STOCK}, checkpoint_id=tmp_path / folder)
        loaded[folder] = bits_of(fresh)
    assert loaded["step-00000003"] == loaded["stock"]
    assert samebits.fingerprint(fresh.optimizer.state_dict()) == samebits.fingerprint(job.optimizer.state_dict())
    dcp_to_torch_save(tmp_path / "step-00000003", tmp_path / "whole.pt")
    assert samebits.fingerprint(torch.load(tmp_path / "whole.pt")["model"]) == samebits.fingerprint(
        job.model.state_dict()
    )


def test_the_manifest_has_the_fingerprints_of_the_live_tensors(tmp_path):
    job = Job(tmp_path)
    job.train_and_save(1)
    items = json.loads((tmp_path / "step-00000001/manifest.json").read_text())["items"]
    stored = {item["key"]: item["fingerprint"] for item in items if item["key"].startswith("model.")}
    assert stored == {f"model.{key}": str(samebits.fingerprint(t)) for key, t in job.model.state_dict().items()}


def test_torch_reads_the_frame_of_a_tensor_beyond_four_gibibytes(tmp_path):
    size = 2**32 + 64
    before, after = frame("uint8", (size,), size)
    with open(tmp_path / "sparse.pt", "wb") as file:
        file.write(before)
        file.seek(size - 1, 1)
        file.write(b"\x07" + after)
    tensor = torch.load(tmp_path / "sparse.pt", mmap=True)
    assert (len(tensor), tensor[-1].item()) == (size, 7)


def test_diff_compares_the_state_and_not_the_manifest(tmp_path):
    Job(tmp_path / "a").train_and_save(1, 2)
    Job(tmp_path / "b").train().train_and_save(2)
    assert diff_checkpoints(f"{tmp_path}/a/step-00000002", f"{tmp_path}/b/step-00000002").verdict == "same"
    assert diff_checkpoints(f"{tmp_path}/a/step-00000001", f"{tmp_path}/b/step-00000002").verdict == "different"


def test_export(tmp_path):
    model = nn.Sequential(nn.Embedding(300, 40), nn.Linear(40, 300), nn.Conv2d(2, 2, 2)).bfloat16()
    model[1].weight = model[0].weight
    model[2].to(memory_format=torch.channels_last)
    with samebits.Checkpointer(tmp_path / "run", {"net": model}) as checkpoints:
        checkpoints.save(5)
    assert (tmp_path / "run/step-00000005/__0_0.distcp").stat().st_size < 1.5 * model[0].weight.nbytes
    result = CliRunner().invoke(export, [f"{tmp_path}/run", f"{tmp_path}/net.safetensors", "--name", "net"])
    assert result.output.startswith("Wrote net as of step 5")
    assert samebits.fingerprint(load_file(tmp_path / "net.safetensors")) == samebits.fingerprint(model.state_dict())

    assert (tmp_path / "net.safetensors").stat().st_mode == next(tmp_path.glob("run/*/manifest.json")).stat().st_mode
    with pytest.raises(UsageError, match="exists already"):
        samebits.export_safetensors(tmp_path / "run", tmp_path / "net.safetensors", "net")
    with pytest.raises(UsageError, match="no tensors under 'model'; its names are net"):
        samebits.export_safetensors(tmp_path / "run", tmp_path / "other")
    flip_in(tmp_path / "run/step-00000005", "net.1.bias")
    with pytest.raises(samebits.DamagedCheckpointError, match=r"net\.1\.bias"):
        samebits.export_safetensors(tmp_path / "run", tmp_path / "other", "net")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["net.safetensors", "run"]
