"""Kills saves and damages checkpoints at random, and requires each restore to give exactly a state that was saved.

python tests/support/stress_checkpoints.py [kills] [damages] [seed]
"""

import collections
import contextlib
import itertools
import logging
import os
import random
import shutil
import signal
import sys
import tempfile
import threading
import warnings
from pathlib import Path

import torch
from forked_ranks import exit_codes
from small_job import Job

import samebits
from samebits.checkpoint.stored import disk
from samebits.checkpoint.verify import verify_checkpoints

STEPS = 4
# Most lines are about tensors, and would draw most of the kills away from those that touch the disk.
SCOPES = ("samebits/checkpoint/", "samebits/checkpoint/stored/", "samebits/checkpoint/stored/disk.py")


class RankJob(Job):
    """Each rank has a model of its own, and all have the same table, which is large enough for direct writes."""

    def __init__(self, folder, rank, seed=0, **options):
        os.environ["SAMEBITS_MEMORY"] = str(folder)
        self.table = torch.arange(400_000.0) + seed
        super().__init__(folder / "run", seed + rank, more={"table": self.table}, **options)

    def update(self):
        super().update()
        self.table += 1

    def bits(self):
        return super().bits(), samebits.fingerprint(self.table)


def true_bits(folder, rank):
    job = RankJob(folder, rank)
    return [None, *(job.train().bits() for _ in range(STEPS + 1))]


def save_until_killed(rank, folder, options, victim, scope, line):
    """The victim dies at that line of the scope, in whichever thread. `lines` tells how many there were."""
    lines = itertools.count(1)

    def trace(frame, event, _):
        if event == "line" and next(lines) == line:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace if scope in frame.f_code.co_filename else None

    job, disk._CALL_BYTES = RankJob(folder, rank, **options), 256 << 10  # so that a kill can fall within a file
    if rank == victim:
        threading.settrace(trace), sys.settrace(trace)
    with contextlib.suppress(samebits.CheckpointError):  # the other rank has died
        for step in range(1, STEPS + 1):
            is_snapshot = options["memory"] and step % 2 == 0
            job.train()
            (job.checkpoints.snapshot if is_snapshot else job.checkpoints.save)(step)
            if step % 3 == 1 and not is_snapshot:
                job.checkpoints.wait()
                (folder / f"durable-{step}").touch()
        job.checkpoints.wait()
    if rank == victim:
        (folder / "lines").write_text(str(next(lines)))


def resume_after_kill(rank, folder, options, least):
    warnings.simplefilter("error", samebits.CheckpointWarning)
    warnings.filterwarnings("ignore", "All files of")  # killed just as it made the folder
    truth, job = true_bits(folder, rank), RankJob(folder, rank, seed=9, **options)
    truth[0] = job.bits()
    step = job.checkpoints.restore()
    assert step >= least, f"step {least} was complete, but step {step} was restored"
    assert job.bits() == truth[step]
    assert step == 0 or job.train().bits() == truth[step + 1]
    job.checkpoints.save(STEPS + 1), job.checkpoints.close()
    (folder / "restored").write_text(str(step))


def kill_saves(root, kills, chance):
    outcomes, lengths, folder = collections.Counter(), {}, root / "killed"
    while outcomes["kills"] < kills:
        world = 1 + (outcomes["kills"] % 4 == 3)
        options = {"lazy": chance.random() < 0.5, "memory": chance.random() < 0.3, "keep": chance.choice((1, 2))}
        victim, scope = chance.randrange(world), chance.choice(SCOPES)
        kind = victim, scope, options["memory"]
        line = chance.randrange(1, lengths[kind]) if kind in lengths else 0
        shutil.rmtree(folder, ignore_errors=True), folder.mkdir()
        codes = exit_codes(save_until_killed, world, folder, options, victim, scope, line)
        if codes[victim] == 0:
            lengths[kind] = int((folder / "lines").read_text())
            continue
        trial = f"{options}, rank {victim} of {world}, line {line} in {scope}"
        assert codes[victim] == -signal.SIGKILL, trial
        unfinished = len(list(folder.glob("run/*/.samebits-incomplete")))
        complete = [path.parent for path in folder.glob("run/*/manifest.json")]
        steps = [path.name for path in complete if not (path / ".samebits-incomplete").exists()]
        least = max(
            (int(name.split("-")[1]) for name in [*steps, *(p.name for p in folder.glob("durable-*"))]), default=0
        )
        assert not complete or verify_checkpoints(str(folder / "run")).verdict != "faulty", trial
        assert not any(exit_codes(resume_after_kill, world, folder, options, least)), trial
        assert not list(folder.glob("run/*/.samebits-incomplete")), trial
        outcomes.update({"kills": 1, "of one of two ranks": world - 1, "left an unfinished folder": unfinished > 0})
        outcomes[f"restored step {(folder / 'restored').read_text()}"] += 1
    return outcomes


def flip(file, data, chance):
    data[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
    file.write_bytes(data)


def flip_near_an_end(file, data, chance):
    data[chance.randrange(-min(len(data), 4096), min(len(data), 4096))] ^= 1 << chance.randrange(8)
    file.write_bytes(data)


def cut(file, data, chance):
    file.write_bytes(data[: chance.choice((0, len(data) - 1, chance.randrange(len(data))))])


def zero(file, data, chance):
    start = chance.randrange(len(data))
    data[start : start + 4096] = bytes(len(data[start : start + 4096]))
    file.write_bytes(data)


def remove(file, data, chance):
    file.unlink()


def swap_with_neighbour(file, data, chance):
    other = chance.choice(sorted(set(file.parent.iterdir()) - {file}))
    file.write_bytes(other.read_bytes()), other.write_bytes(data)


def swap_with_other_step(file, data, chance):
    other = chance.choice(sorted(set(file.parent.parent.glob(f"*/{file.name}")) - {file}) or [file])
    file.write_bytes(other.read_bytes()), other.write_bytes(data)


DAMAGES = (flip, flip_near_an_end, cut, zero, remove, swap_with_neighbour, swap_with_other_step)


def save_all(rank, folder):
    RankJob(folder, rank).train_and_save(1, 2, 3)


def resume_after_damage(rank, folder, sound):
    truth, job = true_bits(folder, rank), RankJob(folder, rank, seed=9)
    before = job.train().bits()
    logging.disable()
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", samebits.CheckpointWarning)
        try:
            step = job.checkpoints.restore()
        except samebits.DamagedCheckpointError:
            assert not sound and job.bits() == before
        else:
            assert (step, job.bits()) == (max(sound), truth[step])
            assert step == 3 or any("step-00000003 is damaged" in str(entry.message) for entry in warned)


def contents(folder):
    return {step: {f.name: f.read_bytes() for f in folder.glob(f"run/step-*{step}/*")} for step in (1, 2, 3)}


def damage_checkpoints(root, damages, chance):
    outcomes, folder = collections.Counter(), root / "damaged"
    for world in (1, 2):
        (root / f"sound-{world}").mkdir()
        assert not any(exit_codes(save_all, world, root / f"sound-{world}"))
    while outcomes["damages"] < damages:
        world = 1 + (outcomes["damages"] % 4 == 3)
        shutil.rmtree(folder, ignore_errors=True), shutil.copytree(root / f"sound-{world}", folder)
        before, done = contents(folder), []
        for step in (3, 2, 1)[: chance.choice((1, 1, 2, 3))]:
            file, damage = chance.choice(sorted(folder.glob(f"run/step-*{step}/*"))), chance.choice(DAMAGES)
            if data := bytearray(file.read_bytes()):
                damage(file, data, chance)
                done.append((damage.__name__, file.name))
        sound = [step for step, files in contents(folder).items() if files == before[step]]
        if 3 in sound:  # such as a swap of equal files
            continue
        assert not any(exit_codes(resume_after_damage, world, folder, sound)), done
        findings = verify_checkpoints(str(folder / "run")).findings
        assert {finding.step for finding in findings} == {1, 2, 3} - set(sound), done
        outcomes.update(["damages", *done[0], f"restored step {max(sound)}" if sound else "refused"])
    return outcomes


def main(kills=200, damages=200, seed=0):
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as root:
        for stress, times in ((kill_saves, kills), (damage_checkpoints, damages)):
            outcomes = stress(Path(root), times, random.Random(seed))
            print(", ".join(f"{name}: {number}" for name, number in sorted(outcomes.items())), flush=True)
    print("No restore gave a wrong or partial state.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
