"""Stopping and resuming: ways to save, jobs that do not resume, and the user's files."""

import sys
import textwrap

import pytest
from command_line import TORCHRUN, check, snapshot, start_check, wait_until, write
from forked_job import forked_check

from samebits.analysis.gaps import gap_in
from samebits.analysis.resume.checkpoints import Checkpoint, Moment
from samebits.analysis.resume.losses import Resumption
from samebits.analysis.resume.refusals import why_not_resumed
from samebits.model.plan import Plan
from samebits.model.runs import Ending, Run

RESUME = ["--guarantee", "resume"]
SCRIPT = """
import json, os, pickle, sys, threading, torch
torch.manual_seed(0)
data, model, folder = torch.randn(8, 4, 3), torch.nn.Linear(3, 1), sys.argv[1]
optimizer = torch.optim.SGD(model.parameters(), {rate})
given = sys.argv[2] if sys.argv[2:] else None
path, first = os.path.join(folder, "last"), 0
{load}
for step in range(first, 8):
    optimizer.zero_grad()
    model(data[step]).square().mean().backward()
    optimizer.step()
    if step % 4 == 3:
{save}
"""
LOAD = "if os.path.exists(path): state, first = torch.load(path); model.load_state_dict(state)"
SAVE = "torch.save((model.state_dict(), step + 1), path)"


def script(folder, load=LOAD, save=SAVE, rate=0.1):
    write(folder / "train.py", SCRIPT.format(load=load, save=textwrap.indent(save, " " * 8), rate=rate))


def resume(folder, *resume_with, out="{out}", **fields):
    return forked_check(folder, out, guarantee="resume", resume_with=resume_with, **fields)


WAYS_TO_SAVE = {
    "one file for each step, renamed into place": (
        "if given: state, first = torch.load(given); model.load_state_dict(state)",
        f"{SAVE}; os.replace(path, f'{{path}}-{{step}}.pt')",
        "{checkpoint}",
    ),
    "safetensors beside JSON": (
        "from safetensors.torch import load_file, save_file\n"
        "if given: model.load_state_dict(load_file(given + '/w')); first = json.load(open(given + '/s.json'))",
        "os.mkdir(f'{path}{step}'); save_file(model.state_dict(), f'{path}{step}/w')\n"
        "with open(f'{path}{step}/s.json', 'w') as file: json.dump(step + 1, file)",
        "{checkpoint_dir}",
    ),
    "DCP in the background": (
        "import torch.distributed.checkpoint as dcp\nfrom torch.distributed.checkpoint import state_dict as parts\n"
        "if given:\n"
        "    state = {'model': parts.get_state_dict(model, optimizer)[0], 'step': 0}\n"
        "    dcp.load(state, checkpoint_id=given); first = state['step']",
        "dcp.async_save({'model': model.state_dict(), 'step': step + 1}, checkpoint_id=f'{path}{step}')",
        "{checkpoint}",
    ),
    "the model in one file and the optimizer in another": (
        "if given: model.load_state_dict(torch.load(given + '/m')); first = torch.load(given + '/o')['step']",
        "torch.save(model.state_dict(), folder + '/m')\n"
        "torch.save({'optimizer': optimizer.state_dict(), 'step': step + 1}, folder + '/o')",
        "{checkpoint}",
    ),
    "a forked child": (
        LOAD,
        f"if not os.fork(): {SAVE}; os._exit(0)\nos.wait()",
        "",
    ),
    "pickle": (
        "if given: state, first = pickle.load(open(given, 'rb')); model.load_state_dict(state)",
        "with open(path, 'wb') as file: pickle.dump((model.state_dict(), step + 1), file)",
        "{checkpoint}",
    ),
}


@pytest.mark.parametrize("name", WAYS_TO_SAVE)
def test_a_complete_checkpoint_is_same(tmp_path, name):
    load, save, placeholder = WAYS_TO_SAVE[name]
    script(tmp_path, load, save)
    report = resume(tmp_path, placeholder)
    assert (report["verdict"], report["steps"], report["launches"]) == ("same", 4, 3), report


def test_the_stop_waits_for_a_save_that_ends_only_after_the_next_step(tmp_path):
    save = """
    state = ({k: v.clone() for k, v in model.state_dict().items()}, step + 1)
    def save_late(state):
        with open(path, "wb") as file:
            while torch.equal(model.weight, state[0]["weight"]) and state[1] < 8: pass
            torch.save(state, file)
    threading.Thread(target=save_late, args=(state,)).start()
    """
    script(tmp_path, save=textwrap.dedent(save))
    assert resume(tmp_path)["verdict"] == "same"


@pytest.mark.parametrize("rate", [0.1, 0.0])
def test_a_job_that_starts_from_scratch_is_inconclusive_even_if_its_weights_never_move(tmp_path, rate):
    script(tmp_path, load="", rate=rate)
    report = resume(tmp_path)
    (finding,) = report["findings"]
    assert (report["verdict"], "from scratch" in finding["summary"]) == ("inconclusive", True)
    assert "--resume-with" in finding["advice"]


@pytest.mark.parametrize(("steps", "words"), [(3, "saved nothing"), (4, "saved nothing"), (20, "after its last step")])
def test_a_job_without_a_checkpoint_in_time_is_inconclusive(tmp_path, steps, words):
    script(tmp_path, save=SAVE if steps < 20 else f"if step == 7: {SAVE}")
    report = resume(tmp_path, steps=steps)
    assert (report["verdict"], report["launches"]) == ("inconclusive", 1)
    assert words in report["findings"][0]["summary"]
    assert "--steps" in report["findings"][0]["advice"]


def test_a_restart_from_a_late_checkpoint_is_not_excused_by_an_early_one(tmp_path):
    script(tmp_path, load=LOAD.replace("os.path.exists(path)", "os.path.exists(path) and torch.load(path)[1] < 5"))
    text = (tmp_path / "train.py").read_text().replace("step % 4 == 3", "step in (2, 5)")
    write(tmp_path / "train.py", text)
    report = resume(tmp_path)
    assert (report["verdict"], "from scratch" in report["findings"][0]["summary"]) == ("inconclusive", True)


def test_a_file_of_metrics_is_no_checkpoint_to_go_on_from(tmp_path):
    script(tmp_path, load="", save="json.dump(step, open(path + '.json', 'w'))")
    report = resume(tmp_path)
    assert (report["verdict"], "last.json" in report["findings"][0]["summary"]) == ("inconclusive", True)


@pytest.mark.parametrize("warm_up", ["optimizer.zero_grad()", "optimizer.step()"])
def test_a_warm_up_before_the_load_is_no_step_of_the_resumed_run(tmp_path, warm_up):
    script(tmp_path, load=f"if os.path.exists(path): model(data[7]).sum().backward(); {warm_up}\n{LOAD}")
    assert resume(tmp_path)["verdict"] == "same"


def test_a_resume_that_fails_shows_its_error(tmp_path):
    script(tmp_path, load="if os.path.exists(path): torch.load(path)['step']")
    report = resume(tmp_path)
    assert (report["verdict"], report["findings"][0]["cause"]) == ("inconclusive", "crash")
    assert "TypeError" in report["findings"][0]["output"][-1]


def test_a_resume_that_loops_for_ever_is_told_where_to_look():
    plan = Plan(("train",), "/job", "/job/.samebits", "/", 20)
    run = Run("resumed run 1", plan, Ending.TIMED_OUT, None, (), stack=(("/job/train.py", 30),))
    saved = Checkpoint(4, 4, Moment.EPOCH_END, (("/job/train.py", 40),), None, (), False, False, 2)
    finding = why_not_resumed(run, gap_in(run), None, Resumption(saved, (("/job/train.py", 20),), None, "/job"), True)
    assert [place.line for place in finding.locations] == [30, 40, 20]
    assert "how the loop finds its first epoch" in finding.advice


def test_a_job_that_fails_rerun_is_told_that_first(tmp_path):
    script(tmp_path, load=f"data += int.from_bytes(os.urandom(2), 'big') / 1e5\n{LOAD}")
    report = resume(tmp_path, max_launches=3)
    assert (report["guarantee"], report["verdict"], report["findings"][0]["step"]) == ("resume", "different", 1)
    assert report["summary"].startswith("The job fails rerun")


def test_a_run_that_counts_its_steps_anew_differs(tmp_path):
    script(tmp_path, load=f"data[:] = data[0]\n{LOAD}; first = 0")
    assert "trains on beyond step 8" in resume(tmp_path, max_launches=3)["summary"]


# Making one of torch's optimizers imports its compiler, which doubles the time of a real launch.
PLAIN_SGD = """
class PlainSGD:
    def __init__(self, weights, rate): self.weights, self.rate = list(weights), rate
    def zero_grad(self):
        for weight in self.weights: weight.grad = None
    def step(self):
        for weight in self.weights: weight.data -= self.rate * weight.grad
"""


def test_the_users_files_are_put_back_after_a_stop_and_its_resumes_and_after_a_kill(tmp_path):
    hang = "if first and os.environ.get('HANG'): open('hung', 'w').close(); threading.Event().wait()"
    script(tmp_path, f"{LOAD}\n{hang}", f"{SAVE}; open('best', 'w').write(str(step))")
    source = (tmp_path / "train.py").read_text().replace("torch.optim.SGD", "PlainSGD")
    write(tmp_path / "train.py", PLAIN_SGD, source)
    write(tmp_path / "best", "the user's")
    before = snapshot(tmp_path)
    process = start_check(tmp_path, sys.executable, "train.py", ".", options=RESUME, HANG="1")
    wait_until((tmp_path / "hung").exists)
    process.kill()
    process.communicate()
    assert (tmp_path / "last").exists()
    assert check(tmp_path, sys.executable, "train.py", ".", options=RESUME)["verdict"] == "same"
    assert snapshot(tmp_path) == before


DISTRIBUTED = """
import os, sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Tanh(), torch.nn.Linear(32, 16))
model = fully_shard(model) if sys.argv[2] == "fsdp" else torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.Adam(model.parameters())
data, first = torch.randn(3, 6, 4, 16)[dist.get_rank()], 0
if os.listdir(sys.argv[1]):
    state = dict(zip("mo", get_state_dict(model, optimizer)))
    dcp.load(state, checkpoint_id=sys.argv[1])
    set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
    first = 3
    if sys.argv[2] == "fsdp" and dist.get_rank():
        optimizer.state.clear()
for step in range(first, 6):
    model(data[step]).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if step == 2:
        dcp.save(dict(zip("mo", get_state_dict(model, optimizer))), checkpoint_id=sys.argv[1])
dist.destroy_process_group()
"""


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("kind", "ranks", "expected"),
    [
        ("fsdp", 2, ("state-optimizer", "optimizer (Adam)", [1])),
        ("ddp", 3, ("state-other", "DistributedDataParallel", [0, 1, 2])),
    ],
)
def test_what_ranks_lose(tmp_path, kind, ranks, expected):
    write(tmp_path / "train.py", DISTRIBUTED)
    (finding,) = check(tmp_path, *TORCHRUN, "--nproc-per-node", ranks, "train.py", "{out}", kind, options=RESUME)[
        "findings"
    ]
    assert (finding["cause"], finding["state"]["object"], finding["ranks"]) == expected
    assert finding["fix"]["proved"]
