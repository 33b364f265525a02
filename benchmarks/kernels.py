"""How long `samebits kernel` takes, and how often a kernel that is timed against itself seems to differ.

With the path of KernelBench's level1 folder, it judges each problem's reference as its own candidate instead.
"""

import ast
import collections
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from timing import interleave, ratio, row

KERNELS = {
    "softmax": ("torch.randn(256, 1024)", "x.softmax(-1)"),
    "product": ("torch.randn(256, 256)", "x @ x"),
    "sum": ("torch.randn(4096)", "x.sum()"),
    "gelu": ("torch.randn(1 << 20)", "torch.nn.functional.gelu(x)"),
}
SELF_TIMINGS = 25  # of each kernel
MOST_ELEMENTS = 1 << 18  # in a shrunk problem's inputs, weights and output


def judge(folder, *arguments):
    command = [sys.executable, "-m", "samebits", "kernel", "--json", "--quiet", *map(str, arguments)]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    return json.loads(result.stdout) if result.stdout else {"verdict": "unreadable", "summary": result.stderr.strip()}


def write_kernels(folder):
    for name, (argument, expression) in KERNELS.items():
        functions = "".join(f"def {which}(x):\n    return {expression}\n" for which in ("kernel", "reference"))
        (folder / f"{name}.py").write_text(f"import torch\ndef inputs():\n    return ({argument},)\n{functions}")


def time_to_judge(folder):
    contenders = {name: lambda name=name: judge(folder, f"{name}.py") for name in KERNELS}
    times = interleave({**contenders, "torch": lambda: subprocess.run([sys.executable, "-c", "import torch"])}, 5, 1)
    for name in KERNELS:
        seconds = sorted(times[name])[2]
        row(f"judging {name}: {seconds:.1f} s; against importing torch", ratio(times[name], times["torch"]), "10 s")


def self_timing(folder):
    for name in KERNELS:
        skipped = "deterministic,invariant,scales,shapes,backward"
        report = judge(folder, "--skip", skipped, *[f"{name}.py"] * SELF_TIMINGS)
        intervals = [candidate["timings"][0]["speedup"] for candidate in report["candidates"]]
        held = sum(interval["low"] <= 1 <= interval["high"] for interval in intervals)
        width = sorted(interval["high"] - interval["low"] for interval in intervals)[len(intervals) // 2]
        row(
            f"{name} against itself: intervals that include 1",
            f"{held} of {len(intervals)}, {width:.1%} wide",
            "9 in 10",
        )


def shrunk(path):
    """Values for --set: the largest constant is halved until the problem is small."""
    import torch

    from samebits.testing.judge.files import load_file

    constants, options = {}, []
    assigned = [node.targets[0] for node in ast.parse(path.read_text()).body if isinstance(node, ast.Assign)]
    names = [node.id for target in assigned for node in ast.walk(target) if isinstance(node, ast.Name)]
    while True:
        problem = load_file(str(path), constants, set())
        try:
            with torch.device("meta"):
                model, inputs = problem.Model(*problem.get_init_inputs()), problem.get_inputs()
                tensors = [*inputs, *model.parameters(), model(*inputs)]
        except (RuntimeError, ValueError):  # too small for its window or its groups
            return options
        options = [f"--set={name}={value}" for name, value in constants.items()]
        values = {name: getattr(problem, name) for name in names}
        sizes = {name: v[0] if isinstance(v, tuple) else v for name, v in values.items() if isinstance(v, int | tuple)}
        largest = max(sizes.values())
        if sum(t.numel() for t in tensors if torch.is_tensor(t)) <= MOST_ELEMENTS or largest <= 16:
            return options
        for name in (name for name, size in sizes.items() if size == largest):
            half = (largest + 1) // 2
            constants[name] = repr((half, *values[name][1:]) if isinstance(values[name], tuple) else half)


def kernelbench(folder, problems):
    verdicts = collections.Counter()
    for path in sorted(problems.resolve().glob("*.py"), key=lambda path: int(path.name.partition("_")[0])):
        report = judge(folder, f"{path}:Model", *shrunk(path))
        verdicts[report["verdict"]] += 1
        verdicts["weak"] += any(candidate["weak_problem"] for candidate in report.get("candidates", ()))
        details = [finding["summary"] for finding in report.get("findings", [report])] + report.get("notes", [])
        row(path.stem[:56], report["verdict"], " ".join(details))
    row("in all", ", ".join(f"{number} {verdict}" for verdict, number in verdicts.items()))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        if sys.argv[1:]:
            kernelbench(Path(temporary), Path(sys.argv[1]))
        else:
            write_kernels(Path(temporary))
            time_to_judge(Path(temporary))
            self_timing(Path(temporary))
