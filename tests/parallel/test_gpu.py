"""With one GPU, gloo carries the tensors of several ranks. NCCL needs a GPU for each."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from command_line import TORCHRUN
from forked_ranks import run_ranks

pytestmark = pytest.mark.gpu
EXAMPLE = Path(__file__).parents[2] / "examples/gpt.py"


def test_dropout_and_a_scaler_on_one_device(tmp_path):
    script = """
    import samebits
    samebits.pin("all")
    results = []
    for group in (dist.new_subgroups(1)[0], None):
        torch.manual_seed(0)
        model, scaler = mlp(nn.BatchNorm1d(4), nn.Dropout(0.3)).cuda(), torch.amp.GradScaler()
        optimizer = torch.optim.AdamW(model.parameters())
        parallel = samebits.InvariantDataParallel(model, 5, group=group, audit_every=2, bucket_mib=1e-4)
        for step in range(4):
            optimizer.zero_grad()
            for _ in parallel.microbatches(step):
                with torch.autocast("cuda"):
                    loss = model(torch.randn(6, 4, device="cuda")).square().mean()
                scaler.scale(loss).backward()
                parallel.log(loss=loss)
            scaler.step(optimizer), scaler.update()
        results.append(samebits.fingerprint([model.state_dict(), parallel.means]))
    assert results[0] == results[1]
    """
    run_ranks(tmp_path, script, 3)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_the_example_on_nccl():
    launchers = [sys.executable], [*TORCHRUN, "--nproc-per-node", "2"]
    outputs = [subprocess.check_output([*launcher, EXAMPLE, "--cuda"], text=True) for launcher in launchers]
    alone, together = (re.search("fingerprint .+", output)[0] for output in outputs)
    assert alone == together
