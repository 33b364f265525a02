"""The host's handle on a running job: its keeper, its processes, its records and its output."""

from __future__ import annotations

import contextlib
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from ..model.plan import STACK_SIGNAL, Plan
from ..model.records import RECORD_SUFFIX, STACK_SUFFIX, Record
from .reading import RecordReader
from .stacks import main_thread_in

_START_KEEPER = "import sys; sys.path[:] = sys.argv[2:]; from samebits.runs.keeper import main; main(sys.argv[1])"
_TAIL_BYTES = 64 << 10
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[ -/]*[@-~]")


class Job:
    def __init__(self, plan: Plan, environment: Mapping[str, str], locks: Sequence[int]) -> None:
        self.plan = plan
        self.news: dict[str, Any] = {}  # all that the keeper has told us
        self._readers: dict[str, RecordReader] = {}
        self._output_offset = 0
        search_path = [os.path.abspath(entry) for entry in sys.path if os.path.abspath(entry) != plan.working_directory]
        self._keeper = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _START_KEEPER, plan.path, *search_path, str(Path(__file__).parents[2])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=locks,  # if we are killed, the store stays locked until the job has ended
            start_new_session=True,
        )
        assert self._keeper.stdin is not None and self._keeper.stdout is not None
        self._lifeline, self._messages = self._keeper.stdin, self._keeper.stdout
        os.set_blocking(self._messages.fileno(), False)
        with contextlib.suppress(BrokenPipeError):
            self._lifeline.write(json.dumps(dict(environment)).encode() + b"\n")
            self._lifeline.flush()

    @property
    def has_keeper(self) -> bool:
        return self._keeper.poll() is None

    def listen(self) -> None:
        for line in (self._messages.read() or b"").splitlines():
            self.news.update(json.loads(line))

    def records(self) -> list[Record]:
        for name in sorted(os.listdir(self.plan.records)):
            if name.endswith(RECORD_SUFFIX) and name not in self._readers:
                self._readers[name] = RecordReader(os.path.join(self.plan.records, name))
        return [reader.update() for reader in self._readers.values()]

    def processes(self) -> list[psutil.Process]:
        try:
            return psutil.Process(self._keeper.pid).children(recursive=True)
        except psutil.Error:
            return []

    def process_ids(self) -> set[int]:
        return {process.pid for process in self.processes()}

    def stop(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            self._lifeline.close()
        self._keeper.wait()
        self._messages.close()
        if self._keeper.returncode != 0:  # it was killed; probed processes end when they see this
            with contextlib.suppress(OSError):
                Path(self.plan.stop_file).touch()

    def new_output(self) -> bytes:
        with contextlib.suppress(FileNotFoundError), open(self.plan.output_log, "rb") as log:
            log.seek(self._output_offset)
            data = log.read(4 << 20)
            self._output_offset += len(data)
            return data
        return b""

    def last_lines(self) -> tuple[str, ...]:
        """The end of the output, as a terminal would have shown it."""
        with contextlib.suppress(FileNotFoundError), open(self.plan.output_log, "rb") as log:
            log.seek(max(0, os.fstat(log.fileno()).st_size - _TAIL_BYTES))
            text = _ESCAPES.sub("", log.read().decode(errors="replace"))
            lines = (line.rstrip().rpartition("\r")[2] for line in text.split("\n"))
            return tuple(line for line in lines if line)
        return ()

    def stack(self, records: Sequence[Record]) -> tuple[tuple[str, int], ...]:
        """Where the main thread of the process that is furthest behind is now, innermost first."""
        alive = {process.pid: process for process in self.processes()}
        by_interest = sorted(
            records, key=lambda r: (r.trainer is None, r.last_step, -r.process.started if r.process else 0)
        )
        for record in by_interest:
            if record.process is not None and is_local(record) and record.process.pid in alive:
                with contextlib.suppress(psutil.Error, OSError):
                    alive[record.process.pid].send_signal(STACK_SIGNAL)
                    time.sleep(0.3)
                    dump = Path(record.path).with_suffix(STACK_SUFFIX).read_text(errors="replace")
                    return tuple((file, line) for file, line, _ in main_thread_in(dump))
        return ()


def is_local(record: Record) -> bool:
    return record.process is not None and record.process.host == os.uname().nodename
