"""Two traced runs that differ by design, through the global RUN, are followed back to the marked line."""

import pytest
from forked import line_of, run_script

from samebits.analysis.compare import differences
from samebits.check.locate import explain_traced
from samebits.model.plan import Window

TRAINER = """
import numpy
def generator(): return torch.Generator().manual_seed(RUN)
class Block(nn.Linear):
    def forward(self, x):
        return inside(super().forward(x))
def inside(x): return x
def batch(): return torch.ones(4, 3)
def after_backward(): pass
def after_update(): pass
model = nn.ModuleDict({"first": nn.Linear(3, 3), "body": nn.Sequential(nn.Tanh(), Block(3, 3))})
opt = torch.optim.Adam(model.parameters())
%s
for step in range(1, 6):
    torch.tensor([float(RUN)]).exp().item()  # a timing, which is not to blame
    torch.empty(3).fill_(RUN)
    loss = model["body"](model["first"](batch())).square().mean()  # forward
    opt.zero_grad()
    loss.backward()
    after_backward()
    opt.step()  # update
    after_update()
"""

# The fault, then how it enters, at which step, in which op and in which module.
FAULTS = {
    "draw in a module": (
        "def inside(x): return x + torch.randn(3, generator=generator()) * (step >= 3)  # here",
        ("random-draw", 3, "aten.randn", "body.1"),
    ),
    "initial weights, after others that were overwritten": (
        """
nn.init.normal_(model["first"].weight, generator=generator()); nn.init.eye_(model["first"].weight)
nn.init.normal_(model["body"][1].bias, generator=generator())  # here
""",
        ("random-draw", 0, "aten.normal_", None),
    ),
    "python number": (
        "def batch(): return torch.ones(4, 3) * (1 + RUN * (step > 1) / 3)  # here",
        ("python-value", 2, "aten.mul", None),
    ),
    "data made long before it is used": (
        """
data = torch.from_numpy(numpy.arange(60, dtype="f").reshape(20, 3).clip(0, 40 + RUN))  # here
def batch(): return data.split(4)[step - 1].t().t() / 60
""",
        ("outside-data", 4, "aten.lift_fresh", None),
    ),
    "another slice": (
        """
data = torch.randn(9, 3)
def batch():
    return data[RUN : RUN + 4]  # here
""",
        ("other-tensor", 1, "aten.slice", None),
    ),
    "extra ops in one run": (
        """
def inside(x):
    if RUN == 0: [x.detach().sum() for _ in range(5)]
    if RUN == 1 and step == 2:
        x = x.flip(1)  # here
        x = x * 2
    return x
""",
        ("one-run-only", 2, "aten.flip", "body.1"),
    ),
    "partly written memory": (
        """
def batch():
    x = torch.empty(4, 3)
    x[:2] = 1
    x[2:] = torch.rand(3, generator=generator())  # here
    return x
""",
        ("random-draw", 1, "aten.rand", None),
    ),
    "a kernel": (
        """
@torch.library.custom_op("test::racy", mutates_args=())
def racy(x: torch.Tensor) -> torch.Tensor: return x + RUN
def batch():
    return racy(torch.ones(4, 3))  # here
""",
        ("same-inputs", 1, "test.racy", None),
    ),
    "a custom backward": (
        """
class Noisy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x): return x.clone()
    @staticmethod
    def backward(ctx, grad): return grad + torch.randn(3, generator=generator())  # here
inside = Noisy.apply
""",
        ("random-draw", 1, "aten.randn", None),
    ),
    "gradient noise after an LSTM, whose workspace differs": (
        """
model["lstm"] = nn.LSTM(3, 3)
def inside(x): return model["lstm"](x)[0]
def after_backward(): model["first"].bias.grad += torch.randn(3, generator=generator())  # here
""",
        ("random-draw", 1, "aten.randn", None),
    ),
    "a write through NumPy": (
        """
def after_update():
    if step == 2: model["first"].bias.detach().numpy()[0] += RUN
""",
        ("outside-write", 3, "aten.addmm", "first", "# forward"),
    ),
    "a learning rate": (
        'def after_backward(): opt.param_groups[0]["lr"] = 0.1 + RUN * (step > 3)',
        ("python-value", 4, "aten.addcdiv_", None, "# update"),
    ),
    "an average of the weights": (
        """
import copy
average = copy.deepcopy(model["first"]).requires_grad_(False)
def after_backward(): average.weight.lerp_(model["first"].weight.detach(), 0.5 + RUN / 9)  # here
""",
        ("python-value", 2, "aten.lerp_", None),
    ),
}


def finding_for(folder, source, window):
    records = [run_script(folder, source, window=window, RUN=number) for number in (0, 1)]
    found = differences(records[:1], records[1:])
    return explain_traced(found, str(folder))


@pytest.mark.parametrize("name", FAULTS)
def test_the_origin_is_found(tmp_path, name):
    fault, (how, step, op, module, *marker) = FAULTS[name]
    source = TRAINER % fault
    inside_update = name in ("a learning rate", "an average of the weights")
    finding = finding_for(tmp_path, source, Window(0, 9, optimizer=inside_update))
    assert (finding.origin, finding.step, finding.op, finding.module) == (how, step, op, module)
    assert (finding.locations[0].file, finding.locations[0].line) == ("train.py", line_of(source, *marker))


def test_a_backward_op_is_shown_at_its_forward_line(tmp_path):
    source = (
        TRAINER
        % """
library = torch.library.Library("aten", "IMPL")
library.impl("softplus_backward", lambda grad, x, beta, threshold: grad + RUN, "CPU")
def inside(x):
    return nn.functional.softplus(x)  # here
"""
    )
    finding = finding_for(tmp_path, source, Window(0, 9))
    assert (finding.origin, finding.op, finding.module) == ("same-inputs", "aten.softplus_backward", "body.1")
    assert finding.locations[0].line == line_of(source)
    assert finding.locations[0].note == "forward call of this backward op"


def test_a_draw_that_passed_through_python_is_offered_second(tmp_path):
    source = (
        TRAINER
        % """
def batch():
    scale = torch.rand(1, generator=generator()).item()  # draw
    return torch.full((4, 3), scale)  # here
"""
    )
    locations = finding_for(tmp_path, source, Window(0, 9)).locations
    assert [place.line for place in locations[:2]] == [line_of(source), line_of(source, "# draw")]


def test_data_from_before_the_window_is_not_blamed_on_an_op(tmp_path):
    source = (
        TRAINER
        % """
data = torch.rand(4, 3, generator=generator())
def batch(): return data if step == 5 else torch.ones(4, 3)
"""
    )
    finding = finding_for(tmp_path, source, Window(3, 9))
    assert (finding.origin, finding.step) == ("untraced-source", 5)


def test_the_size_of_the_difference_is_measured(tmp_path):
    source = TRAINER % 'def after_backward(): model["first"].bias.grad = torch.tensor([2.0, 1.0, RUN / 4])'
    size = finding_for(tmp_path, source, Window(0, 9, ("gradient:first.bias",))).size
    assert (size.elements, size.elements_compared, size.largest, size.relative) == (1, 3, 0.25, 0.125)


@pytest.mark.parametrize(
    "harmless",
    [
        "unused = nn.Linear(3, 3); nn.init.normal_(unused.weight, generator=generator())",
        'model["first"](torch.rand(3, generator=generator())).sum().backward()  # a warm-up',
        'def after_update(): torch.autograd.grad(model["first"](torch.rand(3) + RUN).sum(), model["first"].bias)',
        "def after_backward():\n"
        "    x = (torch.rand(3) + RUN).requires_grad_(); model['first'](x).sum().backward(inputs=[x])",
        "best = nn.Linear(3, 3)\n"
        "def after_update(): step % (2 + RUN) or best.load_state_dict(model['first'].state_dict())",
        "meter = nn.Module(); meter.register_buffer('time', torch.zeros(3))\ndef after_update(): meter.time += RUN",
        "def after_update(): numpy.random.seed(RUN); torch.rand(RUN + 1)",
        "extra = [torch.full((1,), n, requires_grad=True) for n in (1.0, 2.0)]\n"
        "opt.add_param_group({'params': extra[:: 1 - 2 * RUN]})\n"
        "def inside(x): return x * extra[0] + extra[1]",
    ],
)
def test_what_never_reaches_training_is_no_difference(tmp_path, harmless):
    first, second = (run_script(tmp_path, TRAINER % harmless, RUN=number) for number in (0, 1))
    assert first.last_step == 5
    assert differences([first], [second]) == []


@pytest.mark.parametrize(
    "source",
    [
        TRAINER % ""
        + "for _ in range(4):\n    model['first'](batch()).sum().backward(); model['first'].bias.data += 1 + RUN",
        TRAINER % ""
        + "other = nn.Linear(3, 3)\nfor _ in range(4): other(batch()).sum().backward(); other.bias.data += 1 + RUN",
        TRAINER % "import samebits\ndef after_update(): samebits.step({'average': torch.ones(2) * RUN})",
        TRAINER
        % "ema = nn.Module(); ema.register_buffer('w', torch.zeros(3, 3))\ndef after_update(): ema.w += 1 + RUN",
    ],
    ids=["updates by hand after an optimizer", "another model by hand", "marked state", "an average in buffers"],
)
def test_training_beside_the_optimizer_is_compared_too(tmp_path, source):
    assert differences(*([run_script(tmp_path, source, RUN=number)] for number in (0, 1)))


def test_an_unseeded_shuffle_is_named(tmp_path):
    fault = """
from torch.utils.data import DataLoader, TensorDataset
loader = iter(DataLoader(TensorDataset(torch.randn(40, 3)), 4, True, generator=generator()))
def batch(): return next(loader)[0]
"""
    assert "aten.randperm drew different" in finding_for(tmp_path, TRAINER % fault, Window(0, 9)).summary
