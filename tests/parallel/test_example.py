"""examples/gpt.py, with its dropout, workers and checkpoints."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from command_line import TORCHRUN
from forked_ranks import run_ranks

EXAMPLE = Path(__file__).parents[2] / "examples/gpt.py"
LOAD = """
    import multiprocessing, runpy, types, warnings, samebits
    multiprocessing.set_start_method("fork", force=True)
    warnings.simplefilter("error", samebits.CheckpointWarning)
    gpt = types.SimpleNamespace(**runpy.run_path(example))
"""


def test_it_shrinks_from_four_ranks_to_three_to_one(tmp_path):
    script = """
    import contextlib, io
    with contextlib.redirect_stdout(io.StringIO()) as output:
        gpt.train(gpt.parse(["--steps", "3", "--workers", "1", *arguments]), "cpu")
    if rank == 0:
        (folder / "output").write_text(output.getvalue())
    """

    def train(world, *arguments):
        run_ranks(tmp_path, LOAD + script, world, example=str(EXAMPLE), arguments=arguments)
        return (tmp_path / "output").read_text()

    saving = "--checkpoints", str(tmp_path / "checkpoints")
    assert train(4, *saving, "--stop-after", "1").startswith("after step 1")
    assert train(3, *saving, "--stop-after", "2").startswith("after step 2")
    assert train(1, *saving) == train(2)


def test_without_dropout_its_loss_is_that_of_ddp_to_within_rounding(tmp_path):
    script = """
    ours = gpt.GPT(dropout=0)
    theirs = DDP(copy.deepcopy(ours))
    optimizers = [torch.optim.AdamW(model.parameters(), lr=3e-3) for model in (ours, theirs)]
    parallel, dataset = samebits.InvariantDataParallel(ours, 4), gpt.Passages(open(example, "rb").read())
    loader = torch.utils.data.DataLoader(dataset, batch_sampler=parallel.sampler(dataset, 2))
    for step in range(10):
        batches = []
        for inputs, targets in parallel.batches(step, loader):
            loss = ours(inputs, targets)
            loss.backward()
            parallel.count((targets != gpt.PADDING).sum()), parallel.log(loss=loss)
            batches.append((inputs, targets))
        dist.all_reduce(tokens := sum((targets != gpt.PADDING).sum() for _, targets in batches))
        total = torch.zeros(())
        for batch in batches:
            loss = theirs(*batch) / tokens
            (loss * world).backward()
            total += loss.detach()
        dist.all_reduce(total)
        assert abs(total.item() / parallel.means["loss"] - 1) < 1e-5, (step, total, parallel.means)
        for optimizer in optimizers:
            optimizer.step(), optimizer.zero_grad()
    assert total < 4.5
    """
    run_ranks(tmp_path, LOAD + script, 2, example=str(EXAMPLE))


@pytest.mark.slow
def test_it_ends_with_one_fingerprint_without_torchrun_and_on_one_to_five_ranks():
    launchers = [[sys.executable], *([*TORCHRUN, "--nproc-per-node", str(ranks)] for ranks in range(1, 6))]
    outputs = {subprocess.check_output([*launcher, EXAMPLE], text=True) for launcher in launchers}
    assert len(outputs) == 1
    assert re.search("after step 30: fingerprint", outputs.pop())
