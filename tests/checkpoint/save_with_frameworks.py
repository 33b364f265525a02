"""Saves checkpoints with the real frameworks. For each: `a` and `b` from equal runs, and `c` with another seed."""

import math
import multiprocessing
import sys
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

WEIGHTS = {"wide": torch.arange(35.0).reshape(5, 7), "short": torch.arange(6.0).reshape(2, 3).bfloat16()}
ROWS = torch.arange(32.0).reshape(8, 4) / 32


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 1)

    def forward(self, rows, labels=None):
        return {"loss": self.linear(rows).square().mean()}


def with_trainer(folder):
    from transformers import Trainer, TrainingArguments

    options = {"max_steps": 2, "save_steps": 2, "logging_steps": 1, "eval_strategy": "steps", "eval_steps": 2}
    arguments = TrainingArguments(str(folder), **options, load_best_model_at_end=True, use_cpu=True, report_to=[])
    rows = [{"rows": row, "labels": 0} for row in ROWS]
    Trainer(Regression(), arguments, train_dataset=rows, eval_dataset=rows).train()


def with_accelerate(folder):
    from accelerate import Accelerator
    from accelerate.utils import set_seed

    accelerator, model = Accelerator(cpu=True), Regression()
    set_seed(0)
    optimizer = torch.optim.AdamW(model.parameters())
    model, optimizer, _ = accelerator.prepare(model, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [3]))
    accelerator.backward(model(ROWS)["loss"])
    optimizer.step()
    accelerator.save_state(folder)


def with_lightning(folder):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint, Timer

    class Module(lightning.LightningModule):
        def __init__(self, rate=0.1, activation=nn.ReLU):
            super().__init__()
            self.save_hyperparameters()
            self.model = Regression()

        def training_step(self, rows):
            loss = self.model(rows)["loss"]
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), self.hparams.rate)

    callbacks = [ModelCheckpoint(folder, monitor="loss", save_top_k=2, save_last=True), Timer()]
    trainer = lightning.Trainer(max_epochs=2, accelerator="cpu", logger=False, callbacks=callbacks)
    trainer.fit(Module(), torch.utils.data.DataLoader(ROWS, 4))


def with_dcp(folder, rank, shape, placements):
    """One state, sharded over a mesh of this shape. Each rank also saves its own part with torch.save."""
    torch.distributed.init_process_group("gloo", f"file://{folder}.store", rank=rank, world_size=math.prod(shape))
    mesh = init_device_mesh("cpu", shape)
    weights = {name: distribute_tensor(whole, mesh, placements) for name, whole in WEIGHTS.items()}
    dcp.save({"model": weights, "step": 7, "groups": [{"lr": 0.1}], "unused": {}}, checkpoint_id=folder)
    dcp.save(weights, storage_writer=dcp.HuggingFaceStorageWriter(f"{folder}-hf", save_distributed=True))
    torch.save(weights, f"{folder}-rank{rank}.pt")


def on_ranks(folder, shape, *placements):
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=with_dcp, args=(folder, rank, shape, placements)) for rank in range(math.prod(shape))]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
        assert process.exitcode == 0


def save_sharded():
    on_ranks(Path(sys.argv[1], "rows"), (3,), Shard(0))
    on_ranks(Path(sys.argv[1], "columns"), (2,), Shard(1))
    on_ranks(Path(sys.argv[1], "grid"), (2, 2), Shard(0), Shard(1))
    on_ranks(Path(sys.argv[1], "replicas"), (2,), Replicate())


def save_trained():
    for save in (with_trainer, with_accelerate, with_lightning):
        for name, seed in (("a", 0), ("b", 0), ("c", 1)):
            torch.manual_seed(seed)
            save(Path(sys.argv[1], save.__name__.removeprefix("with_"), name))


if __name__ == "__main__":
    globals()[sys.argv[2]]()
