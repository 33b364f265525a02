"""Real ranks fail, and the job must end with the bits that it would have had."""

import json

import pytest
from command_line import TORCHRUN, samebits
from watched import INVARIANT, OWN_SAVES, RESTORE, WRAP, line_with, undisturbed, watch, write_job

GAVE_UP = 86
WAITED = "if step % 5 == 0:\n    checkpoints.save(step)\n    checkpoints.wait()"


def test_a_healthy_job_keeps_its_bits_and_leaves_only_a_report(tmp_path, ranks):
    write_job(tmp_path)
    watched = watch(tmp_path, ranks(3))
    assert (watched.status, watched.report["verdict"], watched.report["steps"]) == (0, "healthy", 20)
    assert watched.final == undisturbed(tmp_path, ranks(3))
    assert ["watched", "3 ranks, replicas compared at each step"] in watched.report["facts"]
    assert not list(tmp_path.glob(".samebits/watch/*"))
    assert json.loads(samebits(tmp_path, "report", "--json").stdout) == watched.report


def test_each_fault_is_blamed_and_the_record_is_that_of_an_undisturbed_job(tmp_path, ranks):
    before = """
    if (step, rank) == (8, 2) and once("error"):
        raise ValueError("a bad batch")
    """
    write_job(tmp_path, before=before, save=WAITED)
    drills = ["--inject", "kill,rank=1,step=13", "--inject", "flip,rank=0,step=18"]
    watched = watch(tmp_path, ranks(3), "--record", "job.rec", *drills)
    assert watched.blame == [("user-code", [2], 8), ("killed", [1], 13), ("corruption", [0], 18)]
    assert watched.proofs == [f"steps {first} to {first + 1} were replayed and matched" for first in (6, 11, 16)]
    assert watched.findings[0]["locations"][0]["line"] == line_with(tmp_path, "a bad batch")
    assert all(finding["action"] == "restart" and finding["lost"] > 0 for finding in watched.findings)
    assert (watched.status, watched.report["launches"], watched.final) == (0, 4, undisturbed(tmp_path, ranks(3)))
    spans = watched.report["pictures"]["spans"]
    steps = {kind: [span["steps"] for span in spans if span["kind"] == kind] for kind in ("replaying", "saving")}
    assert steps == {"replaying": [[6, 7], [11, 12], [16, 17]], "saving": [[step, step] for step in (5, 10, 15, 20)]}
    stretches = [span for span in spans if span["kind"] != "saving"]
    assert [span["kind"] for span in stretches].count("starting") == 4 and stretches[-1]["steps"] == [18, 20]
    assert sorted(times := [time for span in stretches for time in (span["start"], span["end"])]) == times
    lost = sum(finding["lost"] for finding in watched.findings)
    assert 0 < watched.report["job"]["productive"] < 1 - lost / watched.report["job"]["seconds"]
    (tmp_path / "checkpoints").rename(tmp_path / "first")
    samebits(tmp_path, "run", "--record", "plain.rec", "--", *ranks(3))
    compared = samebits(tmp_path, "diff", "plain.rec", "job.rec")
    assert compared.returncode == 0 and "in steps 1 to 20" in compared.stdout


@pytest.mark.slow
def test_the_kernel_log_and_a_sites_signatures_explain_incidents(tmp_path, ranks):
    before = """
    if step == 3 and once("gpu"):
        with open("kern.log", "a") as log:
            print(time.strftime("%b %d %H:%M:%S"), "n1 kernel: NVRM: Xid (PCI:0000:3b:00): 119, Timeout", file=log)
        raise RuntimeError("CUDA error: unspecified launch failure")
    if step == 8 and once("site"):
        raise RuntimeError("the vault has closed")
    """
    write_job(tmp_path, before=before, save=WAITED)
    (tmp_path / "kern.log").write_text("2020-01-01T00:00:00 n1 kernel: NVRM: Xid (PCI:0000:3b:00): 79, gone\n")
    (tmp_path / "site.toml").write_text("[[signature]]\nname = 'vault'\npattern = 'vault has'\ncause = 'storage'")
    watched = watch(tmp_path, ranks(1), "--kernel-log=kern.log", "--signatures=site.toml")
    assert watched.blame == [("gpu-fault", [0], 3), ("storage", [0], 8)]
    assert watched.findings[0]["xids"] == [119] and watched.status == 0


@pytest.mark.slow
def test_faults_during_a_save_and_during_the_recovery(tmp_path, ranks):
    write_job(tmp_path, save=WAITED)
    drills = ["--inject", "kill,rank=2,step=10,during=save", "--inject", "kill,rank=0,during=restore"]
    watched = watch(tmp_path, ranks(3), *drills)
    assert [blame[:2] for blame in watched.blame] == [("killed", [2]), ("killed", [0])]
    assert watched.proofs == ["steps 6 to 10 were replayed and matched"] * 2
    assert watched.final == undisturbed(tmp_path, ranks(3))


@pytest.mark.slow
def test_it_restarts_from_shared_memory(tmp_path, ranks):
    setup = WRAP + RESTORE.format(options="memory=True")
    write_job(tmp_path, setup=setup, save="checkpoints.snapshot(step)\ncheckpoints.wait()")
    watched = watch(tmp_path, ranks(2), "--inject", "kill,rank=1,step=9", SAMEBITS_MEMORY=str(tmp_path))
    assert ["resumed", "after step 8 from shared memory"] in watched.findings[0]["facts"]
    assert watched.findings[0]["replayed"]["matched"] is None and "nothing to compare" in watched.proofs[0]


def test_a_bug_that_repeats_is_given_up_on(tmp_path, ranks):
    write_job(tmp_path, before="if step == 7:\n    [][0]", save=WAITED)
    watched = watch(tmp_path, ranks(1))
    assert (watched.status, watched.blame) == (GAVE_UP, [("user-code", [0], 7)] * 3)
    assert [finding["action"] for finding in watched.findings] == ["restart", "restart", "fix-job"]
    assert "3 times at step 7" in watched.report["summary"]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("ctypes.string_at(0)", "crash"),
        pytest.param("os._exit(3)", "crash", marks=pytest.mark.slow),
        ("sys.exit(0)", "user-code"),
        pytest.param("torch.empty(1 << 50)", "out-of-memory", marks=pytest.mark.slow),
    ],
)
def test_the_first_rank_to_fail_is_named_and_not_the_first_to_complain(tmp_path, ranks, fault, cause):
    write_job(tmp_path, before=f"if (step, rank) == (4, 1):\n    {fault}")
    watched = watch(tmp_path, ranks(3), "--max-restarts", 0)
    assert (watched.status, watched.blame) == (1, [(cause, [1], 4)])


def test_a_resume_that_is_not_exact_is_told(tmp_path, ranks):
    setup = WRAP + "del state['schedule']\n" + RESTORE.format(options="") + "schedule.gamma = 0.5 if done else 0.99"
    write_job(tmp_path, setup=setup, save=WAITED)
    watched = watch(tmp_path, ranks(1), "--inject", "kill,step=9")
    assert watched.proofs == ["step 6 was replayed and matched, but step 7 did not match"]
    assert "did not match" in watched.report["summary"] and "--guarantee resume" in watched.findings[0]["advice"]


@pytest.mark.slow
def test_a_job_without_checkpoints_that_has_exited_0_is_redone(tmp_path, ranks):
    before = "if (step, rank) == (20, 1) and once():\n    flip(net[0].weight)"
    write_job(tmp_path, setup=WRAP + "done = 0", before=before, save="", end="")
    watched = watch(tmp_path, ranks(3))
    assert (watched.blame, watched.proofs) == ([("corruption", [1], 20)], ["steps 1 to 19 were replayed and matched"])
    assert watched.final == undisturbed(tmp_path, ranks(3))


@pytest.mark.parametrize(("rank", "step"), [(0, 10), (2, 20)])
@pytest.mark.slow
def test_a_bit_that_flips_between_a_step_and_its_save_costs_no_sound_checkpoint(tmp_path, ranks, rank, step):
    after = f"if (step, rank) == {step, rank} and once():\n    flip(net[0].weight)"
    write_job(tmp_path, setup=WRAP + RESTORE.format(options="keep=1"), after=after, save=WAITED)
    watched = watch(tmp_path, ranks(3))
    assert watched.blame == [("corruption", [rank], step + 1)]
    assert ["resumed", f"after step {step - 5}"] in watched.findings[0]["facts"]
    assert watched.final == undisturbed(tmp_path, ranks(3))


@pytest.mark.parametrize(("size", "rank"), [(3, 0), (2, 1), (3, 2)])
@pytest.mark.slow
def test_a_bit_that_flips_in_the_first_step_is_told_from_replicas_that_never_agreed(tmp_path, ranks, size, rank):
    write_job(tmp_path, save=WAITED)
    watched = watch(tmp_path, ranks(size), "--inject", f"flip,rank={rank},step=1")
    assert watched.blame == [("corruption", [rank] if size > 2 else None, 0)]
    assert (watched.status, watched.final) == (0, undisturbed(tmp_path, ranks(size)))


@pytest.mark.slow
def test_replicas_that_never_agree_get_one_second_try(tmp_path, ranks):
    write_job(tmp_path, before="if (step, rank) == (1, 0):\n    flip(net[0].weight)", save=WAITED)
    watched = watch(tmp_path, ranks(3))
    assert (watched.status, watched.blame) == (0, [("collective", [0], 0)] * 2)


def test_a_scripts_own_checkpoint_is_not_overwritten_with_corrupted_state(tmp_path, ranks):
    write_job(tmp_path, OWN_SAVES, before="if (step, rank) == (10, 1) and once():\n    flip(net[0].weight)")
    watched = watch(tmp_path, ranks(2))
    assert (watched.blame, watched.proofs) == ([("corruption", None, 10)], ["steps 6 to 9 were replayed and matched"])
    assert watched.final == undisturbed(tmp_path, ranks(2))


def test_a_scripts_own_file_that_was_cut_short_is_set_aside(tmp_path, ranks):
    before = """
    class Fatal:
        def __reduce__(self):
            os.kill(os.getpid(), signal.SIGKILL)
    if step == 8 and once():
        torch.save(Fatal(), "last.pt")
    """
    write_job(tmp_path, OWN_SAVES, before=before)
    watched = watch(tmp_path, ranks(1))
    assert (watched.status, watched.proofs) == (0, ["steps 1 to 7 were replayed and matched"])
    assert len(list(tmp_path.glob(".samebits/set-aside/*/last.pt"))) == 1


@pytest.mark.slow
def test_a_resume_from_corrupted_state_that_was_saved_unseen_is_refused(tmp_path, ranks):
    unseen = {name: text.replace("torch.save", "torch.serialization.save") for name, text in OWN_SAVES.items()}
    before = """
    if step == 19 and rank == 1 and once():
        flip(net[0].weight)
    if step == 19:  # so that the job reaches its save before it is halted
        os.kill(int(open("host").read()), signal.SIGSTOP)
    """
    write_job(tmp_path, unseen, before=before, steps=22, end="os.kill(int(open('host').read()), signal.SIGCONT)")
    watched = watch(tmp_path, ranks(2), prefix=["sh", "-c", 'echo $$ > host; exec "$@"', "sh"])
    assert watched.status == GAVE_UP and "not to be trusted" in watched.findings[1]["summary"]


def test_a_failed_audit_goes_back_to_the_last_one_that_passed(tmp_path, ranks):
    before = """
    if step == 10 and rank == 1 and once():
        net[0].weight.register_hook(lambda gradient: gradient * 1.001)
    """
    write_job(tmp_path, INVARIANT, before=before, save=WAITED)
    watched = watch(tmp_path, ranks(3))
    assert (watched.blame, watched.proofs) == ([("corruption", [1], 16)], ["steps 6 to 8 were replayed and matched"])
    assert [path.name for path in tmp_path.glob(".samebits/set-aside/*/*")] == ["step-00000015"]
    assert watched.final == undisturbed(tmp_path, ranks(1))


def test_a_program_that_lets_its_replicas_part_is_reported_and_left_running(tmp_path, ranks):
    write_job(tmp_path, before="if (step, rank) == (7, 0):\n    optimizer.param_groups[0]['lr'] /= 2", save=WAITED)
    watched = watch(tmp_path, ranks(3), "--inject", "kill,rank=1,step=13")
    assert (watched.status, watched.blame) == (0, [("collective", [0], 7), ("killed", [1], 13)])
    assert watched.proofs[1] == "steps 11 to 12 were replayed and matched"


@pytest.mark.parametrize(
    ("condition", "cause", "proof"),
    [("True", "user-code", "steps 6 to 8 were replayed and matched"), ("once()", "corruption", "step 8 did not match")],
)
@pytest.mark.slow
def test_a_replay_tells_the_data_from_the_hardware(tmp_path, ranks, condition, cause, proof):
    passes = f"(loss_of(torch.randn(16, 8)) * (torch.nan if (step, rank) == (8, 1) and {condition} else 1)).backward()"
    write_job(tmp_path, passes=passes, save=WAITED)
    watched = watch(tmp_path, ranks(2), "--replay")
    assert (watched.status, watched.blame) == (0, [(cause, [1], 8)]) and watched.proofs[0].endswith(proof)


@pytest.mark.slow
def test_under_torchrun_a_device_that_keeps_failing_is_left_out_and_the_bits_stay(tmp_path, ranks):
    write_job(tmp_path, INVARIANT, save=WAITED)
    drills = ["--inject", "flip,rank=1,step=8", "--inject", "flip,rank=1,step=13"]
    watched = watch(tmp_path, [*TORCHRUN, "--nproc-per-node", 3, "train.py"], *drills)
    assert watched.blame == [("corruption", [1], 8), ("corruption", [1], 13)]
    assert [finding["action"] for finding in watched.findings] == ["restart", "exclude-node"]
    assert watched.proofs[1] == "steps 11 to 12 were replayed and matched"
    assert dict(watched.report["facts"])["watched"].startswith("2 ranks")
    assert watched.final == undisturbed(tmp_path, ranks(1))


def test_a_hang_names_the_rank_that_the_others_wait_for_with_every_stack(tmp_path, ranks):
    write_job(tmp_path, before="if (step, rank) == (7, 2) and once():\n    time.sleep(1000)", save=WAITED)
    watched = watch(tmp_path, ranks(3), "--hang-timeout", 3)
    (hang,) = watched.findings
    assert (watched.status, watched.blame) == (0, [("hang", [2], 7)])
    assert hang["locations"][0]["line"] == line_with(tmp_path, "sleep(1000)")
    assert [(stack["ranks"], stack["state"]) for stack in hang["stacks"]] == [
        ([2], "in its own code"),
        ([0, 1], "waiting"),
    ]


@pytest.mark.slow
def test_an_evaluation_that_outlasts_the_timeout_is_no_hang(tmp_path, ranks):
    after = """
    if step == 7:
        began, slow = time.monotonic(), nn.Sequential(*(nn.Linear(256, 256) for _ in range(4)))
        while rank == 0 and time.monotonic() - began < 5:
            with torch.no_grad():
                slow(torch.ones(64, 256))
            time.sleep(0.001)
        dist.barrier()
    """
    write_job(tmp_path, after=after)
    assert watch(tmp_path, ranks(2), "--hang-timeout", 3).report["verdict"] == "healthy"


@pytest.mark.parametrize(
    ("fault", "evidence"),
    [
        ("os.kill(os.getpid(), signal.SIGSTOP)", "SIGSTOP"),
        ("dist.barrier()", "rank 1 in barrier"),
    ],
)
@pytest.mark.slow
def test_proof_of_a_hang_does_not_wait_for_the_timeout(tmp_path, ranks, fault, evidence):
    write_job(tmp_path, before=f"if (step, rank) == (7, 1) and once():\n    {fault}", save=WAITED)
    watched = watch(tmp_path, ranks(3))
    (hang,) = watched.findings
    assert (watched.status, watched.blame) == (0, [("hang", [1], 7)]) and evidence in dict(hang["facts"])["evidence"]
    assert any(frame.startswith(f"train.py:{line_with(tmp_path, fault)} ") for frame in hang["stacks"][0]["frames"])


@pytest.mark.slow
def test_a_slow_rank_is_reported_and_not_restarted(tmp_path, ranks):
    write_job(tmp_path, steps=150, before="time.sleep(0.02)", save="")
    watched = watch(tmp_path, ranks(2), "--inject", "slow,rank=1,step=2,by=40%")
    assert (watched.report["launches"], [blame[:2] for blame in watched.blame]) == (1, [("straggler", [1])])
