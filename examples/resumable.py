"""Saves its model and its optimizer, and takes another course after `--resume last.pt`."""

import argparse

import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--resume")
options = parser.parse_args()

torch.manual_seed(0)
inputs, targets = torch.randn(20, 32, 16), torch.randn(20, 32, 1)
model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)
state = {"model": model, "optimizer": optimizer}

done = 0
if options.resume:
    saved = torch.load(options.resume)
    done = saved["done"]
    for name, part in state.items():
        part.load_state_dict(saved[name])

for step in range(done, 20):
    optimizer.zero_grad()
    nn.functional.mse_loss(model(inputs[step]), targets[step]).backward()
    optimizer.step()
    schedule.step()
    if (step + 1) % 5 == 0:
        torch.save({"done": step + 1} | {name: part.state_dict() for name, part in state.items()}, "last.pt")
