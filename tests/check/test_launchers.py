"""The probe gets in, however the training is started, and the ranks are told apart."""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from command_line import LOCATE, LOOP, TORCHRUN, check, start_check, write

FOREVER = "train(10**9)"


def covered(report):
    return report["verdict"], report["steps"], report["launches"], (report["coverage"] or {}).get("ranks")


def test_a_shell_script_that_sets_pythonpath_and_runs_a_module(tmp_path):
    write(tmp_path / "project/train.py", LOOP, FOREVER)
    script = write(tmp_path / "run.sh", f"#!/bin/sh\nPYTHONPATH=. {sys.executable} -m project.train | cat\ntouch next")
    script.chmod(0o755)
    assert covered(check(tmp_path, "./run.sh", options=["--steps", "3"])) == ("same", 3, 2, 1)
    assert not list(tmp_path.rglob("next"))


@pytest.fixture
def other_environment(tmp_path):
    """It can import torch, but not samebits."""
    folder = tmp_path / "env"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    packages = next(folder.glob("lib/*/site-packages"))
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "samebits" not in entry.name:
            (packages / entry.name).symlink_to(entry)
    assert subprocess.run([folder / "bin/python", "-c", "import samebits"], capture_output=True).returncode
    return folder


def test_uv_run_in_an_environment_without_samebits_keeps_its_sitecustomize(tmp_path, other_environment):
    uv = pytest.importorskip("uv").find_uv_bin()
    write(tmp_path / "extra/sitecustomize.py", "MINE = True")
    checks = "import importlib.util, sitecustomize; assert sitecustomize.MINE; importlib.util.find_spec('torch')\n"
    write(tmp_path / "train.py", checks, LOOP, FOREVER)
    command = [uv, "run", "--offline", "--no-project", "--no-cache", "train.py"]
    report = check(tmp_path, *command, VIRTUAL_ENV=str(other_environment), PYTHONPATH=str(tmp_path / "extra"))
    assert covered(report) == ("same", 20, 2, 1)


def test_a_python_that_the_probe_cannot_enter_is_stopped_and_explained(tmp_path, other_environment):
    write(tmp_path / "train.py", LOOP, FOREVER)
    report = check(tmp_path, other_environment / "bin/python", "-I", "train.py")
    assert covered(report) == ("inconclusive", 0, 1, None)
    assert "install samebits in that Python" in report["findings"][0]["advice"]


@pytest.mark.parametrize(
    ("program", "advice"), [("sbatch", "batch script"), ("ssh", "other machine"), ("docker", "-e")]
)
def test_a_command_that_leaves_our_reach_is_not_started(tmp_path, program, advice):
    write(tmp_path / program, "#!/bin/sh\nexit 1").chmod(0o755)
    report = check(tmp_path, program, "job", PATH=f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    assert covered(report) == ("inconclusive", 0, 0, None)
    assert advice in report["findings"][0]["advice"]


@pytest.mark.slow
def test_spawned_workers_without_a_process_group(tmp_path):
    script = """
        def work(index):
            train(2)
            train(10**9, scale=1 + index * hash("salted") / 2**64)
        if __name__ == "__main__":
            torch.multiprocessing.spawn(work, nprocs=2)
    """
    write(tmp_path / "train.py", LOOP, script)
    report = check(tmp_path, options=["--steps", "4", *LOCATE])
    assert covered(report) == ("different", 4, 4, 2)
    assert (report["findings"][0]["step"], report["findings"][0]["ranks"]) == (3, [1])


@pytest.mark.parametrize(
    "wrap", ["nn.parallel.DistributedDataParallel(model)", pytest.param("fully_shard(model)", marks=pytest.mark.slow)]
)
def test_under_torchrun_the_rank_where_it_began_is_named(tmp_path, wrap):
    script = f"""
        import os, torch
        from torch import nn
        from torch.distributed.fsdp import fully_shard
        torch.distributed.init_process_group("gloo")
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        def noise(gradient):
            return gradient + torch.full((4,), os.getpid() / 1e6)
        model = {wrap}
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(1, 10**9):
            output = model(torch.randn(2, 4)) * 2
            if step >= 2 and torch.distributed.get_rank() == 1:
                output.register_hook(noise)
            output.square().mean().backward()
            optimizer.step()
    """
    write(tmp_path / "train.py", script)
    report = check(tmp_path, *TORCHRUN, "--nproc-per-node", "2", "train.py", options=["--steps", "3", *LOCATE])
    finding = report["findings"][0]
    assert covered(report) == ("different", 3, 4, 2)
    assert (finding["step"], finding["ranks"], finding["locations"][0]["line"]) == (2, [1], 8)


def test_a_rank_that_never_reports_is_inconclusive(tmp_path):
    write(tmp_path / "train.py", LOOP, "train(2)")
    report = check(tmp_path, TORCHELASTIC_RUN_ID="x", RANK="0", WORLD_SIZE="3")
    assert (report["verdict"], report["findings"][0]["ranks"]) == ("inconclusive", [1, 2])


def test_srun_starts_the_job_outside_our_process_tree(tmp_path):
    """The test plays slurmd. The job's writes are undone all the same, and it ends though nobody can kill it."""
    srun = """
        import json, os, sys, time
        with open(os.environ["QUEUE"], "w") as queue:
            json.dump([sys.argv[1:], dict(os.environ)], queue)
        time.sleep(600)
    """
    write(tmp_path / "srun.py", srun)
    write(tmp_path / "train.py", LOOP, "torch.save(weight, 'best.pt')\n", FOREVER)
    write(tmp_path / "best.pt", "original")
    os.mkfifo(tmp_path / "queue")
    host = start_check(tmp_path, sys.executable, "srun.py", sys.executable, "train.py", QUEUE="queue")
    for _ in range(2):
        command, environment = json.loads((tmp_path / "queue").read_text())
        subprocess.run(command, env={**environment, "SLURM_PROCID": "0"}, cwd=tmp_path)
    assert covered(json.loads(host.communicate()[0])) == ("same", 20, 2, 1)
    assert (tmp_path / "best.pt").read_text() == "original"


@pytest.mark.slow
def test_training_that_a_script_puts_in_the_background_is_followed(tmp_path):
    write(tmp_path / "train.py", LOOP, "import sys; train(int(sys.argv[1]))")
    script = f"{sys.executable} train.py 2; {sys.executable} train.py 99 &"
    assert covered(check(tmp_path, "sh", "-c", script)) == ("same", 20, 2, 1)
