"""Steps are found in every kind of loop, and hold what they should."""

import pytest
from forked import run_script

from samebits import fingerprint
from samebits.model.plan import Window
from samebits.model.records import Kind

MODEL = """
model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
def loss(): return model(torch.randn(4, 3)).pow(3).mean()
"""
SGD = MODEL + "opt = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)\n"

THREE_STEPS = {
    "optimizer": SGD + "for _ in range(3): opt.zero_grad(); loss().backward(); opt.step()",
    "accumulation": SGD + "for _ in range(3): [loss().backward() for _ in range(4)]; opt.step()",
    "closure": MODEL
    + """
opt = torch.optim.LBFGS(model.parameters(), max_iter=3)
def closure(): opt.zero_grad(); value = loss(); value.backward(); return value
for _ in range(3): opt.step(closure)
""",
    "nested": MODEL
    + """
torch.optim.SGD(model.parameters())
class Mine(torch.optim.SGD):
    def step(self): super().step()
opt = Mine(model.parameters(), lr=0.1)
for _ in range(3): loss().backward(); opt.step()
""",
    "after a step that raised": SGD
    + """
try: opt.step(lambda: 1 / 0)
except ZeroDivisionError: pass
for _ in range(3): loss().backward(); opt.step()
""",
    "skipped by a scaler": SGD
    + """
scaler = torch.amp.GradScaler("cpu", init_scale=2.0)
for factor in (1, float("inf"), 1, 1):
    opt.zero_grad(); scaler.scale(loss() * factor).backward(); scaler.step(opt); scaler.update()
""",
    "in backward": MODEL
    + """
opts = {p: torch.optim.SGD([p], lr=0.1) for p in model.parameters()}
for p in opts: p.register_post_accumulate_grad_hook(lambda p: opts[p].step())
for _ in range(3): loss().backward()
""",
    "adversarial inputs": SGD
    + """
for _ in range(3):
    x = torch.randn(4, 3, requires_grad=True)
    for _ in range(5): model(x).pow(3).sum().backward(); x.data += x.grad.sign()
    opt.step()
""",
    "after a self-test": """
for _ in range(2): torch.autograd.gradcheck(torch.sin, torch.randn(2, dtype=torch.float64, requires_grad=True))
"""
    + SGD
    + "for _ in range(3): loss().backward(); opt.step()",
    "an inner loop": SGD
    + """
import copy
for _ in range(3):
    fast = copy.deepcopy(model)
    for _ in range(3):
        fast(torch.randn(4, 3)).pow(3).sum().backward()
        for p in fast.parameters(): p.data -= 0.01 * p.grad
    loss().backward(); opt.step()
""",
    "an optimizer that only clears gradients": SGD
    + """
for _ in range(3):
    opt.zero_grad(); loss().backward()
    for p in model.parameters(): p.data -= 0.1 * p.grad
""",
    "with forward-mode derivatives": SGD
    + "torch.func.jvp(lambda x: x * 2 + 1, (torch.ones(2),), (torch.ones(2),))\n"
    + "for _ in range(3): loss().backward(); opt.step()",
    "by hand": MODEL
    + """
for _ in range(3):
    model.zero_grad(); loss().backward(); loss().backward()
    for p in model.parameters(): p.data.add_(p.grad, alpha=-0.1)
""",
    "functional": """
w = torch.randn(3, requires_grad=True)
for _ in range(3):
    (g,) = torch.autograd.grad(w.square().sum(), w)
    w = (w - 0.1 * g).detach().requires_grad_()
""",
    "marked": """
import samebits
state = {"w": torch.randn(3)}
for _ in range(3):
    state["w"] -= 0.1 * torch.func.grad(lambda w: w.square().sum())(state["w"])
    samebits.step(state)
""",
    "marked needlessly": SGD + "import samebits\nfor _ in range(3): loss().backward(); opt.step(); samebits.step()",
    "in a thread": SGD
    + """
import threading
thread = threading.Thread(target=lambda: [(loss().backward(), opt.step()) for _ in range(3)])
thread.start(); thread.join()
""",
    "sparse": """
model = nn.Embedding(9, 2, sparse=True)
opt = torch.optim.SparseAdam(model.parameters())
for _ in range(3): model(torch.tensor([1, 1, 4])).sum().backward(); opt.step()
""",
}


@pytest.mark.parametrize("window", [None, Window(0, 9), Window(0, 9, optimizer=False)], ids=["bare", "all", "default"])
@pytest.mark.parametrize("loop", THREE_STEPS)
def test_three_steps_are_found(tmp_path, loop, window):
    steps = [step for step in run_script(tmp_path, THREE_STEPS[loop], window=window).steps if step.number]
    assert [step.number for step in steps] == [1, 2, 3]
    weights = {
        tuple(value for slot, value in step.by_slot().items() if slot.kind in (Kind.WEIGHT, Kind.MARKED))
        for step in steps
    }
    assert len(weights) == 3


def test_a_step_holds_the_public_fingerprints_of_the_whole_state(tmp_path):
    source = """
        import copy
        model = copy.deepcopy(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)))
        first = copy.deepcopy(model.state_dict())
        opt = torch.optim.Adam(model.parameters())
        loss = model(torch.randn(4, 3)).pow(3).mean()
        loss.backward()
        opt.step()
        torch.save([first, model.state_dict(), model[0].bias.grad, opt.state[model[0].bias], loss], PATH)
    """
    import torch

    initial, step = run_script(tmp_path, source, PATH=tmp_path / "state.pt").steps
    first, last, gradient, adam, loss = torch.load(tmp_path / "state.pt")
    recorded = {slot.key: value for slot, value in step.by_slot().items()}
    expected = {
        "loss:loss": loss,
        "gradient:0.bias": gradient,
        "weight:0.weight": last["0.weight"],
        "buffer:1.running_mean": last["1.running_mean"],
        "optimizer:0.bias/exp_avg_sq": adam["exp_avg_sq"],
    }
    assert {key: recorded[key] for key in expected} == {key: fingerprint(v).value for key, v in expected.items()}
    assert initial.by_slot()[Kind.WEIGHT, "0.weight"] == fingerprint(first["0.weight"]).value
    assert step.loss == loss.item()
    assert {"batch:batch", "generator:torch", "generator:python"} <= recorded.keys()


def test_two_optimizers_each_make_steps(tmp_path):
    source = """
        models = [nn.Linear(2, 2), nn.Linear(2, 2)]
        opts = [torch.optim.SGD(model.parameters()) for model in models]
        for turn in (0, 1, 0, 1):
            models[0](models[1](torch.ones(2))).sum().backward()
            opts[turn].step()
    """
    steps = run_script(tmp_path, source).steps
    gradients = [[slot.name for slot in step.slots if slot.kind is Kind.GRADIENT] for step in steps[3:]]
    assert gradients == [["Linear.weight", "Linear.bias"], ["Linear#2.weight", "Linear#2.bias"]]


def test_backward_without_an_update_is_no_step(tmp_path):
    assert run_script(tmp_path, MODEL + "for _ in range(3): loss().backward()") is None


def test_a_pass_on_the_meta_device_leaves_no_mark(tmp_path):
    count = "nn.Linear(3, 3, device='meta')(torch.ones(3, device='meta')).sum().backward()\n"
    train = SGD + "loss().backward(); opt.step()"
    (tmp_path / "plain").mkdir()
    plain, counted = run_script(tmp_path / "plain", train), run_script(tmp_path, count + train)
    assert counted.trainer.devices == ("cpu",)
    assert counted.steps[1].fingerprints_of(Kind.BATCH) == plain.steps[1].fingerprints_of(Kind.BATCH)


def test_a_transform_that_is_a_module_is_not_taken_for_the_model(tmp_path):
    source = """
        model, transform = nn.Linear(1, 1), nn.Identity()
        opt = torch.optim.SGD(model.parameters())
        for batch in torch.utils.data.DataLoader([1.0, 2.0, 1.0], collate_fn=lambda x: torch.tensor(transform(x))):
            model(batch).backward(); opt.step()
    """
    first, second, third = (step.fingerprints_of(Kind.BATCH) for step in run_script(tmp_path, source).steps[1:])
    assert first == third != second
