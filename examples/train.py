"""A trainer that gives the same bits on every run, to record and to refactor."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.norm, self.head = nn.Linear(16, 64), nn.LayerNorm(64), nn.Linear(64, 1)

    def forward(self, x):
        x = self.hidden(x).relu() / 3
        return self.head(self.norm(x))


def train(model, steps):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for _ in range(steps):
        inputs = torch.randn(256, 16)
        loss = nn.functional.mse_loss(model(inputs), inputs[:, :1].sin())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()


if __name__ == "__main__":
    torch.manual_seed(0)
    print(f"loss {train(Model(), steps=100):.6f}")
