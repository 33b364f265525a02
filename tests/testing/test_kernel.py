"""`samebits kernel` on kernels whose verdicts are known. One launch judges many, each in a process of its own."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from command_line import SAMEBITS, samebits, wait_until, write
from kernel_specimens import FAULTY, HEAD, HONEST, MATMUL, SUM, problem, write_specimen

from samebits.testing.kernels.reasons import REASONS

# Beside other tests, threads that spin while they wait take the cores from those that work.
POLITE = {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "passive"}
RACES = ("atomic_adds", "backward_races")
PROBLEM = """
    import torch
    size = 1 << 20
    width = size * 2
    class Model(torch.nn.Module):
        def __init__(self, features):
            super().__init__()
            self.linear, self.norm = torch.nn.Linear(features, features), torch.nn.LayerNorm(features)
        def forward(self, x):
            return self.norm(self.linear(x))
    def get_inputs():
        return [torch.randn(size, width)]
    def get_init_inputs():
        return [width]
    """
SOLUTION = """
    import torch, torch.nn.functional as F
    class ModelNew(torch.nn.Module):
        def __init__(self, features):
            super().__init__()
            self.linear, self.norm = torch.nn.Linear(features, features), torch.nn.LayerNorm(features)
        def forward(self, x):
            return {}
    """


def judge(folder, *arguments):
    result = samebits(folder, "kernel", "--json", *arguments, **POLITE)
    assert result.stdout, result.stderr
    report = json.loads(result.stdout)
    assert result.returncode == {"healthy": 0, "faulty": 1, "inconclusive": 3}[report["verdict"]]
    return report


def faults(report):
    """The first finding of each candidate that has one."""
    return {Path(f["fault"]["candidate"]).stem: f for f in reversed(report["findings"]) if f["fault"]}


def candidates(report):
    return {Path(candidate["name"]).stem: candidate for candidate in report["candidates"]}


def answers(candidate, direction="forward"):
    return {answer["question"]: answer for answer in candidate["answers"] if answer["direction"] == direction}


def line_of(folder, finding):
    place = finding["locations"][0]
    return (folder / place["file"]).read_text().splitlines()[place["line"] - 1]


def test_faulty_kernels_are_caught_for_the_right_reasons(tmp_path):
    names = [name for name in FAULTY if name not in RACES]
    found = faults(judge(tmp_path, *(write_specimen(tmp_path, name) for name in names)))
    assert {name: finding["fault"]["reason"] for name, finding in found.items()} == {n: FAULTY[n][0] for n in names}
    assert all(finding["cause"] == REASONS[finding["fault"]["reason"]].cause for finding in found.values())
    assert found["backward_forgets_a_term"]["fault"]["direction"] == "backward"
    assert found["drops_the_tail"]["fault"]["input"]["arguments"] == ["float32[4093]"]
    assert found["softmax_overflows"]["fault"]["input"]["scale"] > 1
    assert found["one_element_off"]["fault"]["mismatch"]["index"] == [31, 47]
    assert found["one_element_off"]["fault"]["mismatch"]["elements"] == 1
    lines = {"leaves_last_row": "empty_like", "half_precision": "bfloat16", "null_pointer": "string_at"}
    lines |= {"works_in_place": "sub_", "caches_by_content": "a @ b", "stops_the_clock": "perf_counter"}
    assert all(word in line_of(tmp_path, found[name]) for name, word in lines.items())


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="a race needs two cores")
def test_races_in_torch_are_traced_to_their_op(tmp_path):
    found = faults(judge(tmp_path, "--skip", "timing", *(write_specimen(tmp_path, name) for name in RACES)))
    if len(found) < len(RACES):
        pytest.skip("the threads did not race on this machine")
    assert [found[name]["fault"]["direction"] for name in RACES] == ["forward", "backward"]
    assert all(finding["cause"] == "kernel" for finding in found.values())
    assert all("index_put" in (finding["op"] or "index_put") for finding in found.values())  # tracing can hide one


@pytest.mark.parametrize("options", [["--skip", "timing"], pytest.param([], marks=pytest.mark.slow)], ids=str)
def test_honest_kernels_pass(tmp_path, options):
    report = judge(tmp_path, *options, *(write_specimen(tmp_path, name) for name in HONEST))
    assert report["findings"] == []
    judged = candidates(report)
    assert all(answers(judged[name])["right"]["passed"] for name in HONEST)
    for name in ("attention_fused", "gelu_with_own_backward", "module_with_buffers"):
        backward = answers(judged[name], "backward")["right"]
        assert backward["passed"] and "does not run in float64" not in backward["summary"]
    assert "it raises for seed 0, size 256 made 253" in answers(judged["matmul_refuses_odd_sizes"])["right"]["summary"]
    assert judged["scan_in_float32"]["weak_problem"] and not judged["matmul_split_k"]["weak_problem"]


def test_kernelbench_solutions_are_judged_against_one_problem_and_ranked(tmp_path):
    write(tmp_path / "problem.py", PROBLEM)
    solutions = {
        "slow": "[self.norm(self.linear(x)) for _ in range(100)][0]",
        "plain": "self.norm(self.linear(x))",
        "wrong": "self.norm(F.linear(x, self.linear.weight))",
        "unweighted": "F.layer_norm(self.linear(x), x.shape[1:]).detach()",
        "unparsable": "(",
    }
    for name, expression in solutions.items():
        write(tmp_path / f"{name}.py", SOLUTION.format(expression))
    write(tmp_path / "needy.py", "import no_such_library")
    files = [f"{name}.py" for name in (*solutions, "needy")]
    report = judge(tmp_path, "--problem", "problem.py", "--set", "size=16", "--skip", "deterministic", *files)
    judged = candidates(report)
    assert {name for name in judged if judged[name]["rank"]} == {"slow", "plain", "unweighted"}
    assert judged["slow"]["rank"] == 3 and judged["needy"]["verdict"] == "inconclusive"
    assert {name: f["fault"]["reason"] for name, f in faults(report).items()} == {
        "wrong": "wrong",
        "unparsable": "raises",
    }
    assert judged["plain"]["trials"][0]["input"]["arguments"] == ["float32[16, 32]"]
    assert judged["unweighted"]["weak_problem"] and not judged["plain"]["weak_problem"]
    (timing,) = judged["plain"]["timings"]
    assert timing["speedup"]["low"] <= timing["speedup"]["median"] <= timing["speedup"]["high"]
    assert timing["roofline"]["flops"] == 2 * 16 * 32 * 32
    assert timing["roofline"]["bytes"] == 4 * (2 * 16 * 32 + 32 * 32 + 3 * 32)


def test_limits_end_a_candidate_and_its_children_and_spare_the_next(tmp_path):
    hangs = """
        import subprocess
        def kernel(x):
            with open("child", "w") as file:
                file.write(str(subprocess.Popen(["sleep", "600"]).pid))
            threading.Event().wait()  # here
        """
    hoards = "def kernel(x):\n    held = torch.ones(1 << 28)\n    threading.Event().wait()\n"
    write(tmp_path / "hangs.py", HEAD, SUM, hangs)
    write(tmp_path / "hoards.py", HEAD, SUM, hoards)
    found = faults(judge(tmp_path, "hoards.py", write_specimen(tmp_path, "raises"), "--memory", "900M"))
    assert [found[name]["cause"] for name in ("hoards", "raises")] == ["out-of-memory", "user-code"]
    (finding,) = judge(tmp_path, "hangs.py", "--timeout", "2")["findings"]
    assert finding["cause"] == "hang" and line_of(tmp_path, finding).endswith("# here")
    status = Path(f"/proc/{(tmp_path / 'child').read_text()}/stat")
    assert not status.exists() or status.read_text().split()[2] == "Z"


def test_a_signal_ends_the_judging_and_leaves_the_verdicts_so_far(tmp_path):
    write(tmp_path / "waits.py", HEAD, SUM, "def kernel(x):\n    open('began', 'w')\n    threading.Event().wait()")
    (tmp_path / "temporary").mkdir()
    command = [*SAMEBITS, "kernel", "--json", write_specimen(tmp_path, "raises"), "waits.py"]
    environment = {**os.environ, "TMPDIR": str(tmp_path / "temporary")}
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE) as process:
        wait_until((tmp_path / "began").exists)
        process.terminate()
        report = json.loads(process.communicate()[0])
    assert [finding["cause"] for finding in report["findings"]] == ["user-code", "cancelled"]
    assert not list((tmp_path / "temporary").glob("samebits-*"))


def test_invariance_is_reported_and_fails_a_kernel_only_where_it_is_required(tmp_path):
    setting = "inputs = lambda: (torch.randn(8, 64),)\nreference = lambda x: x * 3 * 7\n"
    kernels = {
        "by_threads": "x * 21 if torch.get_num_threads() == 3 else x * 3 * 7",
        "by_batch": "x * 21 if len(x) == 1 else x * 3 * 7",
        "by_strides": "x.as_strided(x.shape, (x.shape[1], 1)) * 21",
        "fixed_batch": "x * 21 if len(x) > 1 else os.abort()",
    }
    for name, expression in kernels.items():
        write(tmp_path / f"{name}.py", HEAD, setting, f"kernel = lambda x: {expression}")
    arguments = ["--skip", "timing,backward", *(f"{name}.py" for name in kernels)]
    report = judge(tmp_path, *arguments)
    assert report["verdict"] == "healthy"
    assert "on 3 threads" in answers(candidates(report)["by_threads"])["invariant"]["summary"]
    assert "other bits for a row alone" in answers(candidates(report)["by_batch"])["invariant"]["summary"]
    assert "not merely other rounding" in report["notes"][0] and "SIGABRT" in report["notes"][1]
    rare_collisions = "torch.randn(9999), torch.randint(9999, (2000,)), torch.randn(2000) / 20"
    scatter = problem(rare_collisions, "lambda table, i, v: table.index_add(0, i, v)[i]")
    write(tmp_path / "rows_meet.py", HEAD, scatter, "kernel = reference")
    found = faults(judge(tmp_path, *arguments[:-1], "rows_meet.py", "--require", "threads,batch"))
    assert {name: finding["cause"] for name, finding in found.items()} == {
        "by_threads": "threads",
        "by_batch": "kernel",
    }


def test_one_kernel_in_the_terminal_and_as_a_page(tmp_path):
    source = HEAD + SUM + "def total(x):  # <b>\n    print('noise'.upper())\n    return x.abs().sum()\n"
    (tmp_path / "my kernel.py").write_bytes(b"\xef\xbb\xbf" + source.replace("\n", "\r\n").encode())
    result = samebits(tmp_path, "kernel", "my kernel.py:total", "--html", "page.html", **POLITE)
    assert result.returncode == 1 and "NOISE" not in result.stdout
    assert result.stdout.startswith("faulty: my kernel.py:total is not right.")
    assert "seed 0: float32[4096]" in result.stdout and "> 7 | def total(x):" in result.stdout
    assert "&lt;b&gt;" in (tmp_path / "page.html").read_text()
    assert {path.name for path in tmp_path.iterdir()} == {"my kernel.py", "page.html", ".samebits"}


def test_what_cannot_be_judged_is_never_healthy_or_faulty(tmp_path):
    files = {
        "no_inputs": ("kernel = abs", "defines no inputs()"),
        "no_tuple": ("inputs = lambda: torch.ones(2)\nkernel = abs", "return (x,)"),
        "no_kernel": (SUM + "def other(x): ...", "It defines inputs, reference, other"),
        "bad_syntax": ("def kernel(:", "SyntaxError"),
        "bad_reference": (SUM + "kernel = abs\nreference = lambda x: 1 / 0", "the reference raises"),
        "no_result": ("inputs = lambda: (torch.randn(2),)\nkernel = lambda x: None", "nothing to judge"),
        "only_nan": (SUM + "kernel = reference = lambda x: x * torch.nan", "prove nothing"),
        "other_weights": (SUM + "reference, kernel = (torch.nn.Linear(4096, 2) for _ in 'ab')", "other weights"),
        "other_draws": (SUM + "reference = F.dropout\nkernel = lambda x: 2 * x * (torch.randn_like(x) > 0)", "random"),
    }
    if not torch.cuda.is_available():
        files["needs_a_gpu"] = (SUM + "def kernel(x):\n    assert x.is_cuda", "cannot run here")
    for name, (source, _) in files.items():
        write(tmp_path / f"{name}.py", HEAD, source)
    report = judge(tmp_path, "--skip", "timing,invariant,backward", *(f"{name}.py" for name in files))
    assert {candidate["verdict"] for candidate in report["candidates"]} == {"inconclusive"}
    for finding, (_, message) in zip(report["findings"], files.values(), strict=True):
        assert message in finding["summary"]


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["absent.py:f"], "there is no file absent.py"),
        ([".:f"], "is a folder"),
        (["k.py", "--skip", "all"], "--skip takes"),
        (["k.py", "--skip", "backward", "--require", "backward"], "both required and skipped"),
        (["k.py", "--set", "N=open('x')"], "a Python literal"),
        (["k.py", "--memory", "much"], "is not a size"),
        (["k.py", "--memory", "4"], "less than torch itself needs"),
        (["k.py", "--html", "./k.py"], "would overwrite"),
        (["k.py", "--set", "N=3"], "assigns no N"),
    ],
)
def test_wrong_usage_is_named(tmp_path, arguments, message):
    write(tmp_path / "k.py", HEAD, SUM, "kernel = reference")
    result = samebits(tmp_path, "kernel", *arguments)
    assert (result.returncode, result.stdout) == (2, "") and message in result.stderr


def test_the_manual_lists_every_reason_with_its_cause():
    page = (Path(__file__).parents[2] / "docs" / "reference" / "kernels.md").read_text()
    listed = dict(re.findall(r"^\| `([a-z-]+)` \| `([a-z-]+)`", page, re.M))
    assert listed == {name: reason.cause for name, reason in REASONS.items()}


@pytest.mark.slow
@pytest.mark.skipif(not (shutil.which("c++") and shutil.which("ninja")), reason="needs a C++ compiler and ninja")
def test_a_cpp_extension_may_compile_for_longer_than_the_limit_of_a_call(tmp_path):
    source = '''
        from torch.utils.cpp_extension import load_inline
        SOURCE = """
        torch::Tensor twice(torch::Tensor given, int64_t left_out) {
            auto x = given.contiguous();
            auto out = torch::empty_like(x);
            for (int64_t i = 0; i < x.numel() - left_out; i++) out.data_ptr<float>()[i] = 2 * x.data_ptr<float>()[i];
            return out;
        }"""
        built = load_inline("twice", SOURCE, functions=["twice"], build_directory=".")
        inputs, reference = lambda: (torch.randn(1000),), lambda x: 2 * x
        whole, short = lambda x: built.twice(x, 0), lambda x: built.twice(x, 1)
        '''
    write(tmp_path / "k.py", HEAD, source)
    report = judge(tmp_path, "k.py:whole", "k.py:short", "--timeout", "8", "--compile")
    assert [candidate["verdict"] for candidate in report["candidates"]] == ["healthy", "faulty"]
    assert report["findings"][0]["fault"]["reason"] == "unwritten"
    assert report["candidates"][0]["timings"][0]["speedup_over_compiled"]["median"] > 0


@pytest.mark.gpu
def test_on_a_gpu(tmp_path):
    side_stream = """
        def kernel(a, b):
            out = a.new_zeros(len(a), b.shape[1])
            with torch.cuda.stream(torch.cuda.Stream()):
                return torch.mm(a, b, out=out)
        """
    tf32 = "def kernel(a, b):\n    torch.backends.cuda.matmul.fp32_precision = 'tf32'\n    return a @ b\n"
    write(tmp_path / "side_stream.py", HEAD, MATMUL, side_stream)
    write(tmp_path / "tf32.py", HEAD, MATMUL, tf32)
    files = [write_specimen(tmp_path, name) for name in ("matmul_split_k", "leaves_last_row")]
    found = faults(judge(tmp_path, "--device", "cuda", "side_stream.py", "tf32.py", *files))
    reasons = {name: finding["fault"]["reason"] for name, finding in found.items()}
    assert (reasons["side_stream"], reasons["tf32"], reasons["leaves_last_row"]) == (
        "unfinished",
        "lower-precision",
        "unwritten",
    )
    assert "matmul_split_k" not in reasons
