"""For every Python that the tests start. Looking for cycles among torch's objects is a third of a short launch."""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)  # the first to be registered is the last to run
