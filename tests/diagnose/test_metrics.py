import pytest
from incidents import blame, busy_node, diagnose, gpu_labels, saved_query, scrape, series

POD = {"pod": "dcgm-exporter-x1", "namespace": "monitoring", "exported_pod": "notebook-0", "exported_namespace": "team"}


def node_with(name, value, index=2, **labels):
    return [*busy_node(without=[(name, index)]), series(name, gpu_labels(index, **labels), value)]


def from_minute(first, value, before=0):
    return lambda minute: value if minute >= first else before


@pytest.mark.parametrize("form", [saved_query, lambda *every: scrape(*every, with_times=True)])
@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("XID_ERRORS", from_minute(30, 79), ("gpu-fault", "exclude-node")),
        ("XID_ERRORS", 79, None),  # it sticks, and the GPU works
        ("XID_ERRORS", from_minute(30, 45), None),
        ("ECC_DBE_VOL_TOTAL", from_minute(30, 1), ("gpu-fault", "reset-gpu")),
        ("ECC_DBE_VOL_TOTAL", 9223372036854775794, None),
        ("GPU_TEMP", 2147483632, None),
        ("GPU_TEMP", "NaN", None),
        ("GPU_TEMP", "+Inf", None),
        ("XID_ERROR", from_minute(30, 79), ("gpu-fault", "exclude-node")),  # as DCGM 4.6 names them
        ("ROW_REMAP_FAILED", 1, ("gpu-fault", "exclude-node")),
        ("ROW_REMAP_FAILURE", 1, ("gpu-fault", "exclude-node")),
        ("UNCORRECTABLE_REMAPPED_ROWS", 3, None),
        ("UNCORRECTABLE_REMAPPED_ROWS", from_minute(30, 4, 3), ("gpu-fault", "reset-gpu")),
        ("NVLINK_RECOVERY_ERROR_COUNT_TOTAL", from_minute(30, 1), ("link-fault", "reset-gpu")),
        ("CLOCK_THROTTLE_REASONS", 0x4, None),
        ("CLOCK_THROTTLE_REASONS", from_minute(30, 0x48), ("throttling", "exclude-node")),
        ("THERMAL_VIOLATION", lambda minute: minute * 10**9, ("throttling", "exclude-node")),
        ("SM_CLOCK", from_minute(30, 700, 1980), ("throttling", "exclude-node")),
        ("GPU_TEMP", 74, None),
    ],
)
def test_failing_and_throttled_gpus(tmp_path, form, name, value, expected):
    report = diagnose(tmp_path, a=form(*node_with(name, value)))
    assert [(f.cause, f.action) for f in report.findings] == [expected] * bool(expected)
    assert all(finding.summary.startswith("GPU 2 of node-1 ") for finding in report.findings)


def test_one_scrape(tmp_path):
    assert diagnose(tmp_path, a=scrape(*node_with("GPU_UTIL", 0, **POD))).verdict == "healthy"
    (finding,) = diagnose(tmp_path, a=scrape(*node_with("XID_ERRORS", 48)).replace("Hostname", "hostname")).findings
    assert (finding.node, finding.xids, finding.time, finding.locations[0].line) == ("node-1", (48,), None, 16)
    assert diagnose(tmp_path, a=scrape(*busy_node(without=[1]))).verdict == "inconclusive"
    assert diagnose(tmp_path, a=scrape(series("GPU_TEMP", gpu_labels(0), 30))).verdict == "inconclusive"


def test_a_lost_gpu_has_no_series(tmp_path):
    gone = series("GPU_UTIL", gpu_labels(2), from_minute(40, None, 98))
    (finding,) = diagnose(tmp_path, a=saved_query(*busy_node(without=[2]), gone)).findings
    assert (finding.cause, finding.summary) == ("gpu-fault", "GPU 2 of node-1 has gone from the metrics.")
    moved = series("GPU_UTIL", gpu_labels(2, pod="next"), from_minute(40, 98, None))
    assert diagnose(tmp_path, a=saved_query(*busy_node(without=[2]), gone, moved)).verdict == "healthy"


def test_a_gpu_that_departs_from_its_peers_without_a_failure_is_a_note(tmp_path):
    report = diagnose(tmp_path, a=saved_query(*node_with("PCIE_REPLAY_COUNTER", lambda minute: 10 * minute)))
    assert report.verdict == "healthy" and "GPU 2 of node-1 had 300 PCIe replays" in report.notes[0]


@pytest.mark.parametrize(
    ("labels", "holder"),
    [
        (POD, "pod team/notebook-0"),
        ({"pod": "notebook-0", "namespace": "team"}, "pod team/notebook-0"),
        ({"hpc_job": "4211"}, "job 4211"),
    ],
)
def test_idle_gpus_are_given_with_their_holder_and_the_hours_lost(tmp_path, labels, holder):
    idle = [series("GPU_UTIL", gpu_labels(index, **labels), from_minute(15, 0, 90)) for index in (0, 1)]
    report = diagnose(tmp_path, a=saved_query(*idle))
    assert blame(report) == [("idle", None, "reclaim")] and report.findings[0].gpu_hours == 1.5
    assert report.findings[0].summary == f"GPUs 0 and 1 of node-1 sat idle for up to 45 min, held by {holder}."


@pytest.mark.parametrize(
    ("labels", "value"),
    [
        ({}, 0),
        ({"pod": "dcgm-exporter-x1"}, 0),
        (POD, from_minute(26, 0, 90)),
        (POD, 1),
        (POD, lambda minute: 50 * (minute == 30)),
        (POD, lambda minute: None if 10 < minute < 50 else 0),
    ],
    ids=["free", "only the exporter", "34 minutes", "1%", "used once", "not measured"],
)
def test_what_is_not_idle(tmp_path, labels, value):
    assert diagnose(tmp_path, a=saved_query(series("GPU_UTIL", gpu_labels(0, **labels), value))).verdict == "healthy"


@pytest.mark.parametrize(("model", "profile", "hours"), [("H100", "3g.40gb", 0.5), ("A30", "2g.12gb", 0.58)])
def test_a_mig_instance_is_idle_by_its_engine(tmp_path, model, profile, hours):
    labels = {"GPU_I_PROFILE": profile, "modelName": f"NVIDIA {model}"}
    parts = [gpu_labels(0, GPU_I_ID=str(n), pod=f"pod-{n}", **labels) for n in (1, 2)]
    every = [
        series("DCGM_FI_PROF_GR_ENGINE_ACTIVE", part, use, 70) for part, use in zip(parts, (0.001, 0.5), strict=True)
    ]
    (finding,) = diagnose(tmp_path, a=saved_query(*every)).findings
    assert (dict(finding.facts)["holder"], finding.gpu_hours) == ("pod pod-1", hours)


@pytest.mark.parametrize(
    ("name", "value", "labels", "expected"),
    [
        ("DCGM_EXP_XID_ERRORS_COUNT", from_minute(30, 1), {"xid": "79"}, [("gpu-fault", None, "exclude-node")]),
        ("DCGM_EXP_XID_ERRORS_COUNT", 0, {"xid": "79"}, []),
        ("DCGM_EXP_GPU_HEALTH_STATUS", 20, {}, [("gpu-fault", None, "reset-gpu")]),
        ("DCGM_EXP_GPU_HEALTH_STATUS", 0, {}, []),
    ],
)
def test_the_exporters_own_metrics(tmp_path, name, value, labels, expected):
    assert blame(diagnose(tmp_path, a=saved_query(*node_with(name, value, **labels)))) == expected


def test_a_health_check_that_passes_again_is_told_with_its_time(tmp_path):
    def check(code, value):
        return series("DCGM_EXP_GPU_HEALTH_STATUS", gpu_labels(2, health_watch="MEM", health_error_code=code), value)

    failing = check("DCGM_FR_VOLATILE_DBE_DETECTED", lambda minute: 20 if 10 <= minute < 20 else None)
    passing = check("DCGM_FR_OK", lambda minute: None if 10 <= minute < 20 else 0)
    (finding,) = diagnose(tmp_path, a=saved_query(*busy_node(), failing, passing)).findings
    assert "failed DCGM's health check" in finding.summary and finding.time == failing["values"][0][0]


def test_a_gpu_whose_engine_is_busy_is_not_idle(tmp_path):
    engine = series("DCGM_FI_PROF_GR_ENGINE_ACTIVE", gpu_labels(2, **POD), 0.9)
    assert diagnose(tmp_path, a=saved_query(*node_with("GPU_UTIL", 0, **POD), engine)).verdict == "healthy"


def test_a_gpu_may_leave_a_query_of_held_ones_with_its_pod(tmp_path):
    ended = series("GPU_UTIL", gpu_labels(0, pod="short"), lambda minute: 90 if minute < 30 else None)
    for other, verdict in (("long", "inconclusive"), ("short", "faulty")):
        going_on = series("GPU_UTIL", gpu_labels(1, pod=other), 90)
        assert diagnose(tmp_path, a=saved_query(ended, going_on)).verdict == verdict
