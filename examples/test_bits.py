"""Store the baseline with `pytest --samebits-update`. From then on, plain `pytest` compares."""

import torch
from train import Model, train


def test_training(samebits_baseline):
    torch.manual_seed(0)
    model = Model()
    with samebits_baseline.training(model):
        train(model, steps=5)
    samebits_baseline.check(model(torch.ones(4, 16)), name="output")
