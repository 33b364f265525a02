"""Runs a harness on many seeded inputs, under limits on time and memory, and sorts what goes wrong by its place.

SAMEBITS_FUZZ_SECONDS is how much processor time each harness gets, in place of its few usual inputs.
SAMEBITS_FUZZ_SEED is the first seed. A failure names its seed, and keeps its files.
"""

import contextlib
import faulthandler
import io
import itertools
import json
import os
import random
import resource
import shutil
import signal
import sys
import time
import traceback
from pathlib import Path

import jinja2
import pytest

from samebits.cli.output import show
from samebits.cli.settings import Settings
from samebits.model.errors import SamebitsError

SAMPLES = Path(__file__).parents[1] / "formats"
SECONDS = float(os.environ.get("SAMEBITS_FUZZ_SECONDS", 0))
FIRST_SEED = int(os.environ.get("SAMEBITS_FUZZ_SEED", 0))
SECONDS_AN_INPUT = 10  # of the processor, so that a busy machine fails nothing
ROOM_BYTES = 2 << 30
_STUCK_SECONDS = 280


class Overtime(BaseException):
    pass


@contextlib.contextmanager
def limits():
    def interrupt(*_):
        raise Overtime(f"over {SECONDS_AN_INPUT} s")

    memory, handler = resource.getrlimit(resource.RLIMIT_AS), signal.signal(signal.SIGPROF, interrupt)
    with contextlib.suppress(OSError, ValueError):
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + ROOM_BYTES, memory[1]))
    signal.setitimer(signal.ITIMER_PROF, SECONDS_AN_INPUT)
    faulthandler.dump_traceback_later(_STUCK_SECONDS, exit=True, file=sys.__stderr__)  # no signal ends a loop in C
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
        resource.setrlimit(resource.RLIMIT_AS, memory)


def run(harness, home, inputs, naming=""):
    """`harness` takes a generator, and works in an empty folder. It may raise what the program prints as an error,
    if that says `naming`.
    """
    failures, refused, tried, deadline = {}, 0, 0, time.process_time() + SECONDS
    for seed in itertools.count(FIRST_SEED):
        if time.process_time() > deadline if SECONDS else tried == inputs:
            break
        tried += 1
        (folder := home / "input").mkdir()
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(folder)
            patch.setattr(jinja2.Environment, "compile", _compile_once)
            try:
                with limits(), contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
                    harness(random.Random(seed))
            except (Exception, Overtime) as error:
                is_clear = isinstance(error, SamebitsError) or (isinstance(error, OSError) and error.filename)
                if is_clear and naming in str(error):
                    refused += 1
                elif (place := _place(error)) not in failures:
                    failures[place] = f"seed {seed}: {type(error).__name__} at {place}: {ascii(str(error))[:200]}"
                    shutil.copytree(folder, home / f"seed-{seed}", symlinks=True)
        shutil.rmtree(folder)
    print(f"\n{home.name}: {tried} inputs, {refused} refused")
    if failures:
        pytest.fail("\n".join([f"the inputs are in {home}", *failures.values()]), pytrace=False)
    assert refused < tried or SECONDS, "no input got past the parser"


def _compile_once(environment, source, *names, usual=jinja2.Environment.compile, known={}):  # noqa: B006
    """A command makes one page, so it keeps no template. Compiling them would take most of our time."""
    if source not in known:
        known[source] = usual(environment, source, *names)
    return known[source]


def _place(error):
    frames = traceback.extract_tb(error.__traceback__)
    ours = [frame for frame in frames if "/samebits/" in frame.filename] or frames
    places = dict.fromkeys(f"{'/'.join(Path(frame.filename).parts[-2:])}:{frame.lineno}" for frame in ours[::-1])
    return " < ".join(list(places)[:2])


def shown(report, is_copied=False):
    """In every form that a command gives it. One that `is_copied` from the input may keep its NaN."""
    json.loads(report.to_json(), parse_constant=float if is_copied else _no_json)
    show(report, Settings(html="page.html", junit="junit.xml", github=True))
    return report


def _no_json(name):
    raise AssertionError(f"the report's JSON holds {name}")
