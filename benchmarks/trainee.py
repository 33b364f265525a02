"""A GPT that trains on request: one line in, a number of steps, their time out. overhead.py drives it."""

import contextlib
import functools
import json
import sys
import time

import torch
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

SIZES = {
    "10M": {"words": 65, "width": 384, "layers": 6, "heads": 6, "batch": 8, "length": 128},
    "tiny": {"words": 65, "width": 32, "layers": 2, "heads": 2, "batch": 4, "length": 16},
}


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.norm, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        q, k, v = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in self.qkv(self.norm(x)).chunk(3, 2))
        x = x + self.out(functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, words, width, layers, heads, length, **_):
        super().__init__()
        self.words, self.places = nn.Embedding(words, width), nn.Embedding(length, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, words))

    def forward(self, tokens):
        return self.head(self.blocks(self.words(tokens) + self.places(torch.arange(tokens.shape[1]))))


def time_the_probe():
    """Count the seconds inside each of the recorder's entry points, which is far less noisy than a difference."""
    spent = [0.0]

    def timed(method):
        def call(*args):
            start = time.perf_counter()
            method(*args)
            spent[0] += time.perf_counter() - start

        return call

    if hooks := sys.modules.get("_samebits_probe.probe.hooks"):
        for name in ("_on_batch", "before_backward", "after_backward", "before_update", "after_update"):
            setattr(hooks.detector, name, timed(getattr(hooks.detector, name)))
    return spent


@functools.cache
def state_sized(model):
    return torch.ones(4 * sum(weight.numel() for weight in model.parameters()))


def read_the_state(model):
    """Seconds for one sum over as many bytes as weights, gradients and Adam state: the floor for recording them."""
    state = state_sized(model)
    start = time.perf_counter()
    state.sum()
    return time.perf_counter() - start


@contextlib.contextmanager
def debug_mode():
    from torch.utils._debug_mode import DebugMode

    with DebugMode(), DebugMode.log_tensor_hashes(hash_inputs=True):
        yield


class EmptyMode(TorchDispatchMode):
    """What any tracer written as a dispatch mode must pay."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def main(size, observer):
    config = SIZES[size]
    torch.manual_seed(0)
    model = GPT(**config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    in_probe = time_the_probe()
    mode = {"DebugMode": debug_mode, "empty mode": EmptyMode}.get(observer, contextlib.nullcontext)
    for line in sys.stdin:
        start, in_probe[0] = time.perf_counter(), 0.0
        for _ in range(int(line)):
            with mode():
                tokens = torch.randint(config["words"], (config["batch"], config["length"] + 1))
                loss = functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
        total = time.perf_counter() - start
        print(json.dumps([total, in_probe[0] if observer != "bare" else read_the_state(model)]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
