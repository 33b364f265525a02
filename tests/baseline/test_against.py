"""`check --against` and `--update`."""

import shutil
import sys
from dataclasses import replace

import pytest
from forked import write_program
from programs import check

from samebits.cli.guarantees import asked_guarantee
from samebits.cli.settings import Settings
from samebits.model.errors import UsageError
from samebits.runs.recording import read_recording, write_recording

TRAINER = """
import sys
model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 1))
opt, done, last = torch.optim.SGD(model.parameters(), momentum=0.9), 0, 12
def scale(step): return 1
%s
if sys.argv[1:]:
    weights, state, generator, done = torch.load(sys.argv[1])
    model.load_state_dict(weights); opt.load_state_dict(state)
    if "forgetful" not in sys.argv: torch.set_rng_state(generator)
for step in range(done + 1, last + 1):
    opt.zero_grad(); opt.param_groups[0]["lr"] = 0.1 * (step > 3)
    (model(torch.randn(8, 4)) * scale(step)).square().mean().backward()  # loss
    opt.step()
    if not sys.argv[1:]: torch.save([model.state_dict(), opt.state_dict(), torch.get_rng_state(), step], f"{step}.pt")
"""
AGAINST = "--against", "base.record"
LATE_EDIT = "def scale(step): return 1 + (step >= 9)"


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recorded")
    write_program(folder / "train.py", TRAINER % "")
    report = check(folder, *AGAINST, "--update")
    assert (report["verdict"], report["launches"]) == ("same", 2)
    return folder


@pytest.fixture
def folder(recorded, tmp_path):
    return shutil.copytree(recorded, tmp_path / "project", ignore=shutil.ignore_patterns(".samebits"))


def edit(folder, text):
    write_program(folder / "train.py", TRAINER % text)


def rewrite(folder, change):
    path = folder / "base.record"
    write_recording(path, [change(record) for record in read_recording(path).trainers])


def test_the_same_bits_take_one_launch_and_say_what_they_cover(folder):
    edit(folder, "model = nn.Sequential(model)")
    report = check(folder, *AGAINST, "--steps", "5")
    assert (report["guarantee"], report["verdict"], report["launches"], report["steps"]) == ("baseline", "same", 1, 5)
    assert "goes on to step 12" in report["caveat"] and "new names" in report["notes"][0]


def test_a_change_is_named_and_can_be_accepted(folder):
    edit(folder, LATE_EDIT)
    report = check(folder, *AGAINST)
    (finding,) = report["findings"]
    assert (report["verdict"], report["launches"], finding["cause"], finding["step"]) == (
        "different",
        2,
        "code-change",
        9,
    )
    assert "the loss" in finding["summary"] and "train.py" in finding["summary"]
    before = (folder / "base.record").read_bytes()
    assert check(folder, *AGAINST, "--update")["verdict"] == check(folder, *AGAINST)["verdict"] == "same"
    assert [path.read_bytes() for path in folder.glob(".samebits/checks/*/replaced.record")] == [before]


def test_a_job_that_does_not_repeat_is_told_that_first_and_never_accepted(folder):
    before = (folder / "base.record").read_bytes()
    edit(folder, "def scale(step): return 1 + LAUNCH")
    for options in ([], ["--update"]):
        report = check(folder, *AGAINST, *options, "--max-launches", "2")
        assert report["verdict"] == "different" and "does not repeat itself" in report["summary"]
        assert report["findings"][0]["cause"] != "code-change"
    edit(folder, "def scale(step): return 2 if step < 3 else sys.exit(1)")
    assert check(folder, *AGAINST, "--update")["verdict"] == "inconclusive"
    assert (folder / "base.record").read_bytes() == before


def test_another_machine_is_told_from_another_program(folder):
    def elsewhere(record):
        signature = {"cpu": record.platform.signature["cpu"] | {"matmul": "0"}}
        last = record.steps[-1]
        steps = [*record.steps[:-1], replace(last, fingerprints=[1, *last.fingerprints[1:]])]
        return replace(record, steps=steps, platform=replace(record.platform, signature=signature))

    rewrite(folder, elsewhere)
    (finding,) = check(folder, *AGAINST)["findings"]
    assert (finding["cause"], finding["step"]) == ("platform", 12) and "matmul rounds differently" in finding["summary"]


@pytest.mark.parametrize("last", [10, 14])
def test_a_loop_that_ends_elsewhere_is_different(folder, last):
    edit(folder, f"last = {last}")
    report = check(folder, *AGAINST)
    assert (report["verdict"], report["findings"][0]["step"]) == ("different", min(last, 12) + 1)


def test_a_record_that_was_cut_off_covers_its_whole_steps(folder):
    path = folder / "base.record"
    path.write_bytes(path.read_bytes()[:-300])
    report = check(folder, *AGAINST)
    assert report["verdict"] == "same" and 0 < report["steps"] < 12 and "cut off" in report["caveat"]


def test_the_pins_of_the_record_are_used(folder):
    assert check(folder, "--against", "pinned.record", "--update", "--pin", "file-order")["verdict"] == "same"
    assert check(folder, "--against", "pinned.record")["pins"] == ["file-order"]


@pytest.mark.parametrize("done", [2, 6])  # the weights of step 2 are still the initial ones
def test_a_resumed_run_joins_the_record_by_content(folder, done):
    report = check(folder, *AGAINST, "--steps", "3", command=["train.py", f"{done}.pt"])
    assert (report["verdict"], report["steps"]) == ("same", 3)
    assert f"steps {done + 1} to {done + 3}" in report["summary"] and "not checked" in report["notes"][0]


def test_a_late_difference_is_traced_from_a_checkpoint(folder):
    shutil.copy(folder / "train.py", folder / "old.py")
    edit(folder, LATE_EDIT)
    report = check(folder, *AGAINST, "--versus", f"{sys.executable} old.py 7.pt", command=["train.py", "7.pt"])
    (finding,) = report["findings"]
    assert (finding["cause"], finding["step"], finding["op"], report["launches"]) == ("code-change", 9, "aten.mul", 4)
    assert "# loss" in dict(finding["locations"][0]["source"])[finding["locations"][0]["line"]]
    assert "the --versus command agrees" in report["notes"][-1]


def test_a_bad_resume_is_not_blamed_on_the_code_and_cannot_replace_the_record(folder):
    edit(folder, "# a comment")
    (finding,) = check(folder, *AGAINST, command=["train.py", "6.pt", "forgetful"])["findings"]
    assert (finding["cause"], finding["step"]) == ("unknown", 7) and "--guarantee resume" in finding["advice"]
    with pytest.raises(UsageError, match="resumes after step 6"):
        check(folder, *AGAINST, "--update", command=["train.py", "6.pt"])


def test_a_record_of_another_world_size_is_refused(folder):
    rewrite(folder, lambda record: replace(record, trainer=replace(record.trainer, rank=0, world_size=4)))
    with pytest.raises(UsageError, match="world size of 4, but this run has 1"):
        check(folder, *AGAINST)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--against", "train.py", "--update"], "not a samebits record"),
        (["--against", "1.pt"], "not a samebits record"),
        (["--against", ".", "--update"], "replaces one file"),
        (["--against", "missing"], "add --update"),
        (["--against", "no/folder", "--update"], "folder that exists"),
        (["--against", ""], "empty"),
        (["--update"], "needs --against"),
        (["--guarantee", "baseline"], "something to compare with"),
        (["--guarantee", "resume", *AGAINST], "--against needs --guarantee baseline"),
        (["--versus", "python x.py", "--revisions", "HEAD"], "cannot be used together"),
        (["--versus", "no-such-program x.py"], "no such program"),
        (["--vary", "threads,moon"], "not 'moon'"),
    ],
)
def test_wrong_usage_starts_nothing(folder, options, message):
    with pytest.raises(UsageError, match=message):
        check(folder, *options)
    assert not list(folder.glob(".samebits/checks/*/*"))


def test_the_baseline_may_stand_in_the_settings_beneath_the_flags(folder):
    (folder / "pyproject.toml").write_text('[tool.samebits]\nagainst = "base.record"\nsteps = 2\n')
    assert "base.record" in check(folder)["summary"]
    flags = {"guarantee": None, "against": None, "vary": ()}
    settings = Settings(against="base.record", update=True)
    assert "against" not in asked_guarantee(settings, flags | {"guarantee": "rerun"})
    asked = asked_guarantee(Settings(against="base.record", update=True, vary="isa"), flags | {"vary": ("isa",)})
    assert (asked["guarantee"], asked["vary"]) == ("baseline", ["isa"]) and not {"against", "update"} & asked.keys()
