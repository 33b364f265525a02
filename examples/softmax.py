"""Two kernels for `samebits kernel examples/softmax.py:naive` and `:shifted`."""

import torch


def inputs():
    return (torch.randn(256, 1024, requires_grad=True),)


def reference(x):
    return x.softmax(-1)


def naive(x):
    powers = x.exp()
    return powers / powers.sum(-1, keepdim=True)


def shifted(x):
    return naive(x - x.amax(-1, keepdim=True).detach())
