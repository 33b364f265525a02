"""Seeds Python, NumPy and torch, and still gives another loss on every run."""

import random

import numpy as np
import torch
from torch import nn

random.seed(0)
np.random.seed(0)
torch.manual_seed(0)

rng = np.random.default_rng()


def augment(images):
    return images * rng.uniform(0.8, 1.2)


images = torch.randn(512, 16)
labels = (images[:, 0] > 0).long()
model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 2))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

for _ in range(100):
    batch = torch.randint(len(images), (32,))
    loss = nn.functional.cross_entropy(model(augment(images[batch])), labels[batch])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.6f}")
