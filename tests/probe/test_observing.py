"""Observing never changes the bits: a bare, a probed and a traced run end alike."""

import pytest
from forked import run_script

from samebits.model.plan import Window

LOOP = """
import random, numpy, samebits
random.seed(0); numpy.random.seed(0)
opt = OPTIMIZER(model.parameters(), lr=0.01)
for _ in range(3):
    opt.zero_grad()
    loss(torch.randn(5, 7, 8)).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    opt.step()
end = [model.state_dict(), opt.state_dict(), torch.rand(1), random.random(), numpy.random.rand()]
PATH.write_text(str(samebits.fingerprint(end)))
"""

MODELS = {
    "transformer": """
model = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
def loss(x):
    with torch.inference_mode(): target = model.eval()(x).mean().item()
    return (model.train()(x) - target).square().mean()
""",
    "recurrent and convolutional": """
model = nn.ModuleList([nn.Conv1d(7, 7, 3, padding=1), nn.BatchNorm1d(7), nn.LSTM(8, 8, 2, dropout=0.1)])
def loss(x): return model[2](model[1](model[0](x)))[0].square().mean()
""",
    "formulas that a mode changes": """
model = nn.Linear(8, 8)
def loss(x):
    y = model(x)
    ties = torch.cat([y.flatten()] * 3)
    terms = [y.prod(1).sum(), y[0, 0].prod(), ties.max(), ties.min(), ties.median(), ties.nanmedian()]
    terms += [y.cumprod(1).sum(), y.masked_fill(x > 0, y[0, 0, 0]).sin().sum()]
    terms += [ties.aminmax().max] if torch.__version__ >= "2.13" else []
    return sum(term * (0.1 + number / 7) for number, term in enumerate(terms))
""",
    "checkpointing and autocast": """
from torch.utils.checkpoint import checkpoint
model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.GELU(), nn.Linear(8, 8))
def loss(x):
    with torch.autocast("cpu", torch.bfloat16):
        return checkpoint(model, checkpoint(model, x, use_reentrant=False), use_reentrant=True).float().square().mean()
""",
    "the user's own modes": """
from torch.utils.flop_counter import FlopCounterMode
torch.set_default_device("cpu")
model = nn.LazyLinear(8)
model(torch.ones(8))
def loss(x):
    with FlopCounterMode(display=False): return model(x).square().mean()
""",
    "compiled": """
model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU())
def backend(graph, inputs): return lambda *args: [1.001 * out for out in graph(*args)]  # unlike eager, on purpose
compiled = torch.compile(model, backend=backend, fullgraph=True)
loss = torch.compile(lambda x: compiled(x).square().mean(), backend=backend, fullgraph=True)
""",
}


@pytest.mark.parametrize("model", MODELS)
def test_bare_probed_and_traced_runs_end_alike(tmp_path, model):
    import torch

    ends = set()
    for options in ({"probed": False}, {}, {"window": Window(0, 9)}, {"window": Window(2, 2, optimizer=False)}):
        run_script(tmp_path, MODELS[model] + LOOP, OPTIMIZER=torch.optim.AdamW, PATH=tmp_path / "end", **options)
        ends.add((tmp_path / "end").read_text())
    assert len(ends) == 1
