"""What a job meets when samebits was installed without a compiler."""

import sys

from command_line import LOOP, samebits, write


def test_a_job_whose_warnings_are_errors_gets_the_same_record(tmp_path):
    write(tmp_path / "train.py", LOOP, "import warnings\nwarnings.simplefilter('error')\ntrain(3)")
    job = ["--", sys.executable, "train.py"]
    portable = samebits(tmp_path, "run", "--record", "portable.rec", *job, SAMEBITS_PORTABLE="1")
    assert portable.stderr.count("slower portable path") == 1
    samebits(tmp_path, "run", "--record", "native.rec", *job)
    assert samebits(tmp_path, "diff", "portable.rec", "native.rec").stdout.startswith("same")
