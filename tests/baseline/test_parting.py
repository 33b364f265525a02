"""Two versions of a program are traced, and aligned by their bits."""

import pytest
from forked import line_of, run_script

from samebits.analysis.compare import differences
from samebits.check.locate import contrast_traced, window_around
from samebits.model.plan import Window

TRAINER = """
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
def build(): return nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 8))
def optimizer(): return torch.optim.AdamW(model.parameters(), foreach=False)
def batch(): return torch.randn(32, 8)  # batch
def prepare(x): return x
def activate(x): return x.softmax(1)
def forward(x): return activate(model(prepare(x)))  # forward
def after_backward(): pass
def evaluate(): pass
%s
model = build()
opt = optimizer()
for step in range(1, 4):
    evaluate()
    loss = (forward(batch()) * torch.arange(8.0)).square().mean()
    opt.zero_grad()
    loss.backward()
    after_backward()
    opt.step()  # update
"""
DETOUR = "def prepare(x): return (x * 4).t().contiguous().t().contiguous() / 4\n"

HARMLESS = {
    "a detour": DETOUR,
    "foreach": "def optimizer(): return torch.optim.AdamW(model.parameters(), foreach=True)",
    "recomputation": "def forward(x): return checkpoint(lambda x: activate(model(x)), x, use_reentrant=False)",
    "shifted names": """
def build(): return nn.Sequential(nn.Identity(), nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 8))""",
    "a cached constant": """
def build(old=build):
    made = old(); made.register_buffer("mask", torch.ones(8)); return made""",
}
# The edit, then how it shows, at which step, and in which op.
EDITS = {
    "another formula, behind a detour": (
        DETOUR + "def activate(x): return x.exp() / x.exp().sum(1, keepdim=True)  # here",
        ("other-op", 1, "aten.exp"),
    ),
    "an added op, from a later step": (
        "def prepare(x): return x * 1.5 if step > 1 else x  # here",
        ("one-run-only", 2, "aten.mul"),
    ),
    "another constant, with new names": (
        """
class Norm(nn.LayerNorm):
    def forward(self, x): return F.layer_norm(x, (16,), self.weight, self.bias, 1e-3)  # here
def build(): return nn.Sequential(nn.Identity(), nn.Linear(8, 16), Norm(16), nn.Linear(16, 8))""",
        ("python-value", 1, "aten.native_layer_norm"),
    ),
    "an evaluation that takes the old batch": (
        "def evaluate(): forward(batch())\ndef batch(): return torch.randn(32, 8)  # here",
        ("random-draw", 1, "aten.randn"),
    ),
    "clipping": (
        "def after_backward(): nn.utils.clip_grad_value_(model.parameters(), 1e-3, True)  # here",
        ("one-run-only", 1, "aten._foreach_clamp_min_"),
    ),
    "zeros in place of ones": (
        """
def build(old=build):
    made = old()
    nn.init.zeros_(made[1].weight)  # here
    return made""",
        ("other-op", 0, "aten.zero_"),
    ),
}


def traced(folder, edit, window):
    return run_script(folder, TRAINER % edit, window=window)


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return traced(tmp_path_factory.mktemp("old"), "", Window(0, 3))


def parting(first, second):
    found = differences([first], [second], edited=True)
    return contrast_traced(found, "/nowhere", ("the old one", "the new one"))


@pytest.mark.parametrize("name", HARMLESS)
def test_other_ops_and_names_with_the_same_bits_are_no_difference(tmp_path, old, name):
    assert not differences([old], [traced(tmp_path, HARMLESS[name], None)], edited=True)


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_is_traced_to_its_line(tmp_path, old, name):
    edit, expected = EDITS[name]
    finding = parting(old, traced(tmp_path, edit, Window(0, 3)))
    assert (finding.origin, finding.step, finding.op) == expected
    assert (finding.locations[0].file, finding.locations[0].line) == (
        str(tmp_path / "train.py"),
        line_of(TRAINER % edit),
    )


def test_a_removed_op_is_shown_in_the_old_program(tmp_path, old):
    edit = EDITS["an added op, from a later step"][0]
    finding = parting(traced(tmp_path, edit, Window(0, 3)), old)
    assert finding.op == "aten.mul" and finding.summary.startswith("The old one runs")
    assert finding.locations[0].line == line_of(TRAINER % edit)


def test_a_fused_optimizer_is_traced_to_its_update(tmp_path, old):
    # Another eps too, since on some processors fusing alone changes no bit.
    edit = "def optimizer(): return torch.optim.AdamW(model.parameters(), eps=1e-7, fused=True)"
    difference = differences([old], [traced(tmp_path, edit, None)], edited=True)[0]
    finding = parting(old, traced(tmp_path, edit, window_around(difference, 3)))
    assert finding.op == "aten._fused_adamw_" and "optimizer" in finding.summary
    assert finding.locations[0].line == line_of(TRAINER % edit, "# update")


def test_swapped_or_added_weights_are_a_difference(tmp_path):
    source = """
    model = nn.ParameterDict({name: torch.full((2,), float(value)) for name, value in WEIGHTS.items()})
    sum(model.values()).sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    """
    first = run_script(tmp_path, source, WEIGHTS={"a": 1, "b": 2})
    for weights in ({"a": 2, "b": 1}, {"a": 1, "b": 2, "c": 0}):
        assert differences([first], [run_script(tmp_path, source, WEIGHTS=weights)], edited=True)[0].step == 0
