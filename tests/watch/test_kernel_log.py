import time

import msgspec

from samebits.diagnose.catalogue import load_catalogue
from samebits.diagnose.evidence import Fault
from samebits.watch.kernel_log import dated, recent_faults


def test_a_record_of_the_kernel_is_dated_by_the_uptime(tmp_path):
    moment, uptime = time.time() - 1, time.monotonic() - 1
    record = b"4,812,%d,-;NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus.\n" % (uptime * 1e6)
    (tmp_path / "log").write_bytes(dated(b"no record\n") + dated(record))
    (fault,) = (msgspec.json.decode(text, type=Fault) for text in recent_faults(f"{tmp_path}/log", load_catalogue()))
    assert fault.cause == "gpu-fault" and abs(fault.time - moment) < 2


def test_a_log_that_cannot_be_read_has_no_faults(tmp_path):
    assert recent_faults(str(tmp_path), load_catalogue()) == ()
