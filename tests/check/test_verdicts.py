"""What is provoked, and what each kind of trouble is reported as."""

import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest
from command_line import LOCATE, LOOP, SAMEBITS, check, samebits, write
from forked_job import forked_check

from samebits.check.request import Request
from samebits.check.session import run_check
from samebits.report.progress import ErrorStreamProgress
from samebits.runs.store import Store
from samebits.runs.supervision import Patience


def test_the_demo_prints_what_the_readme_shows(tmp_path):
    result = samebits(tmp_path, "demo", COLUMNS="100")
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    lines = result.stdout.splitlines()
    random = ("At step 20", "  size", "          ", "Cost:")
    assert result.returncode == 0
    assert 15 < len(lines) <= 26
    assert [line for line in lines if line not in readme and not line.startswith(random)] == []
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("quiet", [False, True])
def test_a_quiet_check_says_nothing_of_its_search(tmp_path, capfd, quiet):
    write(tmp_path / "train.py", LOOP, "torch.seed()\ntrain(3)")
    assert forked_check(tmp_path, quiet=quiet, max_launches=4)["verdict"] == "different"
    said = capfd.readouterr().err
    assert said == "" if quiet else "Tracing to find where" in said


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc" or platform.machine() != "x86_64", reason="needs glibc's malloc")
def test_a_read_of_fresh_memory_is_provoked_and_located(tmp_path):
    write(tmp_path / "train.py", LOOP, "train(2)\nscale = 1 + torch.empty(1 << 24)[-3:]\ntrain(2, scale)")
    report = check(tmp_path, options=LOCATE)
    finding = report["findings"][0]
    assert (finding["origin"], finding["step"], finding["locations"][0]["line"]) == ("unwritten-memory", 3, 10)
    assert (report["launches"], report["coverage"]["provoked"]) == (
        4,
        ["the hash seed", "fresh memory", "the clock's second"],
    )


@pytest.mark.slow
def test_the_users_own_settings_are_not_overridden(tmp_path):
    script = "import os; assert os.environ['MALLOC_PERTURB_'] == '7'; train(2, 1 + hash('salted') / 2**64)"
    write(tmp_path / "train.py", LOOP, script)
    report = check(tmp_path, PYTHONHASHSEED="5", MALLOC_PERTURB_="7", options=["--runs", "3"])
    assert (report["verdict"], report["launches"], report["coverage"]["provoked"]) == (
        "same",
        3,
        ["the clock's second"],
    )


def test_a_script_does_not_take_our_hash_seed_for_the_users(tmp_path):
    script = "import os; print(os.environ.get('PYTHONHASHSEED'))"
    report = check(tmp_path, sys.executable, "-c", script, PYTHONPATH="")  # and with no other sitecustomize
    assert report["findings"][0]["output"] == ["None"]


def test_a_batch_from_loader_workers_is_located_at_the_loop(tmp_path):
    script = """
        import os; from torch.utils.data import DataLoader
        def collate(_): return torch.tensor(1 + os.getpid() / 1e5)
        for scale in DataLoader(range(9), num_workers=1, collate_fn=collate, multiprocessing_context="fork"):
            train(1, scale)
    """
    write(tmp_path / "train.py", LOOP, script)
    finding = forked_check(tmp_path, max_launches=4)["findings"][0]
    assert (finding["origin"], finding["step"], finding["locations"][0]["line"]) == ("loader-batch", 1, 11)


def test_runs_that_end_at_different_steps_are_different(tmp_path):
    write(tmp_path / "train.py", LOOP, "import sys; train(3 + ('run-2' in sys.argv[1]))")
    report = forked_check(tmp_path, "{out}", max_launches=2)
    assert (report["verdict"], report["steps"], report["findings"][0]["step"]) == ("different", 3, 4)


def test_runs_that_agree_despite_other_thread_counts_are_not_trusted(tmp_path):
    script = "import sys; torch.set_num_threads(1 + ('/run-2' in sys.argv[1])); train(2 + ('/run-3' in sys.argv[1]))"
    write(tmp_path / "train.py", LOOP, script)
    report = forked_check(tmp_path, "{out}", max_launches=4)
    assert (report["verdict"], report["launches"]) == ("different", 3)


def test_tasks_that_a_pool_hands_out_in_another_order_are_no_difference(tmp_path):
    script = """
        import multiprocessing, sys
        barrier = multiprocessing.get_context("fork").Barrier(2)
        def fold(number):
            barrier.wait()
            worker = multiprocessing.current_process()._identity[-1]
            swapped = number >= 2 and "run-2" in sys.argv[1]  # as if the other worker had been quicker
            train(2, 1 + (worker + swapped) % 2)
        with multiprocessing.get_context("fork").Pool(2) as pool:
            pool.map(fold, range(4), chunksize=1)
    """
    write(tmp_path / "train.py", LOOP, script)
    report = forked_check(tmp_path, "{out}")
    assert (report["verdict"], "pool" in report["findings"][0]["summary"]) == ("inconclusive", True)


def test_a_difference_that_the_trace_does_not_repeat_names_no_op(tmp_path):
    write(tmp_path / "train.py", LOOP, "import sys; train(2, 1 + ('/run-2' in sys.argv[1]))")
    report = forked_check(tmp_path, "{out}", max_launches=6)
    finding = report["findings"][0]
    assert (report["verdict"], finding["step"], finding["op"], finding["locations"]) == ("different", 1, None, [])
    assert "traced runs all agreed" in finding["summary"]


@pytest.mark.parametrize(
    ("script", "shell", "message", "output"),
    [
        ("print('hello')", "", "never imported torch", "hello"),
        ("import torch; print('ready')", "", "no training step", "ready"),
        (LOOP + "train(3); raise ValueError('bad batch')", "", "exit status 1 after step 3", "ValueError: bad batch"),
        (LOOP + "train(3); raise KeyError(1)", "| cat", "raised KeyError after step 3", "KeyError: 1"),
        (LOOP + "import sys; train(3); sys.exit('no data')", "| cat", "exited with status 1 after step 3", "no data"),
        (
            "print('[rank1]: KeyError: 2\\n[rank0]: RuntimeError: closed'); exit(1)",
            "",
            "status 1",
            "[rank1]: KeyError: 2",
        ),
        ("import os; print('bye'); os.abort()", "", "signal 6", "bye"),
    ],
)
def test_missing_evidence_is_inconclusive(tmp_path, script, shell, message, output):
    write(tmp_path / "train.py", script)
    report = check(tmp_path, "sh", "-c", f"exec {sys.executable} train.py 2>&1 {shell}")
    assert (report["verdict"], report["launches"]) == ("inconclusive", 1)
    assert message in report["findings"][0]["summary"]
    assert report["findings"][0]["output"][-1] == output


@pytest.mark.parametrize(
    ("wait", "patience", "cause"),
    [("time.sleep(600)", Patience(200, 3), "hang"), ("pass", Patience(5, 200), "time-limit")],
)
def test_a_stuck_job_is_stopped_and_its_line_shown(tmp_path, wait, patience, cause):
    folder = tmp_path / "déjà vu"
    write(folder / "train.py", f"import time\nprint('waiting')\nwhile True: {wait}")
    request = Request([sys.executable, "train.py"], 20, 2, patience)
    (finding,) = run_check(request, Store(Path(".samebits"), folder), ErrorStreamProgress(quiet=True)).findings
    assert (finding.cause, finding.output) == (cause, ("waiting",))
    assert (finding.locations[0].file, finding.locations[0].line) == ("train.py", 3)


@pytest.mark.parametrize("free_kib", [0, 100, 1500])
def test_a_full_disk_is_named_and_costs_no_file(tmp_path, free_kib):
    if subprocess.run(["sh", "-c", f"unshare -rm mount -t tmpfs none {tmp_path}"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    script = f"""
        mount -t tmpfs -o size={2000 + free_kib}k none {tmp_path} && cd {tmp_path} || exit
        head -c 2000k /dev/zero > best.pt
        {" ".join(SAMEBITS)} check --json -- {sys.executable} -c 'open("best.pt", "w")'
        echo $? $(wc -c < best.pt) >&2
    """
    result = subprocess.run(["unshare", "-rm", "sh", "-c", script], capture_output=True, text=True)
    finding = json.loads(result.stdout)["findings"][0]
    assert result.stderr.splitlines()[-1] == "3 2048000"
    assert (finding["cause"], "space" in finding["summary"]) == ("storage", True)


@pytest.mark.gpu
def test_a_race_on_a_gpu_is_located(tmp_path):
    script = """
        import torch
        torch.manual_seed(0)
        table = torch.randn(4, device="cuda", requires_grad=True)
        rows, scale = torch.randint(4, (1 << 20,), device="cuda"), torch.randn(1 << 20, device="cuda")
        optimizer = torch.optim.SGD([table], lr=1e-6)
        while True:
            picked = table.index_select(0, rows)
            (picked * scale).sum().backward()
            optimizer.step()
    """
    write(tmp_path / "train.py", script)
    finding = check(tmp_path)["findings"][0]
    assert (finding["origin"], finding["locations"][0]["line"]) == ("same-inputs", 7)
    assert (finding["cause"], finding["fix"]["proved"], finding["kernel"]["results"] > 1) == ("kernel", True, True)


def test_a_race_that_one_side_always_wins_is_provoked(tmp_path):
    script = """
        import random, threading
        random.seed(0)
        go = threading.Event()
        threading.Thread(target=lambda: go.wait(0.02) or random.random()).start()
        scale = random.random()
        go.set()
        train(2, scale)
    """
    write(tmp_path / "train.py", LOOP, script)
    report = check(tmp_path, options=["--runs", "4", "--max-launches", "4"])
    assert (report["verdict"], "the timing of workers" in report["coverage"]["provoked"]) == ("different", True)
