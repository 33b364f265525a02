"""Resumes by itself with the same bits, in spite of its dropout, shuffling and schedule."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import samebits

torch.manual_seed(0)
loader = DataLoader(TensorDataset(torch.randn(224, 16), torch.randn(224, 1)), batch_size=32, shuffle=True)
model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 21)

progress = {"epoch": 0}
state = {"model": model, "optimizer": optimizer, "schedule": schedule, "loader": loader, "progress": progress}
checkpoints = samebits.Checkpointer("checkpoints", state)
done = checkpoints.restore()  # 0 if nothing is saved
for epoch in range(progress["epoch"], 3):
    progress["epoch"] = epoch
    for inputs, targets in loader:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
        schedule.step()
        done += 1
        if done % 4 == 0:
            checkpoints.save(done)
checkpoints.close()
