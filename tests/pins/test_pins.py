"""Each pin removes what it says, and spoils nothing else."""

import ast
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from command_line import TORCHRUN, samebits, write
from forked import run_script

from samebits import SamebitsError, pin
from samebits.model.pins import PINS, SAFE_PINS

PRELUDE = """
import concurrent.futures as futures, datetime, multiprocessing, os, random, threading, time, uuid, warnings
import numpy as np, samebits
warnings.simplefilter("ignore", samebits.PinWarning)
multiprocessing.current_process()._identity = ()
samebits.pin(PINS, SEED)
"""


def result_of(folder, pins, script, seed=0, run=0):
    source = f"{PRELUDE}{script}\nopen(OUT, 'w').write(repr(result))"
    run_script(folder, source, probed=False, PINS=pins, SEED=seed, RUN=run, OUT=folder / "result")
    return ast.literal_eval((folder / "result").read_text())


SET_ORDER = """
def order(make):
    padding = [make() for _ in range(7 * RUN)]
    numbers = {make(): number for number in range(20)}
    return [numbers[made] for made in set(numbers)]
"""
VARYING = {
    "seed-torch": "g = torch.Generator(); g.seed(); torch.seed(); result = [g.initial_seed(), torch.rand(1).item()]",
    "seed-numpy": "np.random.seed(); result = [np.random.default_rng().random(), np.random.rand()]",
    "seed-python": "result = [random.random(), random.Random().random()]; random.seed(); result += [random.random()]",
    "entropy": "import secrets; result = [os.urandom(8), uuid.uuid4().hex, secrets.token_hex()]",
    "clock-seeds": "random.seed(time.time_ns())\nresult = [random.random()]\nseed = os.getpid()\nresult += [seed]",
    "clock": "result = [time.time(), time.perf_counter_ns(), str(datetime.datetime.now())]",
    "process-id": "result = [os.getpid()]",
    "object-order": SET_ORDER + "result = [order(nn.ReLU), order(torch.Tensor)]",
    "instance-order": SET_ORDER + "class Own: pass\nresult = [order(Own)]",
    "arrival-order": """
def work(turn, gate=multiprocessing.get_context("fork").Event()):
    if turn == RUN: gate.wait(0.5)  # until the other has been taken, unless the pin holds that back
    return turn
def taken(arrivals):
    found = [work.__defaults__[0].set() or int(turn) for turn in arrivals]
    work.__defaults__[0].clear()
    return found
with futures.ThreadPoolExecutor(2) as pool:
    result = [taken(f.result() for f in futures.as_completed([pool.submit(work, turn) for turn in (0, 1)]))]
import multiprocessing.pool
with multiprocessing.pool.ThreadPool(2) as pool:
    result += [taken(pool.imap_unordered(work, (0, 1)))]
options = dict(num_workers=2, in_order=False, collate_fn=lambda b: work(b[0]), multiprocessing_context="fork")
result += [taken(torch.utils.data.DataLoader((0, 1), **options))]
""",
    "thread-generators": """
random.seed(0); np.random.seed(0)
def draw(): return [random.random(), np.random.rand(), torch.randn(2).tolist(), torch.randperm(9).tolist()]
thread = threading.Thread(target=lambda: [draw() for _ in range(1 + RUN)]); thread.start(); thread.join()
result = draw()
""",
    "thread-count": "torch.set_num_threads(2); torch.set_num_threads(1 + RUN); result = [torch.get_num_threads()]",
    "one-thread": "torch.set_num_threads(1 + RUN); result = [torch.get_num_threads()]",
    "one-worker": "result = [futures.ThreadPoolExecutor(2 + RUN)._max_workers]",
    "zero-memory": "a = np.full(8, RUN + 1.0); del a; result = [np.empty(8).tolist()]",
    "deterministic-algorithms": "torch._C._set_deterministic_algorithms(bool(RUN))\n"
    "result = [torch.are_deterministic_algorithms_enabled()]",
    "cudnn": "c = torch.backends.cudnn; c.benchmark = c.deterministic = bool(RUN)\n"
    "result = [c.benchmark, c.deterministic]",
}


@pytest.mark.parametrize("name", VARYING)
def test_a_pin_removes_its_source(tmp_path, name):
    free, pinned = ([result_of(tmp_path, pins, VARYING[name], run=run) for run in (0, 1)] for pins in ([], name))
    assert pinned[0] == pinned[1]
    if name != "arrival-order":  # there a slow machine may deliver in order anyway
        assert all(ours != theirs for ours, theirs in zip(*free, strict=True))


def test_listings_are_sorted(tmp_path):
    names = [f"{number * 7919 % 101:03}" for number in range(30)]
    for name in names:
        write(tmp_path / "data" / name, "")
    script = """
import glob, pathlib
os.chdir(OUT.parent / "data")
result = [os.listdir(), glob.glob("*"), next(os.walk("."))[2], [path.name for path in pathlib.Path().iterdir()]]
"""
    assert result_of(tmp_path, "file-order", script) == [sorted(names)] * 4


def test_workers_epochs_threads_and_tasks_still_draw_other_numbers(tmp_path):
    script = """
def draw(_=None):
    clocked = random.Random(int(time.time()))
    return [random.random(), np.random.rand(), torch.rand(1).item(), np.random.default_rng().random(), clocked.random()]
loader = torch.utils.data.DataLoader(range(4), num_workers=2, collate_fn=draw, multiprocessing_context="fork")
result = [draw(), *loader, *loader]
with futures.ThreadPoolExecutor(2) as pool:
    result += pool.map(draw, range(4))
"""
    first, second, other_seed = (result_of(tmp_path, "all", script, seed) for seed in (0, 0, 1))
    assert first == second
    numbers = [number for draws in first + other_seed for number in draws]
    assert len(set(numbers)) == len(numbers) == 130


def test_all_leaves_seeds_clocks_copies_and_keys_as_they_are(tmp_path):
    script = """
import copy, pickle
torch.manual_seed(5); random.seed(5); np.random.seed(5)
model = nn.Linear(2, 2); twin = copy.deepcopy(model)
assert len({*model.parameters(), *twin.parameters(), 1, 2}) == 6 and not vars(model.weight)
torch.utils.swap_tensors(model.weight, twin.weight)
assert pickle.loads(pickle.dumps(time.time)) is time.time
assert abs(time.time() - os.stat(__file__).st_mtime) < 300
result = [model.weight.tolist(), random.random(), np.random.rand()]
assert os.getpid() == multiprocessing.current_process().pid
"""
    assert result_of(tmp_path, "all", script) == result_of(tmp_path, [], script)


def test_classes_that_hash_by_value_still_do(tmp_path):
    script = """
import dataclasses
@dataclasses.dataclass(frozen=True)
class Key: number: int
class Mixin: pass
class Name(Mixin, str): pass
buffer = torch.zeros(1); hash(buffer); torch.utils.swap_tensors(buffer, torch.ones(1))
result = [len({Key(1), Key(1)}), Name("a") in {"a"}, len({Mixin(), Mixin()}), buffer.item()]
"""
    assert result_of(tmp_path, "all,instance-order", script) == [1, True, 2, 1.0]


def test_seeds_and_thread_counts_hold_in_tasks_and_forked_children(tmp_path):
    script = """
def in_worker(_):
    torch.set_num_threads(1)
    return torch.initial_seed(), torch.get_num_threads()
def epochs():
    loader = torch.utils.data.DataLoader(range(2), num_workers=2, collate_fn=in_worker, multiprocessing_context="fork")
    return [*loader, *loader]
torch.set_num_threads(2)
with futures.ThreadPoolExecutor(1) as pool:
    again = [torch.manual_seed(7) and pool.submit(torch.rand, 1).result().item() for _ in range(2)]
    result = [again, pool.submit(epochs).result()]
"""
    again, workers = result_of(tmp_path, "all", script)
    assert again[0] == again[1]
    assert (len({seed for seed, _ in workers}), {threads for _, threads in workers}) == (4, {1})


def test_a_late_pin_keeps_existing_keys_and_says_what_it_missed(tmp_path):
    script = """
model = nn.Linear(2, 2); state = {model.weight: 1, model: 2}
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    pinned = samebits.pin("all", seed=3)
first = torch.rand(1).item(); torch.manual_seed(3)
result = [state[model.weight], state[model], first == torch.rand(1).item()]
result += [set(pinned.too_late), "seed-torch" in pinned.applied, str(caught[0].message)]
"""
    *kept, too_late, is_seeded, warning = result_of(tmp_path, [], script)
    assert (kept, is_seeded) == ([1, 2, True], True)
    assert "object-order" in too_late
    assert ("hash-seed" in too_late) == ("PYTHONHASHSEED" not in os.environ)
    assert "samebits run --pin" in warning


@pytest.mark.parametrize(("pins", "seed"), [("nothing", 0), ("all", -1), ("all", "0"), ("all", 2**32)])
def test_bad_arguments_are_refused(pins, seed):
    with pytest.raises(SamebitsError):
        pin(pins, seed)


@pytest.mark.slow
def test_run_pins_every_rank_to_numbers_of_its_own(tmp_path):
    script = """
        import os, random, numpy, torch
        drawn = [hash("salted"), torch.rand(1).item(), numpy.random.rand(), random.random()]
        open(os.environ["RANK"], "a").write(f"{drawn}\\n")
    """
    write(tmp_path / "train.py", script)
    for _ in range(2):
        result = samebits(tmp_path, "run", "--pin", "all", "--", *TORCHRUN, "--nproc-per-node", 2, "train.py")
        assert result.returncode == 0, result.stderr
    (zero,), (one,) = (set((tmp_path / rank).read_text().splitlines()) for rank in "01")
    assert [a == b for a, b in zip(*map(ast.literal_eval, (zero, one)), strict=True)] == [True, False, False, False]
    assert not (tmp_path / ".samebits").exists()


def test_run_gives_the_job_its_settings_and_its_status(tmp_path):
    shell = 'echo "$CUBLAS_WORKSPACE_CONFIG $NCCL_ALGO $PYTHONHASHSEED $0"; exit 7'
    result = samebits(tmp_path, "run", "--pin", "all", "--", "sh", "-c", shell, "{out}", PYTHONHASHSEED="5")
    assert (result.returncode, result.stdout) == (7, ":4096:8 Ring 5 {out}\n")


def test_addresses_repeat(tmp_path):
    results = [samebits(tmp_path, "run", "--pin", "addresses", sys.executable, "-c", "print(id([]))") for _ in "ab"]
    if "does not allow" in results[0].stderr:
        pytest.skip("this system refuses it")
    assert results[0].stdout == results[1].stdout != ""


def test_spawned_children_of_a_pinned_program_are_pinned_apart(tmp_path):
    script = """
        import multiprocessing, random, samebits
        def show(): print(random.random(), hash("salted"))
        if __name__ == "__main__":
            samebits.pin("all")
            for _ in range(2):
                child = multiprocessing.get_context("spawn").Process(target=show); child.start(); child.join()
    """
    command = [sys.executable, write(tmp_path / "train.py", script)]
    first, second = (subprocess.run(command, capture_output=True, text=True).stdout for _ in "ab")
    assert first == second
    assert len(set(first.splitlines())) == 2


def test_the_reference_page_is_that_of_the_catalogue():
    writer = runpy.run_path(str(Path(__file__).parents[2] / "docs" / "write_pins.py"))
    assert writer["PAGE"].read_text() == writer["page"](), "run make docs"


def test_every_pin_is_applied_somehow():
    from samebits.pins.apply import _APPLIERS

    assert {name for name in PINS if name not in _APPLIERS and not PINS[name].environment} == {"hash-seed", "addresses"}
    assert "clock" not in SAFE_PINS


@pytest.mark.gpu
def test_fresh_memory_on_a_gpu_is_zeroed(tmp_path):
    script = "torch.ones(999, device='cuda'); result = torch.empty(999, device='cuda').sum().item()"
    assert (result_of(tmp_path, [], script), result_of(tmp_path, "zero-memory", script)) == (999, 0)
