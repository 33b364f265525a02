"""The Checkpointer on several ranks. Each script stands for several launches, by building its job anew."""

import json
import textwrap

import pytest
import torch
import torch.distributed.checkpoint as dcp
from forked_ranks import run_ranks
from torch import nn

import samebits
from samebits.checkpoint.verify import verify_checkpoints

COMMON = """
import contextlib, pathlib, warnings, pytest, samebits
from samebits import CheckpointError, CheckpointWarning
from small_job import flip_in
warnings.simplefilter("error", CheckpointWarning)

def make(wrap, directory, seed=0, inner=False, optimize=torch.optim.AdamW, **options):
    torch.manual_seed(seed)
    module = nn.Sequential(nn.Linear(4, 37), nn.BatchNorm1d(37), nn.Dropout(), nn.Linear(37, 50), nn.Linear(50, 1))
    model = wrap(module)
    optimizer = optimize(model.parameters())
    torch.manual_seed(seed + rank)
    state = {"model": module if inner else model, "optimizer": optimizer}
    return model, optimizer, samebits.Checkpointer(pathlib.Path(folder, directory), state, **options)

def backward(model):
    model(torch.randn(6, 4)).square().mean().backward()

def train(model, optimizer, steps):
    for _ in range(steps):
        backward(model), optimizer.step(), optimizer.zero_grad()
    return samebits.fingerprint(list(model.state_dict().values()))

def resumes_exactly(wrap, directory, at=2, **options):
    whole = train(*make(wrap, directory, **options)[:2], at + 2)
    model, optimizer, checkpoints = make(wrap, directory, **options)
    train(model, optimizer, at), checkpoints.save(at)
    assert train(model, optimizer, 2) == whole
    checkpoints.close()
    model, optimizer, checkpoints = make(wrap, directory, seed=9, **options)
    assert checkpoints.restore() == at
    return train(model, optimizer, 2) == whole

def accumulates_exactly(directory, syncs, group=None, **options):
    model, optimizer, checkpoints = make(lambda m: DDP(m, **options), directory, group=group)
    train(model, optimizer, 2)
    with contextlib.nullcontext() if syncs else model.no_sync():
        backward(model)
    checkpoints.save(2), checkpoints.wait()
    whole = train(model, optimizer, 2)
    model, optimizer, checkpoints = make(lambda m: DDP(m, **options), directory, seed=9, group=group)
    checkpoints.restore()
    return train(model, optimizer, 2) == whole

def sharded(module, **options):
    from torch.distributed.fsdp import fully_shard
    fully_shard(module[3], **options)
    return fully_shard(module, **options)

def bits(model, optimizer):
    return str(samebits.fingerprint([list(model.parameters()), optimizer.state_dict()["state"]]))
"""


def on_ranks(folder, source, world, **variables):
    run_ranks(folder, COMMON + textwrap.dedent(source), world, **variables)


def manifest_of(folder):
    return json.loads((folder / "manifest.json").read_text())


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """By three ranks, under DDP and under FSDP2."""
    folder = tmp_path_factory.mktemp("ranks")
    source = """
        from samebits.checkpoint.state import buckets
        assert resumes_exactly(DDP, "first step", at=1, lazy=True)
        assert resumes_exactly(lambda m: DDP(m, bucket_cap_mb=0.001, gradient_as_bucket_view=True), "inner", inner=True)
        assert resumes_exactly(sharded, "lazy", lazy=True)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(buckets, "_put_in_order", lambda *_: None)
            assert not resumes_exactly(DDP, "buckets matter")

        assert accumulates_exactly("accumulating", syncs=False)
        assert accumulates_exactly("views", syncs=True, gradient_as_bucket_view=True)

        for name, wrap in (("ddp", DDP), ("fsdp", sharded)):
            model, optimizer, checkpoints = make(wrap, name)
            for step in (1, 2):
                train(model, optimizer, 1), checkpoints.save(step)
                pathlib.Path(folder, f"{name}-{step}.bits").write_text(bits(model, optimizer))
            checkpoints.wait()
        checkpoints.save(2)
        dist.destroy_process_group()
        checkpoints.close()
    """
    on_ranks(folder, source, 3)
    return folder


def test_resumes_are_exact_and_replicas_are_written_once_by_all(saved):
    manifest = manifest_of(saved / "ddp/step-00000002")
    shared = [item for item in manifest["items"] if "dtype" in item and "ranks" not in item]
    assert all(len(item["pieces"]) == 1 for item in shared)
    assert {item["pieces"][0]["place"][0] for item in shared} == {f"__{rank}_0.distcp" for rank in range(3)}
    own = {item["key"] for item in manifest["items"] if "ranks" in item}
    assert {key for key in own if not key.startswith("samebits.generators.")} == {
        f"model.1.running_{n}" for n in ("mean", "var")
    }
    assert (
        verify_checkpoints(str(saved / "ddp")).verdict == verify_checkpoints(str(saved / "fsdp")).verdict == "healthy"
    )


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("name", ["ddp", "fsdp"])
def test_one_process_opens_what_three_saved(saved, name):
    def make():
        model = nn.Sequential(nn.Linear(4, 37), nn.BatchNorm1d(37), nn.Dropout(), nn.Linear(37, 50), nn.Linear(50, 1))
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}

    ours, stock = make(), make()
    with pytest.warns(samebits.CheckpointWarning, match="saved by 3 ranks, not by 1"):
        assert samebits.Checkpointer(saved / name, ours).restore() == 2
    state = [list(ours["model"].parameters()), ours["optimizer"].state_dict()["state"]]
    assert str(samebits.fingerprint(state)) == (saved / f"{name}-2.bits").read_text()
    dcp.load({"model": stock["model"]}, checkpoint_id=max((saved / name).iterdir()))
    assert samebits.fingerprint(stock["model"].state_dict()) == samebits.fingerprint(ours["model"].state_dict())


def test_another_sharding_is_verified_and_the_ranks_agree(saved, tmp_path):
    source = """
        import shutil
        from torch.distributed.tensor import Shard
        placement = lambda w: Shard(1) if w.shape[1:] in ((4,), (50,)) else None
        by_columns = lambda m: sharded(m, shard_placement_fn=placement)
        for name in ("ddp", "fsdp"):
            if rank == 0:
                shutil.copytree(saved / name, pathlib.Path(folder, name))
            for step, wrap in ((2, by_columns), (2, DDP), (1, sharded)):
                if rank == 0 and step == 1:  # in a part that only rank 1 reads, or that both read half of
                    flip_in(max(pathlib.Path(folder, name).iterdir()), "optimizer.state.4.exp_avg", -1)
                model, optimizer, checkpoints = make(wrap, name, seed=9)
                with pytest.warns(CheckpointWarning) as warned:
                    assert checkpoints.restore() == step
                assert ("damaged: optimizer.state.4.exp_avg" in str(warned[0].message)) == (step == 1)
                assert bits(model, optimizer) == (saved / f"{name}-{step}.bits").read_text()
                train(model, optimizer, 1)

        model, optimizer, checkpoints = make(DDP, "errors")
        with pytest.raises(CheckpointError, match="different steps: 0 and 1"):
            checkpoints.save(rank), checkpoints.wait()
        state = {"value": print if rank else 0}
        checkpoints = samebits.Checkpointer(pathlib.Path(folder, "errors"), {"state": state})
        with pytest.raises(CheckpointError, match="cannot save state.value"):
            checkpoints.save(1), checkpoints.wait()
        state["value"] = rank
        checkpoints.save(2), state.clear()
        assert (checkpoints.restore(), state) == (2, {"value": rank})
        with pytest.raises(CheckpointError, match="All ranks must share the directory"):
            model, optimizer, checkpoints = make(DDP, f"local to {rank}")
            checkpoints.save(1), checkpoints.wait()

        os.environ["SAMEBITS_MEMORY"] = str(folder)
        model, optimizer, checkpoints = make(sharded, "memory", memory=True)
        train(model, optimizer, 1), checkpoints.snapshot(1)
        whole = train(model, optimizer, 1)
        rank and checkpoints.snapshot(2)  # the other was killed before this
        checkpoints.wait()
        model, optimizer, checkpoints = make(sharded, "memory", seed=9, memory=True)
        assert (checkpoints.restore(), train(model, optimizer, 1)) == (1, whole)
    """
    on_ranks(tmp_path, source, 2, saved=saved)


@pytest.mark.slow
def test_other_kinds_of_parallel_training(tmp_path):
    source = """
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.optim import ZeroRedundancyOptimizer
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))

        def in_two_dimensions(module):
            parallelize_module(module, mesh["tensor"], {"3": ColwiseParallel(), "4": RowwiseParallel()})
            return sharded(module, mesh=mesh["data"])

        def compressed(module):
            (model := DDP(module)).register_comm_hook(None, fp16_compress_hook)
            return model

        assert resumes_exactly(lambda m: sharded(m, mesh=mesh), "hybrid")
        assert resumes_exactly(in_two_dimensions, "tensor", optimize=lambda w: torch.optim.AdamW(w, foreach=False))
        assert resumes_exactly(DDP, "zero", optimize=lambda w: ZeroRedundancyOptimizer(w, torch.optim.AdamW))
        assert resumes_exactly(lambda m: DDP(m, find_unused_parameters=True), "unused")
        trio = dist.new_group([0, 1, 2])
        if rank < 3:
            options = dict(find_unused_parameters=True, gradient_as_bucket_view=True, process_group=trio)
            assert accumulates_exactly("unused views", syncs=True, group=trio, **options)
        assert resumes_exactly(compressed, "compressed")
        assert resumes_exactly(lambda m: torch.compile(DDP(m), backend="aot_eager"), "compiled")
        with pytest.warns(CheckpointWarning, match="static_graph=True"):
            resumes_exactly(lambda m: DDP(m, static_graph=True), "static", at=3)
        pair, _ = dist.new_subgroups(2)
        assert resumes_exactly(lambda m: DDP(m, process_group=pair), f"pair {rank // 2}", group=pair)

        model, optimizer, checkpoints = make(sharded, "unreduced")
        model.set_requires_gradient_sync(False), backward(model)
        with pytest.warns(CheckpointWarning, match="FSDP holds gradients"):
            checkpoints.save(0)
        checkpoints.close()
    """
    on_ranks(tmp_path, source, 4)


def test_a_rank_outside_the_group_does_not_save_alone(tmp_path):
    source = """
        import pytest, samebits
        checkpoints = samebits.Checkpointer(folder / "saves", {"model": mlp()}, group=dist.new_group([0]))
        if rank:
            with pytest.raises(samebits.CheckpointError, match="not in the group"):
                checkpoints.save(2)
        else:
            checkpoints.save(1)
        checkpoints.close()
    """
    run_ranks(tmp_path, source, 2)
    assert [path.name for path in (tmp_path / "saves").iterdir()] == ["step-00000001"]
