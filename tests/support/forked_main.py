"""What a forked job does. It is a file of its own, so that the job need not import the host."""

import multiprocessing
import os
import runpy
import sys
import traceback

import torch

import samebits
from samebits.intercept import callers
from samebits.probe import hooks
from samebits.probe.start import start


def run_pinned_job(plan):
    """For the pins that are not too late once torch has been imported."""
    multiprocessing.current_process()._identity = ()  # as if it had been started as a command
    if plan.pins:
        samebits.pin(plan.pins)
    run_job(plan)


def run_job(plan):
    os.setsid()
    os.chdir(plan.working_directory)
    log = os.open(plan.output_log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ["SAMEBITS_DEBUG"] = "1"
    sys.modules["_samebits_probe.probe.hooks"] = hooks
    sys.argv = list(plan.command[1:])
    sys.path.insert(0, plan.working_directory)
    callers.kinds[__file__] = callers.PYTHON
    torch.save = lambda *args, **kwargs: torch.serialization.save(*args, **kwargs)  # which the probe guards
    if module := sys.modules.get("safetensors.torch"):
        module.serialize_file = lambda *args, **kwargs: sys.modules["safetensors"].serialize_file(*args, **kwargs)
    start(plan.path)
    try:
        runpy.run_path(os.path.abspath(sys.argv[0]), run_name="__main__")
    except Exception:
        traceback.print_exc()
        sys.exit(1)
