"""The guarantees on the real libraries. Their jobs are forked, since importing one takes ten seconds."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from command_line import check
from forked_job import forked_check, preloaded
from forked_saves import save_in_fork

from samebits.checkpoint.diff import diff_checkpoints

SCRIPTS = Path(__file__).parent / "scripts"
RESUME_WITH = ["--resume", "{checkpoint}"]


@pytest.fixture(scope="module", autouse=True)
def _frameworks():
    with preloaded("accelerate", "lightning", "transformers.trainer", "transformers.models.bert.modeling_bert"):
        yield


def resume(folder, script, *options):
    shutil.copy(SCRIPTS / script, folder / "train.py")
    return forked_check(folder, "{out}", *options, guarantee="resume", resume_with=RESUME_WITH)


def marks(finding):
    assert finding["locations"][0]["file"] == "train.py"
    return [dict(place["source"])[place["line"]].partition("# ")[2] for place in finding["locations"]]


@pytest.mark.slow
def test_the_trainer_resumes_exactly_with_a_plain_collator(tmp_path):
    report = resume(tmp_path, "trainer.py")
    assert (report["verdict"], report["summary"].count("after step")) == ("same", 2)


@pytest.mark.slow
def test_the_trainer_differs_with_a_random_collator_in_mid_epoch_only(tmp_path):
    report = resume(tmp_path, "trainer.py", "--random-collator")
    assert "(in mid-epoch), the job differs at step 4" in report["summary"]
    assert "(at an epoch's end), the job gave the same bits" in report["summary"]
    for finding in report["findings"]:
        assert finding["cause"] in ("state-rng", "state-data")
        assert finding["fix"]["proved"]
        assert "save_strategy" in finding["advice"]
        assert "saves" in marks(finding)


def test_lightning_loses_the_generator(tmp_path):
    (finding,) = resume(tmp_path, "lightning_module.py")["findings"]
    assert (finding["cause"], finding["step"], finding["fix"]["proved"]) == ("state-rng", 5, True)
    assert finding["summary"] == "The state of torch's global generator is not restored."
    assert "on_save_checkpoint" in finding["advice"]
    assert "saves" in marks(finding)


def test_lightning_resumes_exactly_without_random_numbers(tmp_path):
    assert resume(tmp_path, "lightning_module.py", "--plain")["verdict"] == "same"


def test_accelerate_loses_a_scheduler_that_it_was_not_given(tmp_path):
    (finding,) = resume(tmp_path, "accelerated.py", "--forget")["findings"]
    assert (finding["cause"], finding["fix"]["proved"], marks(finding)[0]) == ("state-scheduler", True, "made")
    assert "register_for_checkpointing" in finding["advice"]


@pytest.mark.slow
def test_accelerate_resumes_a_compiled_model_exactly(tmp_path):
    assert resume(tmp_path, "accelerated.py", "--compile")["verdict"] == "same"


@pytest.mark.parametrize(
    ("script", "options", "change", "mark"),
    [
        ("lightning_module.py", [], "--plain", "saves"),
        pytest.param("trainer.py", [], "--random-collator", "collates", marks=pytest.mark.slow),
        pytest.param("accelerated.py", ["--compile"], "--warm-up", "updates", marks=pytest.mark.slow),
    ],
)
def test_a_record_holds_and_a_change_is_traced_to_the_users_line(tmp_path, script, options, change, mark):
    shutil.copy(SCRIPTS / script, tmp_path / "train.py")
    command, fields = ["{out}", *options], {"guarantee": "baseline", "steps": 3}
    for update in (True, False):
        report = forked_check(tmp_path, *command, against=str(tmp_path / "base"), update=update, **fields)
        assert (report["verdict"], report["steps"]) == ("same", 3)
    (finding,) = forked_check(tmp_path, *command, change, versus=[sys.executable, "train.py", *command], **fields)[
        "findings"
    ]
    assert (finding["cause"], marks(finding)[0]) == ("code-change", mark)


def test_their_checkpoints_are_compared_by_content(tmp_path):
    save_in_fork("save_trained", tmp_path)
    for place, weight, has_bookkeeping in [
        ("trainer/{}/checkpoint-2", "model.linear.weight", True),
        ("accelerate/{}", "model.linear.weight", False),
        ("lightning/{}/last.ckpt", "state_dict.model.linear.weight", True),
    ]:
        first, *others = (str(tmp_path / place.format(name)) for name in "abc")
        equal, other = (diff_checkpoints(first, second, ()) for second in others)
        for report in (equal, other):
            json.loads(report.to_json(), parse_constant=pytest.fail)  # NaN and Infinity are not JSON
        assert (equal.verdict, len(equal.notes)) == ("same", has_bookkeeping)
        assert {entry.name: entry for finding in other.findings for entry in finding.entries}[weight].elements == 4


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_rerun_of_the_trainer_shows_the_users_line(tmp_path):
    shutil.copy(SCRIPTS / "trainer.py", tmp_path / "train.py")
    (finding,) = check(tmp_path, sys.executable, "train.py", "{out}", "--late-seed")["findings"]
    assert (finding["cause"], finding["fix"]["proved"], finding["locations"][0]["file"]) == (
        "rng-torch",
        True,
        "train.py",
    )
