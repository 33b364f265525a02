"""What `watch` reads: its ledger and history, the pulses of ranks, and the messages of other nodes."""

import contextlib
import json
import shutil
import socket
from dataclasses import asdict
from pathlib import Path

import msgspec
from fuzz import campaign, mutations
from fuzz.campaign import SAMPLES, shown

from samebits.model import pulses
from samebits.runs.reading import decode
from samebits.watch import fleet, orders, policy
from samebits.watch.attempt import Attempt
from samebits.watch.course import Wishes
from samebits.watch.detectors.hangs import Hangs
from samebits.watch.fleet import encode_news, encode_order
from samebits.watch.launchers import Shape
from samebits.watch.ledger import JobFolder
from samebits.watch.link import Link
from samebits.watch.summary import Ending, report_of
from samebits.watch.tails import pulses_in

NOW = 1_800_000_000.0
LINES = (("train.py", 4),)
STACK = (("train.py", 4, "main"),)


def pulses_of(rng, rank):
    yield pulses.Begun(NOW, 100 + rank, "here", "node-1", "python", rank, 3, rank, True)
    yield pulses.Restored(10, "checkpoints/step-10", False)
    for step in range(8):
        digests = step, step, step, (step, step), step, 0, 0
        yield pulses.Stepped(step, rank, NOW + step, *digests, 0, False, step, "0.5", 0.9, 0.1, 64)
        if step == 5:
            yield from (pulses.Asking(5, True, "script"), pulses.Saving(5, "a", "script"), pulses.Saved(5, "script"))
    waiting = pulses.Still(99.0, "waiting", STACK, LINES, {"0": 9}, (pulses.Pending("0", 9, "all_reduce", "[8]"),))
    raised, ended = pulses.Raised(NOW, "ValueError", "no", LINES, True), pulses.Reaped(NOW, -9)
    yield from rng.choice([[waiting], [raised, ended], [ended], [pulses.Disputed((1,), "other bits", 2)]])


def watched(folder, files):
    """One attempt, up to its report."""
    ledger, hangs = folder.ledger, Hangs(60)
    attempt = Attempt(ledger, folder.history, hangs, Wishes(lambda step: False, True))
    attempt.statuses["node-1"] = None
    for now in range(1, 30):
        for name, lines in files.items():
            for pulse in pulses_in(b"".join(lines[now - 1 : now])):
                attempt.take("node-1", False, name, pulse, now)
        ledger.incidents += attempt.look(now if now < 20 else 10 * now, expects_an_end=False)[: now % 3]
    for end in range(len(ledger.incidents)):
        policy.decide(ledger.incidents[: end + 1], policy.Rules())
    folder.save()
    shown(
        report_of(ledger, Ending(1, "The job failed"), max(folder.history.end - 1, 0), NOW, "3 ranks"), is_copied=True
    )


def files_of(rng):
    return {f"rank-{rank}": [pulse.line() for pulse in pulses_of(rng, rank)] for rank in range(3)}


def test_the_ledger_and_the_history(tmp_path):
    def harness(rng):
        job = shutil.copytree(SAMPLES / "1" / "watched-job", Path("watch", "job"))
        name, change = rng.choice([("ledger.json", mutations.of_json)] * 3 + [("steps", mutations.of_bytes)])
        (job / name).write_bytes(change(rng, (job / name).read_bytes()))
        folder = JobFolder(Path("watch"), "job")
        try:
            watched(folder, files_of(rng))
        finally:
            folder.close()

    campaign.run(harness, tmp_path, 20, naming="watch/job")


def test_pulses(tmp_path):
    def harness(rng):
        files = files_of(rng)
        for lines in rng.sample(list(files.values()), 2):
            place = rng.choice([0, -1, rng.randrange(len(lines)), rng.randrange(len(lines))])
            name, _, fields = lines[place].partition(b" ")
            lines[place] = name + b" " + mutations.of_json(rng, fields) + b"\n"
            lines[:] = mutations.of_list(rng, lines) if rng.random() < 0.2 else lines
        Path("pulses").write_bytes(b"".join(line for lines in files.values() for line in lines))
        folder = JobFolder(Path("watch"), "job")
        try:
            watched(folder, files)
        finally:
            folder.close()

    campaign.run(harness, tmp_path, 20)


def test_a_link_delivers_nothing_but_what_was_sent(tmp_path):
    sent = [b"first", b"", b"third" * 20]

    def harness(rng):
        (ours, near), (far, theirs) = socket.socketpair(), socket.socketpair()
        with ours, near, far, theirs:
            sender, receiver = Link(ours, b"secret", is_leader=True), Link(theirs, b"secret", is_leader=False)
            near.sendall(far.recv(4096)), sender.receive()
            for message in sent:
                sender.send(message)
            far.sendall(mutations.of_bytes(rng, near.recv(4096)))
            messages = receiver.receive()
            assert messages == sent[: len(messages)]

    campaign.run(harness, tmp_path, 100)


def test_orders_and_the_control_file(tmp_path):
    control = pulses.Control(drills=(pulses.Drill("kill", 1, 5),), distrusted=("a",))
    sound = [
        encode_order(order) for order in (orders.Launch(control, Shape(2, 0, (1,)), True, False), orders.Signal(2))
    ]

    def harness(rng):
        try:
            order = decode(mutations.of_json(rng, rng.choice(sound)), orders.Order)
        except msgspec.DecodeError:
            return  # a follower takes its leader for lost
        if isinstance(order, orders.Launch):
            read = pulses.Control.parse(json.dumps(asdict(order.control)).encode())
            assert repr(read) == repr(order.control)

    campaign.run(harness, tmp_path, 100)


def test_the_news_of_another_node(tmp_path):
    def harness(rng):
        news = encode_news([(name, b"".join(lines[:3])) for name, lines in files_of(rng).items()])
        with contextlib.suppress(msgspec.DecodeError):  # the leader takes that node for lost
            list(fleet._decoded("node-1", [mutations.of_bytes(rng, news)]))

    campaign.run(harness, tmp_path, 100)
