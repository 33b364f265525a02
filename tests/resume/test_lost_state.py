"""Each kind of state that a resume can lose is named, with its lines, and proved."""

import textwrap

import pytest
from command_line import write
from forked_job import forked_check
from forked_ranks import slow_but

SETUP = """
import os, random, sys, numpy, torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
torch.manual_seed(0); random.seed(0); numpy.random.seed(0)  # seeds
data = torch.randn(12, 4, 3)
path = os.path.join(sys.argv[1], "last.pt")
def save(step, **more):
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step, **more}, path)  # saves
def load():
    if not os.path.exists(path):
        return {"step": 0}
    state = torch.load(path, weights_only=False)  # loads
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    return state
def update(output):
    optimizer.zero_grad()
    output.square().mean().backward()
    optimizer.step()
model = nn.Linear(3, 3)
optimizer = torch.optim.Adam(model.parameters(), 0.1)
"""


def loop(body="update(model(data[step]))", before="", after_load="", saved=""):
    lines = [before, "state = load()", after_load, "for step in range(state['step'], 8):"]
    lines += [textwrap.indent(body, "    "), f"    if step == 3: save(step + 1, {saved})"]
    return "\n".join(lines) + "\n"


def resume(folder, source, **fields):
    script = write(folder / "train.py", SETUP, source)
    report = forked_check(folder, "{out}", guarantee="resume", **fields)
    lines = script.read_text().splitlines()
    for finding in report["findings"]:
        finding["marks"] = [lines[place["line"] - 1].partition("# ")[2] for place in finding["locations"][:3]]
    return report


FAULTS = {
    "a global generator that draws the batch": (
        loop("rows = numpy.random.randint(12, size=2)\nupdate(model(data[rows]))"),
        ("state-rng", "NumPy's global generator", [], 5),
    ),
    "a private generator": (
        loop("update(model(data[step]) * noise.random())", before="noise = random.Random(1)  # made"),
        ("state-rng", "noise (Random)", [], 5),
    ),
    "an optimizer that is built again": (
        loop(after_load="optimizer = torch.optim.Adam(model.parameters(), 0.1)  # made"),
        ("state-optimizer", "optimizer (Adam)", ["weight/exp_avg", "bias/step"], 5),
    ),
    "a scheduler": (
        loop(
            "update(model(data[step])); schedule.step()",
            before="schedule = torch.optim.lr_scheduler.StepLR(optimizer, 3)  # made",
        ),
        ("state-scheduler", "schedule (StepLR)", ["last_epoch"], 7),
    ),
    "a scaler": (
        loop(
            "optimizer.zero_grad(); scaler.scale(model(data[step]).sum()).backward()\n"
            "scaler.step(optimizer); scaler.update()",
            before="scaler = torch.amp.GradScaler('cpu', growth_interval=3)  # made",
        ),
        ("state-scaler", "scaler (GradScaler)", ["scale"], 5),
    ),
    "a buffer that is not persistent": (
        loop(
            "model.seen += 1; update(model(data[step]) * model.seen)",
            before="model = nn.Linear(3, 3); optimizer = torch.optim.SGD(model.parameters())  # made\n"
            "model.register_buffer('seen', torch.zeros(()), persistent=False)",
        ),
        ("state-model", "model (Linear)", ["seen"], 5),
    ),
    "an average that never reaches the loss": (
        loop(
            "update(model(data[step])); average.weight.data.lerp_(model.weight.data, 0.1)",
            before="average = nn.Linear(3, 3, bias=False)  # made",
        ),
        ("state-model", "average (Linear)", ["weight"], 5),
    ),
    "a hidden state, beside variables that do not matter": (
        """
        def train():
            hidden, total = torch.zeros(4, 3), 0.0  # made
            first = load()["step"]
            for step in range(first, 8):
                output = model(data[step] + hidden)
                update(output)
                hidden, total = output.detach(), total + output.sum().item()
                if step == 3: save(step + 1)
        train()
        """,
        ("state-other", "train()", ["hidden"], 5),
    ),
    "a loader that begins its epoch again": (
        """
        step = load()["step"]
        while step < 8:
            for (batch,) in DataLoader(TensorDataset(data), 2, generator=torch.Generator()):  # made
                update(model(batch))
                if (step := step + 1) == 4: save(step)
                if step == 8: break
        """,
        ("state-data", "the DataLoader", [], 5),
    ),
}


# Another fault in CI has the cause of each of these.
LIKE_OTHERS = ("a private generator", "an average that never reaches the loss")


@pytest.mark.parametrize("name", slow_but(FAULTS.keys() - LIKE_OTHERS, FAULTS))
def test_lost_state_is_named_and_proved(tmp_path, name):
    source, (cause, holder, keys, step) = FAULTS[name]
    report = resume(tmp_path, source)
    (finding,) = report["findings"]
    assert (report["verdict"], finding["cause"], finding["step"]) == ("different", cause, step)
    assert (finding["state"]["object"], finding["state"]["checkpoint"]) == (holder, 4)
    assert set(keys) <= set(finding["state"]["keys"])
    assert finding["fix"]["proved"]
    spread = report["pictures"]["divergence"]
    assert min(len(row["cells"].rstrip("#+")) for row in spread["layers"][1:]) <= spread["steps"].index(step)
    assert not any(row["cells"][: spread["steps"].index(step)].strip("=.") for row in spread["layers"][1:])
    assert finding["advice"].startswith("Save and resume with samebits.Checkpointer")
    assert finding["marks"] == ["seeds" if "global" in holder else "made", "saves", "loads"]
    assert not list(tmp_path.glob(".samebits/checks/*/*/records/state"))


def test_a_batch_that_is_trained_twice(tmp_path):
    (finding,) = resume(tmp_path, loop(after_load="state['step'] = max(0, state['step'] - 1)"))["findings"]
    assert (finding["cause"], finding["fix"]["proved"]) == ("state-data", True)
    assert "the batch of step 4" in finding["summary"]


def test_several_missing_things_give_several_findings(tmp_path):
    source = loop(
        "update(nn.functional.dropout(model(data[step]))); schedule.step()",
        before="schedule = torch.optim.lr_scheduler.StepLR(optimizer, 3)",
        after_load="if state['step']: model.weight.data = model.weight.data.bfloat16().float()",
    )
    findings = resume(tmp_path, source)["findings"]
    assert [(f["cause"], f["step"], f["fix"]["proved"]) for f in findings] == [
        ("state-model", 5, True),
        ("state-rng", 5, True),
        ("state-scheduler", 7, True),
    ]
    assert "rounded to bfloat16" in findings[0]["summary"]


def test_state_that_cannot_be_put_back_is_unknown(tmp_path):
    source = loop("update(model(data[step]) * next(factors))", before="import itertools; factors = itertools.count(1)")
    report = resume(tmp_path, source)
    assert [(f["cause"], f["step"], f["fix"]) for f in report["findings"]] == [("unknown", 5, None)]


def test_a_search_that_is_cut_short_proves_nothing(tmp_path):
    report = resume(tmp_path, FAULTS["a scheduler"][0], max_launches=4)
    assert (report["verdict"], report["launches"], report["findings"][0]["cause"]) == ("different", 4, "unknown")
    assert "--max-launches" in report["notes"][0]


def test_both_kinds_of_checkpoint_are_tried(tmp_path):
    source = """
    state = load()
    step = state["step"]
    if step:
        torch.set_rng_state(state["generator"])
    while step < 12:
        for (batch,) in DataLoader(TensorDataset(data), 2, shuffle=True):
            update(model(batch))
            if (step := step + 1) % 3 == 0: save(step, generator=torch.get_rng_state())
    """
    report = resume(tmp_path, source, max_launches=5)
    assert report["summary"] == (
        "Resumed after step 3 (in mid-epoch), the job differs at step 4. "
        "Resumed after step 6 (at an epoch's end), the job gave the same bits."
    )


def test_a_save_before_the_update(tmp_path):
    source = """
    for step in range(load()["step"], 8):
        optimizer.zero_grad()
        model(data[step]).square().mean().backward()
        if step == 3: save(step + 1)
        optimizer.step()
    """
    (finding,) = resume(tmp_path, source)["findings"]
    assert (finding["cause"], finding["fix"]["proved"]) == ("state-other", False)
    assert "before the update of step 4" in finding["summary"]


def test_a_copy_that_is_made_anew_for_each_evaluation_is_not_lost(tmp_path):
    body = "update(model(data[step]))\nif step % 3 == 2: copy.load_state_dict(model.state_dict())"
    assert resume(tmp_path, loop(body, before="copy = nn.Linear(3, 3).bfloat16()"))["verdict"] == "same"


def test_what_is_lost_to_no_effect_yet_is_noted(tmp_path):
    source = """
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1000)
    average = [torch.zeros_like(weight) for weight in model.parameters()]
    for epoch in range(load()["step"], 9):
        for batch in data[:4]:
            update(model(batch)); schedule.step()
            torch._foreach_lerp_(average, [weight.data for weight in model.parameters()], 0.1)
        save(epoch)
    """
    report = resume(tmp_path, source, steps=7)
    assert report["verdict"] == "same"
    for words in ("last_epoch is 0, not 4", "epoch is 0, not 1", "`average` is shaped like the weights"):
        assert any(words in note for note in report["notes"])


EPOCHS = """
class Noisy(TensorDataset):
    def __getitem__(self, index): return data[index] + torch.rand(())
workers = dict(num_workers=1, persistent_workers=True, multiprocessing_context='fork')
loader = {loader}
state = load()
{after_load}
for epoch in range(state["step"], 2):
    for batch in loader: update(model(batch))
    save(epoch + 1, generator=torch.get_rng_state())
"""
RESTORE = "if state['step']: torch.set_rng_state(state['generator'])"
LOADERS = {
    "persistent": ("DataLoader(Noisy(data), 4, True, **workers)", "", {"torch's", "Pers"}),
    "in order": ("DataLoader(Noisy(data), 4, **workers)", RESTORE, {"Pers"}),
}


@pytest.mark.parametrize("name", slow_but({"persistent"}, LOADERS))
def test_the_advice_names_what_this_loader_depends_on(tmp_path, name):
    loader, after_load, expected = LOADERS[name]
    (finding,) = resume(tmp_path, EPOCHS.format(loader=loader, after_load=after_load))["findings"]
    assert (finding["cause"], finding["fix"]["proved"]) == ("state-data", True)
    assert {word for word in ("torch's", "Pers", "set_epoch", "loader's gen") if word in finding["advice"]} == expected


def test_state_in_a_module_is_found_beside_a_large_registry(tmp_path):
    write(
        tmp_path / "zoo.py",
        "import random, types\n"
        "def family(): return [types.SimpleNamespace(sizes=types.SimpleNamespace()) for _ in range(200)]\n"
        "MODELS = {name: family() for name in map(str, range(200))}\n"
        "STATE = types.SimpleNamespace(streams={'a': types.SimpleNamespace(noise=random.Random(1))})\n",
    )
    source = loop("update(model(data[step]) * zoo.STATE.streams['a'].noise.random())", before="import zoo")
    (finding,) = resume(tmp_path, source)["findings"]
    assert (finding["cause"], finding["fix"]["proved"]) == ("state-rng", True)


ENTRY_POINT = """\
import sys
from trainer.loop import main
if __name__ == '__main__':
    sys.argv[0] = sys.argv[0].removesuffix('.exe')
    sys.exit(main())
"""


def test_a_project_that_is_run_by_its_installed_command_is_the_users_code(tmp_path):
    body = loop("factor += 1; update(model(data[step]) * factor)", before="factor = 0")
    write(tmp_path / "site-packages/trainer/loop.py", SETUP, "def main():\n" + textwrap.indent(body, "    "))
    write(tmp_path / "trainer", "import sys; sys.path.insert(0, 'site-packages')\n", ENTRY_POINT)
    (finding,) = forked_check(tmp_path, "{out}", guarantee="resume", script="trainer")["findings"]
    assert (finding["state"]["keys"], finding["fix"]["proved"]) == (["factor"], True)
    assert finding["locations"][0]["file"].endswith("trainer/loop.py")


def test_an_evaluation_with_gradients_on_and_a_skip_that_is_never_reset(tmp_path):
    source = """
    class Drawn:
        def __len__(self): return 4
        def __getitem__(self, index):
            if not index: random.seed(1)
            for _ in range(300): pass  # many lines of the user's, between the loop's head and the model
            return data[index] * random.random()
    def forward(batch):
        return model(batch)
    def train():
        loader, held_out, skip = DataLoader(Drawn()), DataLoader(Drawn()), load()["step"]  # made
        nn.Linear(3, 3, device="meta")(data.to("meta")).sum().backward()  # as for counting FLOPs
        for epoch in range(2):
            for index, batch in enumerate(loader):
                if index < skip: continue
                update(forward(batch))
                if (epoch, index) == (0, 1):
                    score = sum(forward(batch).sum().item() for batch in held_out)
                    save(index + 1)
    train()
    """
    findings = resume(tmp_path, source)["findings"]
    assert [(f["cause"], f["step"], f["fix"]["proved"]) for f in findings] == [
        ("state-rng", 3, True),
        ("state-data", 5, True),
    ]
    assert (findings[1]["state"]["keys"], "only once" in findings[1]["advice"]) == (["skip"], True)
