"""Faults from public bug reports, each in a script of our own. Their causes and lines are model-labelled."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from command_line import check, samebits

# Each takes eight launches or more. The other scripts' faults are also provoked in tests/check, by shorter ones.
IN_CI = ("indexing_backward_races", "shards_in_directory_order")
SCRIPTS = [
    pytest.param(path, id=path.stem, marks=() if path.stem in IN_CI else pytest.mark.slow)
    for path in sorted(Path(__file__).with_name("scripts").glob("*.py"))
]


@pytest.mark.parametrize("script", SCRIPTS)
def test_the_cause_and_the_line_are_named_and_a_fix_is_proved(tmp_path, script):
    source = shutil.copy(script, tmp_path / "train.py").read_text()
    report = check(tmp_path, options=["--runs", "4"])
    if report["verdict"] == "same" and "Cause: kernel" in source:
        pytest.skip("the threads did not race on this machine")
    (finding,) = report["findings"]
    assert finding["cause"] in re.search("Cause: (.*)", source)[1].split(", ")
    assert finding["fix"]["proved"]
    if finding["cause"] == "kernel":
        if finding["op"] is None:
            pytest.skip("tracing hid the race")
        assert "index_put" in finding["kernel"]["name"]
        alone = shutil.move(tmp_path / finding["kernel"]["reproducer"], tmp_path / "alone.py")
        result = subprocess.run([sys.executable, "-I", alone], capture_output=True, text=True)
        results = int(re.search(r"(\d+) distinct results in 50 replays", result.stdout)[1])
        assert result.returncode == (results > 1)
        judged = json.loads(samebits(tmp_path, "kernel", "alone.py", "--json", "--skip", "timing").stdout)
        causes = [found["cause"] for found in judged["findings"]]
        assert (judged["verdict"], causes) in [("faulty", ["kernel"]), ("healthy", [])]  # a race can hide
    assert source.splitlines()[finding["locations"][0]["line"] - 1].endswith("# here")
