"""The experiment from end to end. The single faults are in tests/bug_reports."""

import json
import signal
import sys
import time

import pytest
from command_line import LOOP, check, samebits, start_check, wait_until, write
from forked_job import forked_check

from samebits.runs.reading import read_record

UNSEEDED = "import random\nrng = random.Random()\ntrain(1, 1 + rng.random())\n"
UNPINNABLE = "noise = open('/dev/urandom', 'rb').read(4)\ntrain(2, 1 + int.from_bytes(noise, 'big') / 2**32)"


@pytest.mark.slow
def test_three_faults_give_three_findings(tmp_path):
    script = """
        import time, numpy as np
        rng = np.random.default_rng()
        letters = list(set("abcdefghijklmnop"))
        generator = torch.Generator().manual_seed(time.time_ns())
        print(time.time(), np.random.rand())
        train(1)
        train(2, 1 + rng.random())
        train(2, 1 + int("".join(letters), 36) / 36**16)
        train(2, 1 + torch.rand(1, generator=generator))
    """
    write(tmp_path / "train.py", LOOP, script)
    report = check(tmp_path)
    assert [(f["cause"], f["step"], f["locations"][0]["line"], f["fix"]["pins"]) for f in report["findings"]] == [
        ("rng-numpy", 2, 10, ["seed-numpy"]),
        ("hash-order", 4, 11, ["hash-seed"]),
        ("clock", 6, 12, ["clock-seeds"]),
    ]
    assert all(f["fix"]["proved"] and f["fix"]["runs"] >= 4 and f["fix"]["cost"] > 0 for f in report["findings"])
    assert (report["drift"]["step"], report["drift"]["weights"] > 0) == (7, True)


@pytest.mark.slow
def test_what_no_pin_removes_is_unknown_and_nothing_is_proved(tmp_path):
    write(tmp_path / "train.py", LOOP, UNSEEDED, UNPINNABLE)
    first, second = check(tmp_path)["findings"]
    assert (first["cause"], first["locations"][0]["line"], first["fix"]["proved"]) == ("rng-python", 10, False)
    assert (second["cause"], second["step"], second["fix"]) == ("unknown", 2, None)
    assert {"hash-seed", "seed-numpy", "one-thread"} <= set(second["ruled_out"])


def test_a_fault_with_two_outcomes_needs_more_runs_and_the_limit_leaves_it_unproved(tmp_path):
    script = "import random, sys\nnoise = random.random()\ntrain(2, 1 + 0 * noise + ('run-2' in sys.argv[1]))"
    write(tmp_path / "train.py", LOOP, script)  # as if every trial had been lucky
    report = forked_check(tmp_path, "{out}", max_launches=9)
    (finding,) = report["findings"]
    assert (report["launches"], finding["cause"]) == (9, "unknown")
    assert (finding["fix"]["proved"], finding["fix"]["runs"]) == (False, 5)
    assert "--max-launches" in report["notes"][-1]


@pytest.mark.slow
def test_ctrl_c_after_the_verdict_gives_what_is_known(tmp_path):
    script = "import sys, time\nif 'trial' in sys.argv[1]: open(sys.argv[1] + '/waiting', 'w'); time.sleep(600)\n"
    write(tmp_path / "train.py", LOOP, script, UNSEEDED)
    process = start_check(tmp_path, sys.executable, "train.py", "{out}")
    wait_until(lambda: list(tmp_path.glob(".samebits/checks/1/trial-1/out/waiting")))
    process.send_signal(signal.SIGINT)
    out, err = process.communicate()
    (finding,) = json.loads(out)["findings"]
    assert (process.returncode, finding["cause"], finding["fix"], finding["step"]) == (1, "unknown", None, 1)
    assert "--pin seed-python" in finding["advice"]
    assert err.index("different: Runs 1 and 2") < err.index("traced run 1")


def test_a_time_limit_before_the_verdict_is_inconclusive(tmp_path):
    write(tmp_path / "train.py", "import time; time.sleep(600)")
    report = check(tmp_path, options=["--max-time", "1"])
    assert (report["verdict"], report["findings"][0]["cause"]) == ("inconclusive", "time-limit")


def test_pins_from_the_settings_make_it_same_in_two_launches(tmp_path):
    write(tmp_path / "train.py", LOOP, UNSEEDED, "train(1, 1 + hash('salted') / 2**64)")
    write(tmp_path / "pyproject.toml", '[tool.samebits]\npin = ["seed-python", "hash-seed"]')
    report = check(tmp_path)
    assert (report["verdict"], report["launches"], report["pins"]) == ("same", 2, ["seed-python", "hash-seed"])
    assert "the hash seed" not in report["coverage"]["provoked"]


def test_tasks_that_take_each_others_jobs_are_no_difference(tmp_path):
    script = """
        import concurrent.futures, sys, threading, torch
        barrier = threading.Barrier(2)
        def fit(turn):
            weight = torch.full((2,), 1.0 + (turn + ("run-2" in sys.argv[1])) % 2, requires_grad=True)
            for _ in range(3):
                weight.square().sum().backward()
                weight.data -= 0.1 * weight.grad
                barrier.wait()
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            list(pool.map(fit, range(2)))
    """
    write(tmp_path / "train.py", script)
    assert forked_check(tmp_path, "{out}")["verdict"] == "inconclusive"
    assert forked_check(tmp_path, "alike")["verdict"] == "same"


def test_an_unknown_pin_is_refused_with_the_nearest_name(tmp_path):
    for command in ("check", "run"):
        result = samebits(tmp_path, command, "--pin", "hash-sed", "--", "true")
        assert (result.returncode, "Did you mean hash-seed?" in result.stderr) == (2, True)


def test_a_first_run_that_fills_a_cache_proves_no_pin(tmp_path):
    script = "import os\nif not os.path.exists('cache'): os.mkdir('cache'); torch.rand(1)\ntrain(2)"
    write(tmp_path / "train.py", LOOP, script)
    (finding,) = forked_check(tmp_path, keep=[str(tmp_path / "cache")])["findings"]
    assert (finding["cause"], finding["fix"], "Only the first run" in finding["summary"]) == ("unknown", None, True)


def test_pins_in_the_code_and_in_the_flags_add_up_and_leave_the_probe_its_own_clock(tmp_path):
    script = """
        import os, threading, time, warnings, numpy as np, samebits
        warnings.simplefilter("ignore")
        samebits.pin("all")
        threading.Thread(target=print).start()
        for _ in range(3):
            samebits.step(torch.tensor([np.random.default_rng().random(), time.time() % 1, os.getpid()]))
    """
    write(tmp_path / "train.py", "import torch\n", script)
    report = check(tmp_path, options=["--pin", "clock,process-id"])
    assert report["verdict"] == "same"
    (record,) = (read_record(str(path)) for path in tmp_path.glob(".samebits/checks/1/run-2/records/*.record"))
    assert abs(record.steps[-1].time - time.time()) < 600
