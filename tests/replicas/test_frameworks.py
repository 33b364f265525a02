"""The real frameworks under torchrun: the line is the user's, and the advice is in the framework's terms."""

import textwrap

import pytest
from command_line import TORCHRUN, check, write

pytestmark = pytest.mark.slow

ACCELERATE = """
import sys, torch
from accelerate import Accelerator
from torch import nn
from torch.utils.checkpoint import checkpoint
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.1)), nn.Linear(8, 1)
    def forward(self, x):
        return self.head(checkpoint(self.body, x, use_reentrant=False))
accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2, mixed_precision="bf16", dynamo_backend="aot_eager")
model = Net()
optimizer = torch.optim.AdamW(model.parameters())
model, optimizer, loader = accelerator.prepare(model, optimizer, torch.utils.data.DataLoader(torch.randn(96, 4), 4))
for x in loader:
    with accelerator.accumulate(model):
        net = accelerator.unwrap_model(model, keep_torch_compile=False) if "fault" in sys.argv else model
        loss = net(x).square().mean()  # here
        accelerator.backward(loss)
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
"""

LIGHTNING = """
import sys, lightning, torch
from torch import nn
class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 1))
    def training_step(self, x):
        loss = self.net(x).square().mean()
        self.log("loss", loss, sync_dist=True)
        return loss
    def on_train_batch_end(self, outputs, x, index):
        if "fault" in sys.argv and self.trainer.is_global_zero and index == 5:
            self.net[0].weight.data.clamp_(-0.1, 0.1)  # here
    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 2), "interval": "step"}]
trainer = lightning.Trainer(
    accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, accumulate_grad_batches=2, gradient_clip_val=1.0,
    precision="bf16-mixed", logger=False, enable_progress_bar=False,
)
trainer.fit(Task(), torch.utils.data.DataLoader(torch.randn(96, 4), 4))
"""

TRANSFORMERS = """
import sys, torch, transformers
config = transformers.GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=1)
data = [{"input_ids": row, "labels": row} for row in torch.randint(32, (96, 8))]
class Mine(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        return (self.model if "fault" in sys.argv else model)(**inputs).loss  # here
arguments = transformers.TrainingArguments(
    "out", use_cpu=True, ddp_backend="gloo", per_device_train_batch_size=2, gradient_accumulation_steps=2, max_steps=6,
    warmup_steps=2, gradient_checkpointing=True, report_to=[], save_strategy="no", disable_tqdm=True,
)
Mine(transformers.GPT2LMHeadModel(config), arguments, train_dataset=data).train()
"""

FRAMEWORKS = {
    "accelerate": (ACCELERATE, 1, "accelerator.prepare()"),
    "lightning": (LIGHTNING, 4, "is_global_zero"),
    "transformers": (TRANSFORMERS, 1, "compute_loss"),
}


def check_script(folder, source, *arguments):
    write(folder / "train.py", source)
    command = [*TORCHRUN, "--nproc-per-node", "2", "train.py", *arguments]
    return check(folder, *command, options=["--guarantee", "replicas", "--steps", "5"])


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_sound(tmp_path, name):
    report = check_script(tmp_path, FRAMEWORKS[name][0])
    assert (report["verdict"], report["steps"], report["launches"]) == ("same", 5, 1), report
    assert "gradients, optimizer state on ranks 0 and 1 (shared by DDP)" in dict(report["facts"])["compared"]


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_faulty(tmp_path, name):
    source, step, words = FRAMEWORKS[name]
    (finding,) = check_script(tmp_path, source, "fault")["findings"]
    line = next(n for n, text in enumerate(textwrap.dedent(source).strip().splitlines(), 1) if "# here" in text)
    assert (finding["cause"], finding["step"], finding["locations"][0]["line"]) == ("collective", step, line), finding
    assert words in finding["advice"]
