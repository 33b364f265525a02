import pytest
from incidents import NOON, address, blame, cited, diagnose, dmesg, journal, xid

BUS = "GPU has fallen off the bus."


def summed_up(report):
    return [(finding.cause, finding.action, list(finding.xids)) for finding in report.findings]


@pytest.mark.parametrize(
    "form",
    [
        "[ 8123.400000] {}",
        "<4>[ 8123.400000] {}",
        "[Mon Mar  9 12:00:00 2026] {}",
        "kern  :err   : 2026-03-09T12:00:00,000001+00:00 {}",
        "Mar  9 12:00:00 node-1 kernel: [ 8123.400000] {}",
        "2026-03-09T12:00:00+0100 node-1 kernel: {}",
        "3,912,8123400000,-;{}",
        "kernel: {}",
        '{{"MESSAGE":"{}","_HOSTNAME":"node-1","SYSLOG_IDENTIFIER":"kernel","__REALTIME_TIMESTAMP":"1773057600000000"}}',
    ],
)
def test_every_form_of_a_kernel_log_is_read(tmp_path, form):
    quiet = form.format("nvidia-nvswitch0: open (major=510)") + "\n" + form.format("usb 1-2: probe failed") + "\n"
    assert diagnose(tmp_path, a=quiet).verdict == "healthy"
    report = diagnose(tmp_path, a=quiet + form.format(xid(79, details=BUS)))
    assert summed_up(report) == [("gpu-fault", "exclude-node", [79])] and cited(report.findings[0]) == [("a", 3)]
    assert [gpu.pci for gpu in report.findings[0].gpus] == [address(5)]


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([xid(94), xid(48), xid(63), *[xid(45)] * 600], [("gpu-fault", "reset-gpu", [45, 48, 63, 94])]),
        ([xid(13)] * 600 + [xid(43)], [("user-code", "fix-job", [13, 43])]),
        ([xid(145, details="RLW_SRC_TRACK Nonfatal XC0")], []),
        ([xid(145, details="RLW_SRC_TRACK Fatal XC0")], [("link-fault", "reset-gpu", [145])]),
        (
            [xid(119), xid(154, details="GPU recovery action changed from 0x0 (None) to 0x2 (Node Reboot Required)")],
            [("gpu-fault", "reboot-node", [119, 154])],
        ),
        ([xid(154, details="GPU recovery action changed from 0x1 (GPU Reset Required) to 0x0 (None)")], []),
        ([xid(63), xid(92), xid(45)], []),
        ([xid(999)], [("unknown", "restart", [999])]),
        (["NVRM: Xid (PCI:...): 79, gone"], [("gpu-fault", "exclude-node", [79])]),
        ([f"NVRM: GPU {address(1)}.0: {BUS}"], [("gpu-fault", "exclude-node", [])]),
        (["nvidia-nvswitch1: SXid (PCI:0000:c1:00.0): 28006, Non-fatal, Link 4 crumbstore"], []),
        (["SXid (PCI:0000:c1:00.0): 24007, Fatal, Link 4 timeout"], [("link-fault", "reset-gpu", [24007])]),
        (["sh invoked oom-killer", "Out of memory: Killed process 7 (sh)"], [("out-of-memory", "fix-job", [])]),
        (["mlx5_core 0000:5e:00.0 ens1: Link down"], [("link-fault", "exclude-node", [])]),
        (["Linux version 6.8.0", "mlx5_core 0000:5e:00.0 ens1: Link down"], []),
        (["NVRM: API mismatch", "NVRM: RmInitAdapter failed!"], [("environment", "reboot-node", [])]),
        (["Buffer I/O error, dev loop3", "ACPI Error: No handler for Region"], []),
        (["critical medium error, dev nvme0n1, sector 8"], [("storage", "exclude-node", [])]),
    ],
)  # fmt: skip
def test_a_burst_is_one_incident_and_its_lines_decide(tmp_path, messages, expected):
    report = diagnose(tmp_path, a=dmesg(*((0, text) for text in messages)))
    assert (report.verdict, summed_up(report)) == ("faulty" if expected else "healthy", expected)


def test_a_storm_of_corrected_errors_is_not_called_healthy(tmp_path):
    corrected = (0, "pcieport 0000:00:01.0: PCIe Bus Error: severity=Correctable, type=Physical Layer")
    assert [diagnose(tmp_path, a=dmesg(*[corrected] * n)).verdict for n in (1, 5)] == ["healthy", "inconclusive"]


def test_a_job_log_with_the_stamps_of_dmesg_is_not_a_healthy_kernel_log(tmp_path):
    assert (
        diagnose(tmp_path, a="".join(f"[ {n}.000100] reading shard {n}\n" for n in range(9))).verdict == "inconclusive"
    )


def test_the_uptime_is_dated_by_an_audit_line(tmp_path):
    log = f"[  100.000000] audit: type=1400 audit({NOON:.3f}:7): apparmor\n[  160.000000] {xid(79)}\n"
    assert diagnose(tmp_path, a=log).findings[0].time == NOON + 60


def test_nodes_that_recur(tmp_path):
    log = journal("node-1", (0, xid(48)), (7200, xid(48))) + journal("node-2", (3600, xid(119)))
    report = diagnose(tmp_path, a=log)
    assert [finding.node for finding in report.findings] == ["node-1", "node-2"]
    assert (report.tally.nodes, report.tally.mean_seconds_between) == ({"node-1": 2}, 3600)


QUERY = """\
GPU 0000{address}.0
    Product Name                          : NVIDIA H100
    Clocks Event Reasons
        SW Power Cap                      : Active
        HW Slowdown                       : {brake}
            HW Power Brake Slowdown       : {brake}
    ECC Mode
        Pending                           : Enabled
    ECC Errors
        Volatile
            DRAM Uncorrectable            : {volatile}
        Aggregate
            DRAM Uncorrectable            : 7
    Remapped Rows
        Uncorrectable Error               : 2
        Pending                           : {pending}
        Remapping Failure Occurred        : {failed}
"""
XML = (
    '<gpu id="0000{address}.0"><clocks_throttle_reasons><clocks_throttle_reason_hw_power_brake_slowdown>{brake}'
    "</clocks_throttle_reason_hw_power_brake_slowdown></clocks_throttle_reasons><ecc_errors><volatile>"
    "<dram_uncorrectable>{volatile}</dram_uncorrectable></volatile><aggregate><dram_uncorrectable>7</dram_uncorrectable>"
    "</aggregate></ecc_errors><remapped_rows><remapped_row_pending>{pending}</remapped_row_pending>"
    "<remapped_row_failure>{failed}</remapped_row_failure></remapped_rows></gpu>"
)
TABLE = """\
Mon Mar  9 12:00:00 2026
+-----------------------------------------------------------------------------+
| NVIDIA-SMI 550.54.15    Driver Version: 550.54.15    CUDA Version: 12.4     |
| GPU  Name        Persistence-M| Bus-Id        Disp.A | Volatile Uncorr. ECC |
|===============================+======================+======================|
|   3  NVIDIA H100          On  | 00000000:48:00.0 Off |                 {:>4} |
|{:>4}   31C    P0    70W / 700W |      1MiB / 81559MiB |      0%      Default |
+-------------------------------+----------------------+----------------------+
"""


def smi(form, **second):
    sound = {"brake": "Not Active", "volatile": 0, "pending": "No", "failed": "No"}
    section = QUERY if form == "query" else XML
    gpus = [section.format(address=address(index), **sound | more) for index, more in enumerate([{}, second])]
    if form == "query":
        return "==============NVSMI LOG==============\n\nAttached GPUs                             : 2\n" + "".join(
            gpus
        )
    text = '<?xml version="1.0" ?><nvidia_smi_log>' + "".join(gpus) + "</nvidia_smi_log>"
    return text.replace("><", ">\n\t<") if form == "xml" else text


@pytest.mark.parametrize("form", ["query", "xml", "xml on one line"])
@pytest.mark.parametrize(
    ("state", "cause", "action"),
    [
        ({"brake": "Active"}, "throttling", "exclude-node"),
        ({"volatile": 2, "pending": "Yes"}, "gpu-fault", "reset-gpu"),
        ({"volatile": 2, "failed": "Yes"}, "gpu-fault", "exclude-node"),
    ],
)
def test_nvidia_smi_shows_what_is_wrong_now(tmp_path, form, state, cause, action):
    assert diagnose(tmp_path, a=smi(form)).verdict == "healthy"
    report = diagnose(tmp_path, a=smi(form, **state))
    assert blame(report) == [(cause, None, action)] and report.findings[0].summary.startswith("GPU 1 ")


def test_the_table_of_nvidia_smi(tmp_path):
    assert diagnose(tmp_path, a=TABLE.format(0, "N/A")).verdict == "healthy"
    assert diagnose(tmp_path, a=TABLE.format(0, "N/A") + "loading the data\n" * 5).verdict == "inconclusive"
    for table in TABLE.format(4, "N/A"), TABLE.format(0, "ERR!"):
        (finding,) = diagnose(tmp_path, a=table).findings
        assert (finding.cause, finding.gpus[0].index, finding.gpus[0].pci) == ("gpu-fault", 3, address(3))
    lost = "Unable to determine the device handle for GPU0000:68:00.0: Unknown Error\n"
    assert blame(diagnose(tmp_path, a=lost)) == [("gpu-fault", None, "exclude-node")]


def test_the_kernel_and_nvidia_smi_tell_of_one_incident(tmp_path):
    (finding,) = diagnose(tmp_path, a=dmesg((0, xid(48, 1))), b=smi("query", pending="Yes")).findings
    assert finding.summary == "GPU 1 had an uncorrectable memory error." and {name for name, _ in cited(finding)} == {
        *"ab"
    }


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("nvidia-uvm: uvm encountered global fatal error 0x60, requiring os reboot to recover.", "gpu-fault"),
        ("NVRM: Attempting to remove device 0000:68:00.0 with non-zero usage count!", "gpu-fault"),
        ("general protection fault, probably for non-canonical address 0xdead: 0000 [#1] SMP", "crash"),
        ("nvme nvme0: controller is down; will reset: CSTS=0xffffffff", "storage"),
    ],
)
def test_grave_lines_without_an_xid(tmp_path, line, cause):
    (finding,) = diagnose(tmp_path, a=journal("node-1", (0, line), (900, "Linux version 6.8.0"))).findings
    assert finding.cause == cause and ("then", "the node was rebooted") in finding.facts


@pytest.mark.parametrize(("degrees", "verdict"), [(71, "healthy"), (97, "faulty")])
def test_the_table_shows_a_hot_gpu(tmp_path, degrees, verdict):
    table = (
        "| NVIDIA-SMI 550.54     Driver Version: 550.54 |\n| GPU  Name | Bus-Id | Volatile Uncorr. ECC |\n"
        "|   0  NVIDIA H100 80GB HBM3   On  |   00000000:18:00.0 Off |      0 |\n"
        f"| N/A   {degrees}C    P0     190W /  700W |   70000MiB /  81559MiB |    100%      Default |\n"
    )
    assert diagnose(tmp_path, a=table).verdict == verdict
