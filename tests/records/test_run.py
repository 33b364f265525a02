"""`samebits run --record` and `--steps` on real jobs."""

import fcntl
import json
import os
import resource
import runpy
import signal
import socket
import subprocess
import sys
import textwrap

import pytest
import torch
from command_line import LOOP, SAMEBITS, TORCHRUN, samebits, wait_until, write
from forked import PRELUDE, exit_code, run_script

from samebits import fingerprint
from samebits.fingerprints.quick import ordinary_fingerprints
from samebits.model.plan import RealJob
from samebits.probe.real_job import appending
from samebits.runs.recording import read_recording

GAN = """
nets = [nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4)) for _ in range(2)]
optimizers = [torch.optim.Adam(net.parameters()) for net in nets]
for step in range(STEPS):
    optimizers[step % 2].zero_grad()
    nets[1](nets[0](torch.randn(3, 4))).square().sum().backward()
    optimizers[step % 2].step()
    AFTER
"""
DDP = """
import os, sys, torch
torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
weight = torch.ones(3, requires_grad=True)
for step in range(1, int(sys.argv[1]) + 1):
    (weight * torch.randn(3) * (1 + torch.distributed.get_rank())).square().sum().backward()
    torch.distributed.all_reduce(weight.grad)
    weight.data -= 0.01 * weight.grad
    weight.grad = None
torch.distributed.destroy_process_group()
"""
ATTACH = """
import os
from samebits.probe import hooks
from samebits.probe.real_job.writer import JobWriter
writer = JobWriter(job)
hooks.attach(writer.plan, writer)
"""


def gan(steps, after="pass"):
    return GAN.replace("STEPS", str(steps)).replace("AFTER", after)


def recorded(folder, source, steps=0):
    """The exit status of a script that is recorded in run.rec, in a forked process."""
    script = write(folder / "job.py", ATTACH, PRELUDE, source)
    job = RealJob(str(folder / "run.rec"), "launch", steps)
    return exit_code(runpy.run_path, str(script), {"job": job, "folder": folder})


def test_a_gan_has_the_fingerprints_of_a_check_in_ten_bytes_each(tmp_path):
    checked = run_script(tmp_path, "import random; random.seed(0)" + gan(120))
    assert recorded(tmp_path, "import random; random.seed(0)" + gan(120)) == 0
    (record,) = read_recording(tmp_path / "run.rec").trainers
    for ours, theirs in zip(record.steps, checked.steps, strict=True):
        assert {s: v for s, v in ours.by_slot().items() if s.name != "numpy"}.items() <= theirs.by_slot().items()
        assert ours.slots == theirs.slots
    assert record.platform.signature and record.exit == ""
    # Without xdist, the job is forked from pytest itself, whose files then count as the program's.
    listing = sum(len(f'"{name}":"{digest}",') for name, digest in record.platform.program.sources.items())
    assert (tmp_path / "run.rec").stat().st_size - listing <= 10 * sum(len(step.slots) - 6 for step in record.steps)


def test_a_killed_job_keeps_its_whole_steps(tmp_path):
    assert recorded(tmp_path, gan(9, "step == 4 and os.kill(os.getpid(), 9)")) == -signal.SIGKILL
    recording = read_recording(tmp_path / "run.rec")
    assert (recording.last_step, recording.cut_off) == (5, True)


@pytest.mark.parametrize("steps", [0, 80])
def test_a_full_disk_neither_stops_the_training_nor_its_count(tmp_path, steps):
    limit = f"import resource; resource.setrlimit({resource.RLIMIT_FSIZE}, (8000, 8000))"
    assert recorded(tmp_path, limit + gan(100, "(folder / 'done').write_text(str(step + 1))"), steps) == 0
    recording = read_recording(tmp_path / "run.rec")
    assert recording.cut_off and 0 < recording.last_step < 70
    assert (tmp_path / "done").read_text() == ("79" if steps else "100")


def test_a_failure_of_the_probe_is_recorded_without_its_text(tmp_path):
    fault = "step == 2 and hooks.detector.on_step.append(lambda *_: {}['hunter2'])"
    assert recorded(tmp_path, gan(6, fault)) == 0
    (record,) = read_recording(tmp_path / "run.rec").trainers
    assert (record.last_step, record.errors) == (3, ["KeyError"])
    assert b"hunter2" not in (tmp_path / "run.rec").read_bytes()


def test_stopping_lets_threads_finish_and_flushes_files(tmp_path):
    source = """
        import threading
        log = open(folder / "log", "w")
        log.write("buffered")
        saver = threading.Thread(target=lambda: (threading.main_thread().join(), (folder / "saved").touch()))
        saver.start()
    """
    assert recorded(tmp_path, textwrap.dedent(source) + gan(9), steps=3) == 0
    recording = read_recording(tmp_path / "run.rec")
    assert (recording.last_step, recording.cut_off) == (3, False)
    assert (tmp_path / "log").read_text() == "buffered" and (tmp_path / "saved").exists()


@pytest.mark.slow
def test_a_loop_without_an_optimizer_may_end_at_the_last_step_by_itself(tmp_path):
    write(tmp_path / "train.py", LOOP, "import atexit; atexit.register(print, 'once'); train(3)")
    result = samebits(tmp_path, "run", "--record", "a", "--steps", 3, "--", sys.executable, "train.py")
    assert (result.returncode, result.stdout, read_recording(tmp_path / "a").last_step) == (0, "once\n", 3)


@pytest.mark.slow
def test_a_job_that_torchrun_restarts_is_read_as_one_attempt(tmp_path):
    fault = "if os.environ['TORCHELASTIC_RESTART_COUNT'] == '0': os.kill(os.getpid(), 9)"
    write(tmp_path / "train.py", LOOP, f"import os\ntrain(4)\n{fault}\ntrain(4)")
    assert not samebits(tmp_path, "run", "--record", "a", "--", *TORCHRUN, "--max-restarts=1", "train.py").returncode
    recording = read_recording(tmp_path / "a")
    assert ([record.last_step for record in recording.trainers], recording.cut_off) == ([8], False)


def test_the_dummy_step_of_a_distributed_checkpoint_is_none(tmp_path):
    source = """
        from torch.distributed.checkpoint.state_dict import get_state_dict
        model = nn.Linear(2, 2)
        optimizer = torch.optim.Adam(model.parameters())
        torch.optim.lr_scheduler.StepLR(optimizer, 1)
        get_state_dict(model, optimizer)
        model(torch.ones(2)).sum().backward()
        optimizer.step()
    """
    assert run_script(tmp_path, source).last_step == 1


def test_a_model_that_changes_is_named_anew(tmp_path):
    source = """
        model = nn.ModuleDict({"a": nn.Linear(2, 2)})
        optimizer = torch.optim.SGD(model.parameters())
        changes = {
            3: lambda: model.register_buffer("count", torch.zeros(1)),
            6: lambda: setattr(model, "count", torch.ones(1)),
            9: lambda: model.update({"b": model.pop("a")}),
        }
        for step in range(1, 10):
            changes.get(step, int)()
            next(iter(model.values()))(torch.ones(2)).sum().backward()
            optimizer.step()
    """
    steps = [{slot.key: value for slot, value in step.by_slot().items()} for step in run_script(tmp_path, source).steps]
    zero, one = (fingerprint(torch.full((1,), value)).value for value in (0.0, 1.0))
    assert [step.get("buffer:count") for step in steps] == [None] * 3 + [zero] * 3 + [one] * 4
    assert ["weight:b.bias" in step for step in steps] == [False] * 9 + [True]


def test_the_short_cut_gives_the_same_fingerprints_or_none():
    ordinary = [torch.randn(5, 300), torch.nn.Parameter(torch.ones(())), torch.arange(9)[2:5], torch.ones(4)[:0]]
    assert ordinary_fingerprints(ordinary) == [fingerprint(tensor).value for tensor in ordinary]
    freed = torch.ones(8)[4:]
    freed.untyped_storage().resize_(0)
    complex_ = torch.randn(1, dtype=torch.complex64).conj()
    unusual = [
        freed,
        complex_,
        complex_.imag,
        torch.ones(2, 3).T,
        torch.ones(2).to_sparse(),
        torch.ones(1, device="meta"),
    ]
    assert [ordinary_fingerprints([*ordinary, value]) for value in (*unusual, None)] == [None] * 7


def test_on_a_network_disk_a_step_does_not_wait_for_the_lock(tmp_path, monkeypatch):
    monkeypatch.setattr(appending, "is_networked", lambda _: True)
    appender = appending.Appender(str(tmp_path / "a"))
    hold = f"import fcntl; f = open('a', 'a'); fcntl.lockf(f, {fcntl.LOCK_EX}); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", hold], cwd=tmp_path, stdin=-1, stdout=-1) as other:
        other.stdout.readline()
        appender.append(b"one")
        assert (tmp_path / "a").read_bytes() == b""
        appender.append(b"two")
        other.communicate(b"\n")
    wait_until((tmp_path / "a").read_bytes)
    appender.append(b"!", is_last=True)
    assert (tmp_path / "a").read_bytes() == b"onetwo!"


def test_steps_end_the_whole_job_and_no_secret_is_kept(tmp_path):
    write(tmp_path / "train.py", LOOP, "train(10**6)")
    write(tmp_path / "pyproject.toml", "[tool.samebits]\nsteps = 2")
    script = f"{sys.executable} train.py --token hunter2; touch went-on; exit 4"
    result = samebits(tmp_path, "run", "--record", "a", "--steps", 30, "--", "sh", "-c", script, API_KEY="swordfish")
    assert (result.returncode, sorted(os.listdir(tmp_path))) == (0, ["a", "pyproject.toml", "train.py"])
    assert not any(secret in (tmp_path / "a").read_bytes() for secret in (b"hunter2", b"swordfish", bytes(tmp_path)))
    report = json.loads(samebits(tmp_path, "diff", "a", "a", "--json", "--html", "a.html").stdout)
    assert (report["guarantee"], report["verdict"], report["steps"]) == ("baseline", "same", 30)


@pytest.mark.parametrize("steps", [[], ["--steps", "5"]])
def test_the_job_keeps_its_status_and_an_empty_record_is_warned_of(tmp_path, steps):
    shell = 'echo "$WANDB_MODE$MALLOC_PERTURB_$PYTHONHASHSEED"; exit 7'
    result = samebits(tmp_path, "run", "--record", "a", *steps, "sh", "-c", shell, PYTHONHASHSEED="", WANDB_MODE="")
    assert (result.returncode, result.stdout) == (7, "\n")
    assert "nothing is recorded in a" in result.stderr


def test_signals_reach_a_job_that_is_counted(tmp_path):
    shell = "trap 'touch warned' USR1; touch ready; while :; do sleep 0.05; done"
    with subprocess.Popen([*SAMEBITS, "run", "--steps", "5", "sh", "-c", shell], cwd=tmp_path) as job:
        wait_until((tmp_path / "ready").exists)
        job.send_signal(signal.SIGUSR1)
        wait_until((tmp_path / "warned").exists)
        job.terminate()
    assert job.returncode == -signal.SIGTERM


@pytest.mark.slow
def test_a_device_that_is_full_does_not_stop_the_training(tmp_path):
    write(tmp_path / "train.py", LOOP, "train(5); print('trained')")
    result = samebits(tmp_path, "run", "--record", "/dev/full", "--", sys.executable, "train.py")
    assert (result.returncode, result.stdout, result.stderr.count("No space left")) == (0, "trained\n", 1)


@pytest.mark.slow
@pytest.mark.parametrize("files", ["aa", "ab"], ids=["shared disk", "separate disks"])
def test_a_launcher_on_each_node(tmp_path, files):
    write(tmp_path / "train.py", DDP)
    options = ["--steps", "6", "--"]
    assert not samebits(
        tmp_path, "run", "--record", "a", *options, *TORCHRUN, "--nproc-per-node=2", "train.py", 99
    ).returncode
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    nodes = [
        subprocess.Popen(
            [
                *SAMEBITS,
                "run",
                "--record",
                file,
                *options,
                *TORCHRUN[:3],
                *meeting,
                f"--node-rank={node}",
                "train.py",
                "99",
            ],
            cwd=tmp_path,
            env={**os.environ, "OMP_NUM_THREADS": "1"},
        )
        for node, file in enumerate(files)
    ]
    assert [node.wait() for node in nodes] == [0, 0]
    (tmp_path / "all").write_bytes(b"".join((tmp_path / file).read_bytes() for file in set(files)))
    report = json.loads(samebits(tmp_path, "diff", "all", "a.1", "--json").stdout)
    assert (report["verdict"], report["steps"], report["coverage"]["ranks"]) == ("same", 6, 2)
