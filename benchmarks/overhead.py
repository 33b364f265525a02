"""What recording, tracing and pins cost a training step, beside a bare process and PyTorch's DebugMode.

Each contender is a process of its own, entered by the real probe, and they take turns.
As under the keeper, the probe guards no files. The arguments `10M`, `tiny` and `recording` narrow it down.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from timing import interleave, ratio, row

from samebits.model.pins import SAFE_PINS
from samebits.model.plan import Plan, RealJob, Window, boot_file
from samebits.runs.environment import job_environment, pinned_environment
from samebits.runs.reading import read_record, read_trace
from samebits.runs.recording import read_recording
from samebits.runs.store import Store

FOREVER = 10**9
# A check traces inside the optimizer's step only when loss and gradients agree and the weights do not.
WINDOWS = {
    "traced": Window(2, FOREVER, optimizer=False, sources=True),
    "every op": Window(2, FOREVER, sources=True),
}


class Trainee:
    def __init__(self, size, observer, store):
        self.plan, self.turns = None, []
        environment = dict(os.environ)
        if observer in WINDOWS:
            window = WINDOWS[observer]
            self.plan = Plan(
                (), os.getcwd(), str(store.path), str(store.new_check()), FOREVER, window=window, kept=("/",)
            )
            os.makedirs(self.plan.records)
            self.plan.save()
            environment = job_environment(self.plan, store.install_probe(), environment)
        elif observer == "recorded":
            self.job = RealJob(str(store.path / "run.rec"), "benchmark")
            environment = pinned_environment((), str(Path(boot_file()).parent), environment) | self.job.variables()
        elif observer == "pinned":
            environment = pinned_environment(SAFE_PINS, str(Path(boot_file()).parent), environment)
        command = [sys.executable, Path(__file__).with_name("trainee.py"), size, observer]
        self.process = subprocess.Popen(command, env=environment, stdin=-1, stdout=-1, text=True)
        self.train(2)

    def train(self, steps):
        time.sleep(0.05)  # the last contender's threads spin for a moment
        print(steps, file=self.process.stdin, flush=True)
        self.turns.append(json.loads(self.process.stdout.readline()))

    @property
    def record(self):
        return str(next(Path(self.plan.records).glob("*.record")))

    def has_recorded(self, steps):
        return (read_record(self.record) if self.plan else read_recording(self.job.record)).last_step == steps

    def bytes_per_op(self):
        return os.path.getsize(self.record) / len(read_trace(self.record, FOREVER))


def measure(size, steps, rounds, targets):
    with tempfile.TemporaryDirectory() as folder:
        store = Store(Path(folder), Path.cwd())
        store.create()
        others = () if "recording" in sys.argv else (*WINDOWS, "pinned", "empty mode", "DebugMode")
        trainees = {name: Trainee(size, name, store) for name in ("bare", "recorded", *others)}
        interleave({name: lambda t=trainee: t.train(steps) for name, trainee in trainees.items()}, rounds)
        probed = trainees.keys() & {"recorded", *WINDOWS}
        assert all(trainees[name].has_recorded(2 + steps * (rounds + 2)) for name in probed), "the probe stopped"
        seconds = {name: [total for total, _ in trainee.turns[-rounds:]] for name, trainee in trainees.items()}
        share = statistics.median(probe / (total - probe) for total, probe in trainees["recorded"].turns[-rounds:])
        row(f"A step of the {size} GPT", f"{1000 * statistics.median(seconds['bare']) / steps:.1f} ms")
        row("  recording: time in the probe, of the rest of the step", f"{share:.2%}", targets.get("recorded", ""))
        floor = statistics.median(read / total for total, read in trainees["bare"].turns[-rounds:])
        row("  torch.sum over as many bytes, of a step", f"{floor:.2%}")
        for name, label in (
            ("recorded", "recording"),
            ("traced", "tracing, the optimizer's step as one op"),
            ("every op", "tracing, the optimizer's ops too"),
            ("pinned", "--pin all, without the probe"),
            ("empty mode", "a dispatch mode that does nothing"),
            ("DebugMode", "DebugMode with hashes"),
        ):
            if name in trainees:
                target = targets["traced"] if name in WINDOWS else ""
                row(f"  {label}, beside bare", ratio(seconds[name], seconds["bare"]), target)
        if others:
            sizes = " and ".join(f"{trainees[name].bytes_per_op():.0f}" for name in WINDOWS)
            row("  bytes per op in those two traced records", sizes, "at most 100")
        for trainee in trainees.values():
            trainee.process.communicate()


if __name__ == "__main__":
    if "tiny" not in sys.argv:
        measure("10M", steps=1, rounds=30, targets={"recorded": "at most 1%", "traced": "at most 1.15x"})
    if "10M" not in sys.argv:
        measure("tiny", steps=20, rounds=20, targets={"traced": "at most 3.5x"})
