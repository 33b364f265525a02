"""A watch on each node, and what they send each other."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys

import pytest
from watched import INVARIANT, await_file, finish, python, start_watch, undisturbed, write_job

from samebits.watch.launchers import Shape, Torchrun
from samebits.watch.link import Link, LinkError

SECRET = b"a secret of some length"
WAITED = "if step % 5 == 0:\n    checkpoints.save(step)\n    checkpoints.wait()"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Wire:
    """Two links, with all that passes between them in our hands."""

    def __init__(self, followers_secret=SECRET):
        (leader, self.at_leader), (follower, self.at_follower) = socket.socketpair(), socket.socketpair()
        self.leader, self.follower = Link(leader, SECRET, True), Link(follower, followers_secret, False)
        self.nonce = self.at_follower.recv(100)
        self.at_leader.send(self.nonce)
        self.at_follower.send(self.at_leader.recv(100))
        assert self.leader.receive() == self.follower.receive() == []

    def signed(self, message):
        self.follower.send(message)
        return self.at_follower.recv(1000)

    def deliver(self, data):
        self.at_leader.send(data)
        return self.leader.receive()


def test_messages_arrive_whole_and_in_order():
    wire = Wire()
    data = wire.signed(b"one") + wire.signed(b"") + wire.signed(b"three")
    assert wire.deliver(data[:20]) + wire.deliver(data[20:]) == [b"one", b"", b"three"]


@pytest.mark.parametrize(
    "attack", ["other secret", "changed", "repeated", "dropped", "reflected", "other link", "huge"]
)
def test_what_is_not_authentic_is_refused(attack):
    wire = Wire(b"another secret, just as long" if attack == "other secret" else SECRET)
    first, second = wire.signed(b"one"), wire.signed(b"two")
    wire.leader.send(b"one")
    data = {
        "other secret": first,
        "changed": first.replace(b"one", b"eno"),
        "repeated": first + first,
        "dropped": second,
        "reflected": wire.at_leader.recv(1000),
        "other link": Wire().signed(b"one"),
        "huge": b"\xff\xff\xff\x00",
    }[attack]
    with pytest.raises(LinkError):
        wire.deliver(data)


def test_torchruns_options_are_read_and_rewritten():
    words = "python -m torch.distributed.run --nnodes=1:4 -m --nproc_per_node 8 --node-rank 2 --master-addr a"
    words += " pkg.train --nnodes 9"
    torchrun = Torchrun.find(words.split(), {"PET_MASTER_PORT": "77"})
    assert (torchrun.nodes, torchrun.node_rank, torchrun.rendezvous) == (4, 2, ("a", 77)) and torchrun.is_whole_command
    command, variables = torchrun.reshaped(Shape(3, 1, (2, 2)), 8, {"CUDA_VISIBLE_DEVICES": "7,6,5,4,3,2,1,0"})
    assert " ".join(command).endswith("a --nnodes 3 --node-rank 1 --nproc-per-node 6 pkg.train --nnodes 9")
    assert variables == {"CUDA_VISIBLE_DEVICES": "7,6,3,2,1,0"}
    assert not Torchrun.find(["srun", "torchrun", "train.py"], {}).is_whole_command
    assert Torchrun.find(["python3.13t", "-m", "torch.distributed.run", "train.py"], {}).is_whole_command
    assert Torchrun.find(["python", "train.py"], {}) is None


def test_a_failure_on_one_node_restarts_both_and_a_stranger_is_left_to_itself(tmp_path):
    source = """
    import os, sys, time
    node = os.environ["SAMEBITS_NODE"]
    with open("starts", "a") as file:
        file.write(node)
    while open("starts").read().count("c") < 1 or sorted(open("starts").read().replace("c", "")) == [node]:
        time.sleep(0.02)
    if open("starts").read().count(node) == 1 and node != "c":
        sys.exit(3) if node == "b" else time.sleep(1000)
    while open("starts").read().count("b") < 2:
        time.sleep(0.02)
    """
    options = "--leader", f"127.0.0.1:{free_port()}"
    leader = start_watch(tmp_path, python(source), *options, log="a.log", SAMEBITS_NODE="a")
    await_file(tmp_path / "starts")
    follower = start_watch(tmp_path, python(source), *options, log="b.log", SAMEBITS_NODE="b")
    stranger = start_watch(tmp_path, python(source), *options, log="c.log", SAMEBITS_NODE="c", SAMEBITS_SECRET="x" * 20)
    leader, follower, stranger = map(finish, (leader, follower, stranger))
    assert (leader.status, leader.report["launches"]) == (0, 2) and leader.report == follower.report
    assert sorted((tmp_path / "starts").read_text()) == list("aabbc")
    assert "refuses this node" in stranger.output and stranger.report["launches"] == 1


@contextlib.contextmanager
def two_hosts():
    """For each, the words that run a command there, its address and its interface. In namespaces, where we may."""
    names = [f"sb{os.getpid()}{side}" for side in "ab"]

    def ip(words):
        return not subprocess.run(["ip", *words.split()], capture_output=True).returncode

    try:
        if shutil.which("ip") and all(ip(f"netns add {name}") for name in names):
            steps = [f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}"]
            for number, name in enumerate(names, 1):
                steps += [f"-n {name} addr add 192.0.2.{number}/24 dev wire"]
                steps += [f"-n {name} link set {device} up" for device in ("wire", "lo")]
            if all(map(ip, steps)):
                yield [(["ip", "netns", "exec", name], f"192.0.2.{n}", "wire") for n, name in enumerate(names, 1)]
                return
        yield [([], "127.0.0.1", "lo")] * 2
    finally:
        for name in names if shutil.which("ip") else ():
            ip(f"netns delete {name}")


def watch_on_two_hosts(folder, workers, options, static):
    port = free_port()
    with two_hosts() as hosts:
        watches = []
        for number, (prefix, address, interface) in enumerate(hosts):
            meeting = ["--node-rank", number, "--master-addr", hosts[0][1], "--master-port", port]
            if not static:
                meeting = ["--rdzv-backend", "c10d", "--rdzv-endpoint", f"{hosts[0][1]}:{port}", "--rdzv-id", "job"]
                meeting += ["--rdzv-conf", f"is_host={int(not number)}"]
            launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes", 2, "--local-addr", address, *meeting]
            command, name = [*launcher, "--nproc-per-node", workers[number], "train.py"], f"node-{number}"
            variables = {"SAMEBITS_NODE": name, "GLOO_SOCKET_IFNAME": interface}
            watches.append(start_watch(folder, command, *options, log=f"{name}.log", prefix=prefix, **variables))
        return [finish(watching) for watching in watches]


def shared(watched):
    """Each node's report names its own command."""
    return watched.report | {"command": None}


@pytest.mark.slow
def test_two_torchrun_agents_recover_together(tmp_path, ranks):
    write_job(tmp_path, save=WAITED)
    first, second = watch_on_two_hosts(tmp_path, (1, 1), ["--inject", "kill,rank=1,step=8"], static=False)
    assert shared(first) == shared(second) and (first.status, first.blame) == (0, [("killed", [1], 8)])
    assert first.proofs == ["steps 6 to 7 were replayed and matched"] and first.findings[0]["node"] == "node-1"
    assert first.final == undisturbed(tmp_path, ranks(2))


@pytest.mark.slow
def test_a_node_that_keeps_corrupting_is_left_out_and_the_bits_stay(tmp_path, ranks):
    write_job(tmp_path, INVARIANT, save=WAITED)
    drills = ["--inject", "flip,rank=2,step=8", "--inject", "flip,rank=2,step=13"]
    first, second = watch_on_two_hosts(tmp_path, (2, 1), drills, static=True)
    assert first.blame == [("corruption", [2], 8), ("corruption", [2], 13)]
    assert (first.status, first.report["job"]["excluded"]) == (0, ["node-1"]) and "without this" in second.report[
        "summary"
    ]
    assert first.final == undisturbed(tmp_path, ranks(1))
