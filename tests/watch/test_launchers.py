"""What we take torchrun and Slurm to mean. torchrun's own parser is the reference."""

import os

import pytest
from torch.distributed import launch, run
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint

from samebits.probe.recorder import rank_and_world_size
from samebits.probe.watched.line import local_rank
from samebits.watch.launchers import Shape, Torchrun


def agrees_with(parse, program, words):
    torchrun, theirs = Torchrun.find([*program, *words], os.environ), parse(words)
    theirs.master_port = theirs.master_port or 29500
    assert torchrun.is_whole_command
    assert torchrun.nodes == (1 if theirs.standalone else run.parse_min_max_nnodes(theirs.nnodes)[1])
    assert torchrun.node_rank == (theirs.node_rank if theirs.rdzv_backend == "static" else None)
    assert torchrun.rendezvous == parse_rendezvous_endpoint(run.get_rdzv_endpoint(theirs), 29400)
    after = parse(torchrun.reshaped(Shape(nodes=7, without=(0,)), 9, {})[0][len(program) :])
    assert (after.training_script, after.training_script_args) == (theirs.training_script, theirs.training_script_args)
    assert (after.nnodes, int(after.nproc_per_node)) == ("7", int(theirs.nproc_per_node) - 1)


@pytest.mark.parametrize(
    "options",
    [
        "--nnode=2 --node_ra 1 --master_a a --master-p 77",
        "--nnodes 2:3 --rdzv_b c10d --rdzv-e a",
        "--nnodes 2 --rdzv-backend c10d --master-addr ignored",
        "--nnodes 2 --master-addr [::1]",
        "--nnodes 2 --rdzv-endpoint [::1]:77",
        "--stand",
        "--no_py --nnodes 2",
        "-r3 --nnodes 2",
        "-t 3 -m --nnodes 2",
        "-mt 3 --nnodes 2",
        "--nnodes 2 --",
    ],
)
def test_options_mean_what_they_mean_to_torchrun(options):
    agrees_with(run.parse_args, ["torchrun"], f"--nproc_per 4 {options} train.py --nnodes 9".split())


def test_each_option_of_torchrun_takes_a_value_or_not_as_we_think():
    for action in run.get_args_parser()._actions[1:]:
        for name in action.option_strings:
            words = ["torchrun", name, *["1"] * (action.nargs != 0), "train.py"]
            assert Torchrun.find(words, {}).script == len(words) - 1, name


@pytest.mark.parametrize("standalone", ["0", "1"])
def test_so_do_its_variables(monkeypatch, standalone):
    for name, value in {"STANDALONE": standalone, "NNODES": "3", "NODE_RANK": "2", "NPROC_PER_NODE": "4"}.items():
        monkeypatch.setenv(f"PET_{name}", value)
    agrees_with(run.parse_args, ["/opt/bin/torchrun"], ["train.py"])


@pytest.mark.parametrize(
    "program",
    ["python -m torch.distributed.launch", "python3 -u -W ignore -m torch.distributed.launch", "python -mtorch.distributed.launch"],  # noqa: E501
)  # fmt: skip
def test_the_older_launcher_and_pythons_own_options(program):
    agrees_with(launch.parse_args, program.split(), ["--use_env", "--nnodes", "2", "--nproc_per_node=4", "train.py"])


def test_a_scripts_argument_is_no_launcher():
    assert Torchrun.find(["python", "train.py", "--launcher", "torchrun"], {}) is None
    assert not Torchrun.find(["python", "-m", "wrapper", "torchrun", "train.py"], {}).is_whole_command


def test_a_virtual_local_rank_does_not_hide_the_device(tmp_path):
    workers = {number: {"LOCAL_RANK": "0", "TORCHELASTIC_RUN_ID": "a"} for number in range(3)}
    DefaultLogsSpecs(str(tmp_path)).reify(workers)
    assert [local_rank(8 + number, variables) for number, variables in workers.items()] == [0, 1, 2]


def test_the_children_of_a_slurm_task_do_not_share_its_device():
    task = {"SLURM_PROCID": "5", "SLURM_LOCALID": "1"}
    assert (local_rank(5, task), local_rank(6, task), local_rank(6, task | {"LOCAL_RANK": "2"})) == (1, None, 2)


def test_a_run_id_alone_gives_no_rank(monkeypatch):
    monkeypatch.setattr(os, "environ", {"TORCHELASTIC_RUN_ID": "a"})
    assert rank_and_world_size() == (None, None)
