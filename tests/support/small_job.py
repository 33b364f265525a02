"""A small job with every kind of state, for the Checkpointer's tests."""

import json
import mmap
import random
from pathlib import Path

import numpy
import torch
from torch import nn

import samebits


class Job:
    def __init__(self, directory, seed=0, width=16, make_optimizer=torch.optim.AdamW, more=None, **options):
        torch.manual_seed(seed), random.seed(seed), numpy.random.seed(seed)
        self.model = nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Dropout(), nn.Linear(width, 1))
        self.optimizer = make_optimizer(self.model.parameters(), lr=0.01)
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [2, 5])
        self.scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        self.noise = numpy.random.default_rng(seed)
        self.progress = {"losses": []}
        self.state = {
            name: getattr(self, name) for name in ("model", "optimizer", "scheduler", "scaler", "noise", "progress")
        }
        self.directory = Path(directory)
        self.checkpoints = samebits.Checkpointer(directory, self.state | (more or {}), **options)

    def backward(self):
        inputs = torch.randn(8, 4) * (random.random() + numpy.random.rand() + self.noise.random())
        loss = self.model(inputs).square().mean()
        self.scaler.scale(loss).backward()
        self.progress["losses"].append(loss.item())

    def update(self):
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.scheduler.step()

    def train(self, steps=1):
        for _ in range(steps):
            self.optimizer.zero_grad()
            self.backward()
            self.update()
        return self

    def train_and_save(self, *steps):
        """The bits at each."""
        bits = {}
        for step in steps:
            self.train().checkpoints.save(step)
            bits[step] = self.bits()
        self.checkpoints.wait()
        return bits

    def bits(self):
        held = [holder.state_dict() for holder in (self.model, self.optimizer, self.scheduler, self.scaler)]
        generators = torch.get_rng_state(), random.getstate(), numpy.random.get_state(), self.noise.bit_generator.state
        return samebits.fingerprint([held, generators, self.progress])

    def folders(self):
        return sorted(path.name for path in self.directory.iterdir() if path.is_dir())


def flip(path, offset):
    with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as data:
        data[offset] ^= 4


def flip_in(folder, key, piece=0):
    """Damage one value, and return the name of its file."""
    items = json.loads((folder / "manifest.json").read_text())["items"]
    name, start, size = next(item for item in items if item["key"] == key)["pieces"][piece]["place"]
    flip(folder / name, start + size // 2)
    return name
