import json
import random
import shutil
import subprocess

import pytest
import torch
from command_line import samebits
from torch.overrides import TorchFunctionMode

from samebits.probe import known_answers
from samebits.watch import nvml
from samebits.watch.self_test import Result, report_of_self_test

# GPU 0 is sound and supports little, 1 has faulty memory and is hot, 2 is lost, 3 is another job's, 4 lacks power,
# and 5 gives an unknown error.
NVML = """
int nvmlInit_v2() { return 0; }
int nvmlShutdown() { return 0; }
int nvmlDeviceGetCount_v2(unsigned *n) { *n = 6; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned i, void **d) {
    *d = (void *)(long)i; return (int[]){0, 0, 15, 4, 8, 999}[i];
}
int nvmlDeviceGetTotalEccErrors(void *d, int kind, int _, unsigned long long *n) { *n = 4 * kind; return d ? 0 : 3; }
int nvmlDeviceGetRemappedRows(void *d, unsigned *a, unsigned *b, unsigned *pending, unsigned *failed) {
    *a = *b = 9; *pending = !!d; *failed = 0; return 0;
}
int nvmlDeviceGetCurrentClocksThrottleReasons(void *d, unsigned long long *r) { *r = d ? 0x48 : 0x5; return 0; }
"""


class WrongInOnePlace(TorchFunctionMode):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function.__name__ == self.function:
            result.view(-1)[12345] += 1
        return result


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_one_wrong_element_of_a_product_is_found(dtype):
    assert known_answers.is_product_right(dtype, torch.device("cpu"), random.Random(0))
    with WrongInOnePlace("matmul"):
        assert not known_answers.is_product_right(dtype, torch.device("cpu"), random.Random(0))


def test_one_wrong_word_of_memory_is_found(monkeypatch):
    monkeypatch.setattr(known_answers, "_HOST_BYTES", 1 << 20)
    assert not known_answers.wrong_in_memory(torch.device("cpu"))
    with WrongInOnePlace("fill_"):
        assert known_answers.wrong_in_memory(torch.device("cpu")) == "4 words read back wrong"


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize("reasons", ["ThrottleReasons", "EventReasons"])
def test_what_a_stand_in_for_nvml_reports(tmp_path, monkeypatch, reasons):
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "nvml.so"]
    subprocess.run(command, input=NVML.replace("ThrottleReasons", reasons), text=True, check=True)
    monkeypatch.setattr(nvml, "_LIBRARY", str(tmp_path / "nvml.so"))
    sound, sick, lost, unplugged, unreachable = (found := nvml.gpu_problems()).values()
    assert list(found) == [0, 1, 2, 4, 5] and "power cables" in unplugged[0] and "error 999" in unreachable[0]
    assert (sound, lost) == ([], ["it has fallen off the bus"])
    assert [problem.split()[-1] for problem in sick] == ["reset", "memory", "hot"] and sick[0].startswith("4 ")


@pytest.mark.parametrize(
    ("outcomes", "verdict"),
    [(("passed", "skipped"), "healthy"), (("skipped", "passed"), "inconclusive"), (("skipped", "failed"), "faulty")],
)
def test_a_node_is_healthy_only_if_it_has_computed(outcomes, verdict):
    results = [Result(name, outcome, "text") for name, outcome in zip(("computation", "disk"), outcomes, strict=True)]
    assert report_of_self_test(results).verdict == verdict


@pytest.mark.slow
def test_this_machine_passes(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    result = samebits(tmp_path, "selftest", "--json", "--disk", disk)
    assert result.returncode == 0 and not list(disk.iterdir())
    assert [text.split(":")[0] for _, text in json.loads(result.stdout)["facts"][:3]] == ["passed"] * 3


@pytest.mark.gpu
def test_a_gpu_passes():
    device = torch.device("cuda")
    assert not known_answers.wrong_on_gpu(device) and not known_answers.wrong_in_memory(device)
    assert nvml.gpu_problems()[0] == []
