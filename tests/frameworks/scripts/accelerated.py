"""Accelerate, with mixed precision and a compiled model."""

import argparse

import torch
from accelerate import Accelerator

parser = argparse.ArgumentParser()
parser.add_argument("out")
parser.add_argument("--resume")
parser.add_argument("--forget", action="store_true")
parser.add_argument("--compile", action="store_true")
parser.add_argument("--warm-up", action="store_true")
options = parser.parse_args()

torch.manual_seed(0)
accelerator = Accelerator(cpu=True, mixed_precision="bf16")
data, model = torch.randn(8, 2, 4), torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout())
optimizer = torch.optim.Adam(model.parameters(), 1e-4 if options.warm_up else 1e-3)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8)  # made
model, optimizer = accelerator.prepare(model, optimizer)
forward = torch.compile(model, backend="aot_eager") if options.compile else model
if not options.forget:
    accelerator.register_for_checkpointing(schedule)
if options.resume:
    accelerator.load_state(options.resume)
for step in range(4 if options.resume else 0, 8):
    accelerator.backward(forward(data[step]).square().mean())
    optimizer.step()  # updates
    optimizer.zero_grad()
    schedule.step()
    if step == 3:
        accelerator.save_state(options.out)
