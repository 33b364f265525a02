"""Checkpoints are compared by content, whatever wrote them."""

import argparse
import array
import collections
import datetime
import gzip
import json
import math
import pathlib
import pickle
import random
import tracemalloc
import zipfile

import numpy as np
import pytest
import torch
from command_line import samebits
from forked_saves import save_in_fork
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from tensor_strategies import tensors

from samebits import Checkpointer
from samebits.checkpoint.diff import diff_checkpoints
from samebits.checkpoint.reading import tensors as stored_tensors


def diff(first, second, *ignore):
    report = diff_checkpoints(str(first), str(second), ignore)
    json.loads(report.to_json(), parse_constant=pytest.fail)  # NaN and Infinity are not JSON
    return report


def entries(report):
    return {entry.name: entry for finding in report.findings for entry in finding.entries}


@pytest.fixture
def saved(tmp_path):
    def diff_saved(first, second, *ignore):
        torch.save(first, tmp_path / "a")
        torch.save(second, tmp_path / "b")
        return diff(tmp_path / "a", tmp_path / "b", *ignore)

    return diff_saved


def in_shards(state, folder):
    folder.mkdir()
    for name, tensor in state.items():
        save_file({name: tensor}, folder / f"{name}.safetensors", {"format": "pt"})
    index = {"metadata": {"total_size": 1}, "weight_map": {name: f"{name}.safetensors" for name in state}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def zipped_again(state, path):
    torch.save(state, f"{path}.pt")
    with zipfile.ZipFile(f"{path}.pt") as source, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as target:
        for name in source.namelist():
            target.writestr(name, source.read(name))


def gzipped(state, path):
    with gzip.open(path, "wb") as file:
        torch.save(state, file)


def from_a_gpu(state, path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:3")
        torch.save(state, path)
    assert b"cuda:3" in path.read_bytes()


WRITERS = {
    "older": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "protocol 5": lambda state, path: torch.save(state, path, pickle_protocol=5),
    "reordered": lambda state, path: torch.save(dict(reversed(state.items())), path),
    "parameters": lambda state, path: torch.save({k: torch.nn.Parameter(v, False) for k, v in state.items()}, path),
    "views": lambda state, path: torch.save({k: torch.stack([v, v], -1)[..., 1] for k, v in state.items()}, path),
    "under a key": lambda state, path: torch.save({"module": state}, path),
    "safetensors": save_file,
    "shards": in_shards,
    "deflated": zipped_again,
    "gzip": gzipped,
    "gpu": from_a_gpu,
}


@pytest.mark.parametrize("writer", WRITERS)
def test_the_format_does_not_matter_but_one_bit_does(tmp_path, writer):
    state = {"weight": torch.rand(3, 4), "half": torch.rand(5).bfloat16(), "step": torch.tensor(3), "no": torch.ones(0)}
    torch.save(state, tmp_path / "plain")
    WRITERS[writer](state, tmp_path / "equal")
    state["weight"].view(torch.int32)[2, 1] ^= 1
    WRITERS[writer](state, tmp_path / "changed")
    assert diff(tmp_path / "plain", tmp_path / "equal").verdict == "same"
    for other in ("plain", "equal"):
        (entry,) = entries(diff(tmp_path / "changed", tmp_path / other)).values()
        assert (entry.name.endswith("weight"), entry.elements, entry.elements_compared, entry.ulps) == (True, 1, 12, 1)


@settings(max_examples=60)
@given(tensor=tensors(), data=st.data())
def test_any_dtype_and_layout_in_blocks_of_any_size(saved, tensor, data):
    plain = tensor.resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stored_tensors, "BLOCK_BYTES", data.draw(st.sampled_from([256, 4096])))
        assert saved([tensor], [plain]).verdict == "same"
        if plain.numel():
            flat = plain.reshape(-1).as_strided([plain.numel()], [1]).view(torch.uint8)
            flat[data.draw(st.integers(0, len(flat) - 1))] ^= 1
            assert entries(saved([tensor], [plain]))["0"].elements == 1


@pytest.mark.parametrize(
    "dtype", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e8m0fnu"]
)
def test_ulps_count_the_values_in_between(saved, dtype):
    dtype = getattr(torch, dtype)
    every = torch.arange(256**dtype.itemsize).to(torch.uint8 if dtype.itemsize == 1 else torch.int16).view(dtype)
    ladder = sorted({value for value in every.double().tolist() if not math.isnan(value)})
    places = [(0, len(ladder) - 1), *(random.Random(seed).sample(range(len(ladder)), 2) for seed in range(40))]
    sides = [[torch.tensor(ladder[place]).double().to(dtype) for place in side] for side in zip(*places, strict=True)]
    assert [entry.ulps for entry in entries(saved(*sides)).values()] == [abs(a - b) for a, b in places]


NAN, OTHER_NAN = torch.tensor([0x7FC00000, 0x7FC00001], dtype=torch.int32).view(torch.float32).tolist()


@pytest.mark.parametrize(
    ("dtype", "first", "second", "figures", "words"),
    [
        (torch.float32, [1.0, 2.0], [1 + 3 * 2**-23, 2.0], (1, 3, 3 * 2**-23), "1 of 2 elements, by 3 ULPs"),
        (torch.float32, [2**-149], [-(2**-149)], (1, 2, 2**-148), "2 ULPs"),
        (torch.float32, [0.0, 1.0], [-0.0, 1.0], (1, 0, 0), "1 0.0 against -0.0"),
        (torch.float32, [NAN, NAN], [NAN, OTHER_NAN], (1, None, None), "NaN on both sides"),
        (torch.float32, [NAN, 1.0, NAN], [1.0, 1 + 2**-23, NAN], (2, 1, 2**-23), "1 NaN on one side"),
        (torch.float16, [65504, math.inf], [math.inf, math.inf], (1, 1, None), "1 infinite"),
        (torch.float64, [-math.inf], [math.inf], (1, 2 * 0x7FF << 52, None), "infinite"),
        (torch.float64, [-(2.0**1023)], [2.0**1023], (1, 2 * 0x7FE << 52, None), "ULPs"),
        (torch.complex64, [1 + 1j, 1j], [1 + 2**-23 + (1 + 2**-22) * 1j, 1j], (1, 2, 2**-22), "2 ULPs"),
        (torch.int64, [-(2**63), 0], [2**63 - 1, 0], (1, 2**64 - 1, 2.0**64), "by 18,446"),
        (torch.int8, [-128], [127], (1, 255, 255), "-128 against 127"),
        (torch.uint8, [127, 0], [128, 0], (1, 1, 1), "by 1"),
        (torch.bool, [True, True], [False, True], (1, 1, 1), "1 of 2 elements"),
    ],
)
def test_the_size_of_a_difference(saved, dtype, first, second, figures, words):
    (entry,) = entries(saved(torch.tensor(first, dtype=dtype), torch.tensor(second, dtype=dtype))).values()
    assert ((entry.elements, entry.ulps, entry.largest), words in entry.summary) == (figures, True)


def test_keys_shapes_dtypes_and_plain_values(saved):
    one = torch.ones(2)
    first = {"gone": one, "shape": one, "dtype": one, "kind": one, "lr": 0.1, "n": 1, "betas": (0.9, 0.0), "nan": NAN}
    second = {"shape": one[None], "dtype": one.half(), "kind": None, "lr": math.nextafter(0.1, 1), "n": True}
    report = saved({**first, "hub_token": "s3"}, {**second, "betas": [0.9, -0.0], "nan": NAN, "hub_token": "s4"})
    assert {name: entry.summary.split("/")[0] for name, entry in entries(report).items()} == {
        "gone": "only in ",
        "shape": "shape [2] against [1, 2]",
        "dtype": "dtype float32 against float16",
        "kind": "a float32 tensor of shape [2] against None",
        "lr": "0.1 against 0.10000000000000002, by 1 ULP (1.39e-17)",
        "n": "1 against True",
        "betas": "1 of 2 elements, 1 0.0 against -0.0; at 1, 0.0 against -0.0",
        "hub_token": "other values, which are not shown",
    }


def with_attribute(number):
    tensor = torch.ones(1)
    tensor.scale = number
    return tensor


HARMLESS = {
    "namespace": lambda n: argparse.Namespace(lr=n, data=pathlib.Path("data")),
    "path": lambda n: pathlib.Path(f"data/{n}"),
    "array": lambda n: np.arange(6.0).reshape(2, 3).T * n,
    "array of text": lambda n: np.array([str(n)]),
    "array of objects": lambda n: np.array([n, None]),
    "scalars": lambda n: [np.float32(n), np.float64(1), np.bool_(True), np.str_("a")],
    "ordered": lambda n: collections.OrderedDict({(1, "a"): n}),
    "default": lambda n: collections.defaultdict(list, a=[n]),
    "counter": lambda n: collections.Counter([n]),
    "deque": lambda n: collections.deque([n], maxlen=3),
    "set": lambda n: {n, "a", frozenset([2])},
    "bytes": lambda n: [b"", bytes([n]), bytearray(2), 1j, range(3), 1 << 20000],
    "time": lambda n: datetime.datetime(2020, 1, n),
    "generator": lambda n: torch.Generator().manual_seed(n),
    "python's generator": random.Random,
    "numpy's generator": np.random.default_rng,
    "numpy's older generator": np.random.RandomState,
    "torch's names": lambda n: [torch.device("cuda", n), torch.half, torch.Size([2]), torch.__version__],
    "sparse": lambda n: (n * torch.eye(2)).to_sparse(),
    "compressed sparse": lambda n: (n * torch.eye(2)).to_sparse_csr(),
    "quantized": lambda n: torch.quantize_per_tensor(torch.zeros(2), n, 0, torch.qint8),
    "attribute": with_attribute,
    "keys that read alike": lambda n: dict(zip((1, "1")[:: 3 - 2 * n], "ab", strict=True)),
    "names that read alike": lambda n: {"a.b": n, "a": {"b": 0}},
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", HARMLESS)
def test_harmless_objects_are_compared_as_data(tmp_path, kind):
    for protocol in (2, 4):
        for number in (1, 2):
            torch.save({"value": HARMLESS[kind](number)}, tmp_path / f"{protocol}-{number}", pickle_protocol=protocol)
        assert diff(tmp_path / f"{protocol}-1", tmp_path / f"{protocol}-2").verdict == "different"
    assert diff(tmp_path / "2-1", tmp_path / "4-1").verdict == "same"


def test_a_plain_pickle_of_arrays_equals_the_tensors(tmp_path):
    array = np.arange(6.0).reshape(2, 3).T
    (tmp_path / "a").write_bytes(pickle.dumps({"w": array}, 5))
    torch.save({"w": torch.from_numpy(array)}, tmp_path / "b")
    assert diff(tmp_path / "a", tmp_path / "b").verdict == "same"


def test_what_safetensors_adds_and_drops(tmp_path):
    weight = torch.ones(2)
    torch.save({"embed": weight, "head": weight}, tmp_path / "tied")
    for name in "ab":
        save_file({"embed": weight}, tmp_path / name, {"saved_by": name})
    report = diff(tmp_path / "a", tmp_path / "b")
    assert (report.verdict, "saved_by" in report.notes[0]) == ("same", True)
    assert entries(diff(tmp_path / "a", tmp_path / "tied"))["head"].summary.endswith("tied to embed")


def test_the_users_own_times_count_until_they_are_ignored(saved):
    states = [{"w": torch.ones(1), "run": {"time": time}} for time in (1.5, 2.5)]
    assert "Every tensor that both hold is the same" in saved(*states).findings[0].summary
    report = saved(*states, "run")
    assert (report.verdict, "run.time" in report.notes[0]) == ("same", True)


def test_from_the_command_line(saved, tmp_path):
    saved(*({"w": torch.ones(1), "time": time} for time in ("noon", "night")))
    result = samebits(tmp_path, "diff", "a", "b", "--json", "--ignore", "tim")
    report = json.loads(result.stdout)
    assert (result.returncode, report["findings"][0]["entries"][0]["name"]) == (1, "time")
    assert "matches nothing" in report["notes"][0]
    assert samebits(tmp_path, "diff", "a", "b", "--ignore", "time").returncode == 0
    result = samebits(tmp_path, "diff", "a", "missing")
    assert (result.returncode, "missing" in result.stderr) == (2, True)


def test_what_was_not_compared_is_not_the_same(saved, tmp_path):
    assert saved({}, {}).verdict == "inconclusive"
    assert saved([torch.ones(1)], [torch.ones(1)], "*").verdict == "inconclusive"
    assert saved(*[[torch.ones(1), torch.ones(1, device="meta")]] * 2).verdict == "inconclusive"
    for name in "xy":
        (tmp_path / name).mkdir()
        torch.save(torch.ones(1), tmp_path / name / "model.pt")
        (tmp_path / name / "same.txt").write_text("alike")
        (tmp_path / name / "position.txt").write_text(name)
    report = diff(tmp_path / "x", tmp_path / "y")
    assert (report.verdict, list(entries(report))) == ("inconclusive", ["position.txt"])
    assert diff(tmp_path / "x", tmp_path / "y", "position.txt").verdict == "same"


def test_a_bit_that_flipped_on_the_disk_is_told_from_one_that_was_saved(saved, tmp_path):
    saved(*[torch.full((9,), 3.0)] * 2)
    (tmp_path / "b").write_bytes((tmp_path / "b").read_bytes().replace(b"\0\0@@", b"\1\0@@", 1))
    (entry,) = entries(diff(tmp_path / "a", tmp_path / "b")).values()
    assert (entry.ulps, "in the second it fails its CRC" in entry.summary, "first" in entry.summary) == (1, True, False)


def test_a_large_tensor_is_not_read_at_once(saved, tmp_path):
    first, second = torch.ones(2, 1 << 22), torch.ones(2, 1 << 22)
    second[:, -1] = torch.tensor([1 + 2**-20, 1 + 2**-23])
    saved(first, second)
    tracemalloc.start()
    (entry,) = entries(diff(tmp_path / "a", tmp_path / "b")).values()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (entry.elements, entry.ulps, peak < first.nbytes / 4) == (2, 8, True)


def test_real_sharded_checkpoints(tmp_path):
    """Those of the real frameworks are compared in tests/frameworks, which has them loaded."""
    save_in_fork("save_sharded", tmp_path)

    weights = {"wide": torch.arange(35.0).reshape(5, 7), "short": torch.arange(6.0).reshape(2, 3).bfloat16()}
    torch.save(weights, tmp_path / "weights")
    torch.save({"model": weights, "step": 7, "groups": [{"lr": 0.1}], "unused": {}}, tmp_path / "whole")
    weights["wide"][4, 6] += 2**-17
    torch.save({"model": weights, "step": 8, "groups": [{"lr": 0.1}]}, tmp_path / "changed")
    for mesh in ("rows", "columns", "grid", "replicas"):
        assert {diff(tmp_path / mesh, tmp_path / other).verdict for other in ("rows", "grid", "whole")} == {"same"}
        assert diff(tmp_path / f"{mesh}-hf", tmp_path / "weights").verdict == "same"
        found = entries(diff(tmp_path / "changed", tmp_path / mesh))
        assert {name: entry.ulps for name, entry in found.items()} == {"model.wide": 2, "step": None}

    assert diff(tmp_path / "replicas-rank1.pt", tmp_path / "weights").verdict == "same"
    assert "other ranks' files" in diff(*[tmp_path / "rows-rank0.pt"] * 2).notes[0]
    for other in ("rows-rank1.pt", "columns-rank0.pt", "weights"):
        assert diff(tmp_path / "rows-rank0.pt", tmp_path / other).verdict == "inconclusive"


def test_an_array_that_a_checkpointer_saves_can_be_compared(tmp_path):
    for name, last in (("a", 2), ("b", 2), ("c", 3)):
        with Checkpointer(tmp_path / name, {"progress": {"order": array.array("q", [1, last])}}) as checkpoints:
            checkpoints.save(1)
    first, second, third = (tmp_path / name / "step-00000001" for name in "abc")
    assert diff(first, second).verdict == "same"
    (name,) = entries(diff(first, third))
    assert name.startswith("progress.order")
