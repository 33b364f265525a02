"""The way into the user's Python: found on PYTHONPATH, or run by samebits.pth.

Any Python may read this file, so its syntax is old and it never lets an error out.
"""

import os
import sys

# The copy of the package that the probe runs from; the user's program may import another as `samebits`.
PACKAGE = "_samebits_probe"


def load_probe():
    # type: () -> None
    if PACKAGE in sys.modules or not any(map(os.environ.get, ("SAMEBITS_PLAN", "SAMEBITS_PINS", "SAMEBITS_LAUNCH"))):
        return
    if sys.version_info < (3, 10):  # noqa: UP036
        return
    import importlib.util

    root = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    spec = importlib.util.spec_from_file_location(PACKAGE, os.path.join(root, "__init__.py"))
    assert spec is not None and spec.loader is not None
    sys.modules[PACKAGE] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[PACKAGE])
    if os.environ.get("SAMEBITS_PINS"):  # first, so that the probe sees what the program gets
        importlib.import_module(PACKAGE + ".pins.apply").apply_from_environment()
    if os.environ.get("SAMEBITS_PLAN"):
        importlib.import_module(PACKAGE + ".probe.start").start(os.environ["SAMEBITS_PLAN"])
    elif os.environ.get("SAMEBITS_WATCH"):
        importlib.import_module(PACKAGE + ".probe.watched.start").start()
    elif os.environ.get("SAMEBITS_LAUNCH"):
        importlib.import_module(PACKAGE + ".probe.real_job.start").start()


def load_shadowed():
    # type: () -> None
    """Run the sitecustomize that ours hides, as Python would have."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


try:
    load_probe()
except Exception as error:
    sys.stderr.write("samebits: the probe could not start: " + repr(error) + "\n")
if __name__ == "sitecustomize":
    load_shadowed()
