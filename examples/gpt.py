"""Trains a small GPT to the same bits on any number of workers, and resumes on any other number.

python examples/gpt.py
torchrun --nproc-per-node 4 examples/gpt.py --checkpoints checkpoints --stop-after 10
torchrun --nproc-per-node 3 examples/gpt.py --checkpoints checkpoints
"""

import argparse
import inspect
import os
import random
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset

import samebits

LENGTH, PADDING = 64, -100


class Passages(Dataset):
    """Passages of a text's bytes, each cut at a random place and to a random length."""

    def __init__(self, text):
        self.text = torch.tensor(list(text))

    def __len__(self):
        return len(self.text) // LENGTH - 1

    def __getitem__(self, number):
        start = number * LENGTH + random.randrange(LENGTH)
        inputs, targets = self.text[start : start + LENGTH], self.text[start + 1 : start + LENGTH + 1].clone()
        targets[random.randint(LENGTH // 2, LENGTH) :] = PADDING
        return inputs, targets


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        q, k, v = (part.unflatten(2, (4, -1)).transpose(1, 2) for part in self.qkv(self.norm(x)).chunk(3, 2))
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        x = x + self.dropout(self.out(attended))
        return x + self.dropout(self.mlp(x))


class GPT(nn.Module):
    def __init__(self, dropout, width=64, layers=2):
        super().__init__()
        self.bytes, self.places = nn.Embedding(256, width), nn.Embedding(LENGTH, width)
        self.blocks = nn.Sequential(*(Block(width, dropout) for _ in range(layers)), nn.LayerNorm(width))
        self.head = nn.Linear(width, 256, bias=False)
        self.head.weight = self.bytes.weight
        for table in (self.bytes, self.places):
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, inputs, targets):
        """The sum of the losses of all tokens."""
        logits = self.head(self.blocks(self.bytes(inputs) + self.places.weight))
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")


def train(options, device):
    torch.manual_seed(0)
    model = GPT(options.dropout).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.steps)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    checkpoints = samebits.Checkpointer(options.checkpoints, state) if options.checkpoints else None
    done = checkpoints.restore() if checkpoints else 0

    parallel = samebits.InvariantDataParallel(model, microbatches=8, seed=0, threads=1)
    dataset = Passages(options.text.read_bytes())
    loader = DataLoader(dataset, batch_sampler=parallel.sampler(dataset, batch_size=4), num_workers=options.workers)

    for step in range(done, options.stop_after or options.steps):
        optimizer.zero_grad()
        for inputs, targets in parallel.batches(step, loader):
            loss = model(inputs.to(device), targets.to(device))
            loss.backward()
            parallel.count((targets != PADDING).sum())
            parallel.log(loss=loss)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        done = step + 1
        if done % 10 == 0:
            say(f"step {done}: loss {parallel.means['loss']!r}")
        if checkpoints and (done % 10 == 0 or done in (options.stop_after, options.steps)):
            checkpoints.save(done)
    if checkpoints:
        checkpoints.close()
    say(f"after step {done}: fingerprint {samebits.fingerprint([model.state_dict(), optimizer.state_dict()])}")


def say(line):
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(line, flush=True)


def parse(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, default=Path(inspect.getfile(argparse)), help="any file; by default, code")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--stop-after", type=int, help="end at this step, as a job that is preempted would")
    parser.add_argument("--checkpoints", help="the folder to save to and resume from")
    parser.add_argument("--dropout", type=float, default=0.1)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--cuda", action="store_true", help="one GPU for each rank")
    return parser.parse_args(arguments)


def main():
    options, device = parse(), torch.device("cpu")
    if options.cuda:
        samebits.pin("all")  # the kernels must be deterministic too
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if "RANK" in os.environ:
        dist.init_process_group("nccl" if options.cuda else "gloo")
    train(options, device)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
