"""The curves and maps say what the records say. No process is started."""

import math
from dataclasses import dataclass, replace

import pytest

from samebits.analysis.compare import differences
from samebits.analysis.divergence import divergence_of, pictures_of_runs
from samebits.check.diff_records import diff_records
from samebits.model.findings import Entry, Finding, Report, Stack, Verdict
from samebits.model.pictures import Pictures
from samebits.model.records import Kind, Process, Record, Slot, Step, Trainer
from samebits.report.html import render_html
from samebits.runs.recording import write_recording

LAYERS = ("embed", "blocks.0", "blocks.1", "head")


def step_of(number, differs=lambda slot: False, layers=LAYERS):
    weights = [f"{layer}.weight" for layer in layers]
    slots = [Slot(Kind.BATCH, "batch"), Slot(Kind.LOSS, "loss")] * bool(number)
    slots += [Slot(kind, name) for kind in [Kind.GRADIENT] * bool(number) + [Kind.WEIGHT] for name in weights]
    slots += [Slot(Kind.OPTIMIZER, f"{name}/step") for name in weights] * bool(number)
    values = [10**6 * number + 2 * place + differs(slot) for place, slot in enumerate(slots)]
    return Step(number, tuple(slots), values, 1 / (number + 1) + differs(Slot(Kind.LOSS, "loss")))


def run(differs=lambda rank, number, slot: False, ranks=1, steps=6, layers=LAYERS):
    return [
        Record(
            "",
            Process("", rank, 0, 0.0, "3.11"),
            trainer=Trainer(rank, ranks, (), "2.13", ("cpu",), "avx2", "optimizer", 0, None),
            steps=[step_of(n, lambda slot, n=n, rank=rank: differs(rank, n, slot), layers) for n in range(steps + 1)],
            exit="",
        )
        for rank in range(ranks)
    ]


@pytest.fixture(params=["check", "diff"])
def divergence(request, tmp_path):
    def of(first, second):
        if request.param == "check":
            found = differences(first, second, edited=True)
            return pictures_of_runs(first, second, found, ("a", "b"), edited=True).divergence
        write_recording(str(tmp_path / "a"), first)
        write_recording(str(tmp_path / "b"), second)
        return diff_records(str(tmp_path / "a"), str(tmp_path / "b")).pictures.divergence

    return of


def cells(rows):
    return {row.name: row.cells for row in rows}


def in_a_backward_op(rank, number, slot):
    if slot.kind in (Kind.BATCH, Kind.OPTIMIZER) or number < 3:
        return False
    return number > 3 or slot.name == "embed.weight" or slot == Slot(Kind.GRADIENT, "blocks.0.weight")


def test_the_layers_show_where_it_began(divergence):
    found = divergence(run(), run(in_a_backward_op))
    assert (found.step, found.steps, found.rank, found.ranks) == (3, tuple(range(7)), None, ())
    assert cells(found.layers) == {
        "(input)": ".======",
        "(loss)": ".===###",
        "embed": "===####",
        "blocks.0": "===+###",
        "blocks.1": "====###",
        "head": "====###",
    }
    assert [step for step, ours, theirs in found.losses if ours != theirs] == [4, 5, 6]


def test_the_rank_whose_loss_differs_first_stands_out_among_many(divergence):
    def on_one_rank(rank, number, slot):
        return number > 2 or (number == 2 and (slot.kind is not Kind.LOSS or rank == 70))

    found = divergence(run(ranks=100, steps=3), run(on_one_rank, ranks=100, steps=3))
    rows = cells(found.ranks)
    assert (found.rank, rows.pop("rank 70")) == (70, "==##")
    assert set(rows.values()) == {"==+#"}
    assert {"ranks 0 to 3", "ranks 68 to 69", "rank 71", "ranks 96 to 99"} < set(rows)


def test_a_rank_that_ended_early_is_not_called_the_same(divergence):
    second = run(lambda rank, number, slot: rank == 0 and number > 1, ranks=2)
    second[1] = replace(second[1], steps=second[1].steps[:4], exit=None)
    assert cells(divergence(run(ranks=2), second).ranks) == {"rank 0": "==#####", "rank 1": "====..."}


def test_renamed_layers_are_no_difference(divergence):
    renamed = run(lambda rank, number, slot: rank == 1 and number > 4, 2, layers=[f"net.{name}" for name in LAYERS])
    found = divergence(run(ranks=2), renamed)
    assert cells(found.ranks) == {"rank 0": "=======", "rank 1": "=====##"}
    assert cells(found.layers)["head"].startswith("=====")


def test_a_long_run_is_sampled_but_not_near_the_difference(divergence):
    found = divergence(run(steps=2000), run(lambda rank, number, slot: number >= 1234, steps=2000))
    assert len(found.steps) <= 60 and len(found.losses) <= 240
    assert {0, *range(1230, 1250), 2000} <= set(found.steps)
    assert cells(found.layers)["head"] == "".join("#" if step >= 1234 else "=" for step in found.steps)


@pytest.mark.parametrize(("blocks", "row"), [(3, "blocks.1.mlp"), (24, "blocks.1"), (96, "blocks.0 to blocks.2")])
def test_a_deep_model_is_shown_by_its_blocks(blocks, row):
    layers = [f"blocks.{number}.{part}" for number in range(blocks) for part in ("attention", "mlp")]
    first, second = run(layers=layers), run(lambda _, n, slot: n and slot.name == "blocks.1.mlp.weight", layers=layers)
    rows = cells(pictures_of_runs(first, second, differences(first, second), ("a", "b")).divergence.layers)
    assert len(rows) <= 42
    assert [name for name, states in rows.items() if states.strip("=.")] == [row]


def test_steps_after_a_resume_have_the_jobs_numbers():
    first, second = run(), run(in_a_backward_op)
    found = pictures_of_runs(first, second, differences(first, second), ("a", "b"), offset=100).divergence
    assert (found.step, found.steps[0], found.losses[0][0]) == (103, 100, 101)


def test_a_loss_that_is_not_finite_leaves_a_gap():
    first, second = run(), run(in_a_backward_op)
    second[0].steps[5] = replace(second[0].steps[5], loss=math.inf)
    found = pictures_of_runs(first, second, differences(first, second), ("a", "b")).divergence
    assert found.losses[4] == (5, 1 / 6, None)


@dataclass
class Flickering:
    """The worst case for a page: no two neighbouring cells are alike."""

    rank: int
    common = range(10_001)

    def steps(self, number):
        layers = [f"decoder.layers.{n}.feed_forward" for n in range(300)]
        return step_of(number, layers=layers), step_of(number, lambda slot: self.differs(number), layers)

    def losses(self, number):
        return math.sin(number), math.cos(number)

    def differs(self, number):
        return number % 2 == 1


def test_the_page_of_1024_ranks_and_10000_steps_is_small():
    ranks = tuple(range(1024))
    entries = tuple(Entry(f"weight:layers.{n}.weight", "on every rank", ranks) for n in range(500))
    stacks = tuple(Stack((rank,), "waiting", tuple(f"train.py:{n} in step" for n in range(8))) for rank in ranks)
    found = divergence_of([Flickering(rank) for rank in ranks], 1, ("a", "b"))
    findings = (Finding("unknown", "They differ.", 1, ranks, entries=entries, stacks=stacks),) * 12
    page = render_html(
        Report(guarantee=None, verdict=Verdict.DIFFERENT, summary="", findings=findings, pictures=Pictures(found))
    )
    assert len(page.encode()) <= 2_000_000
    assert "ranks 992 to 1023" in page and "more, which --json lists" in page
