"""Lightning, with a shuffled loader and dropout."""

import argparse

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

parser = argparse.ArgumentParser()
parser.add_argument("out")
parser.add_argument("--resume")
parser.add_argument("--plain", action="store_true")
options = parser.parse_args()


class Denoiser(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Dropout(0 if options.plain else 0.5), torch.nn.Linear(4, 4))

    def training_step(self, batch):
        return (self.layers(batch) - batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


lightning.seed_everything(0)
loader = DataLoader(torch.randn(8, 4), 2, shuffle=not options.plain)
trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, logger=False, callbacks=ModelCheckpoint(options.out))
trainer.fit(Denoiser(), loader, ckpt_path=options.resume)  # saves
