"""The user's files, through the real program. Most of these commands need no torch, and so run once."""

import functools
import http.server
import json
import os
import shutil
import signal
import sys
import tarfile
import threading

import psutil
import pytest
from command_line import LOOP, check, samebits, snapshot, start_check, wait_until, write

from samebits.runs import seccomp

needs_seccomp = pytest.mark.skipif(not seccomp.is_supported(), reason="needs Linux 5.5")
both_guards = pytest.mark.parametrize("use_seccomp", ["1", "0"], ids=["keeper", "probe"])


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "mes données"
    for name in ("best.pt", "log.txt", "old/1.pt", "old/2.pt", "../outside.txt"):
        write(folder / name, f"original {name}")
    return folder


@both_guards
def test_a_training_script_leaves_no_trace_and_sees_no_earlier_run(project, use_seccomp):
    script = """
        import os, pathlib, pickle, shutil, socket, sqlite3, sys
        assert pickle.loads(pickle.dumps(os.listdir)) is os.listdir
        assert sorted(map(str, pathlib.Path().rglob("*.pt"))) == ["best.pt", "old/1.pt", "old/2.pt"]
        assert open("log.txt").read() == "original log.txt" and os.listdir(sys.argv[1]) == []
        train(2)
        torch.save(weight, "best.pt")
        torch.save(weight, sys.argv[1] + "/out.pt")
        print("a line", file=open("log.txt", "a"))
        shutil.rmtree("old")
        os.makedirs("new/deep")
        pathlib.Path("new/deep/tmp").write_text("written")
        os.replace("new/deep/tmp", "../outside.txt")
        sqlite3.connect("runs.db").execute("create table runs (loss)")
        socket.socket(socket.AF_UNIX).bind("new/listener")
        train(1000)
    """
    write(project / "train.py", LOOP, script)
    before = snapshot(project.parent)
    report = check(project, sys.executable, "train.py", "{out}", SAMEBITS_SECCOMP=use_seccomp)
    assert (report["verdict"], report["steps"]) == ("same", 20)
    assert snapshot(project.parent) == before
    for run in ("run-1", "run-2"):
        assert (project / report["folder"] / run / "written/log.txt").read_text() == "original log.txta line\n"
        assert (project / report["folder"] / run / "out/out.pt").exists()
    assert any("only Python's writes" in note for note in report["notes"]) == (use_seccomp == "0")


@needs_seccomp
def test_a_shell_scripts_writes_are_undone(project):
    before = snapshot(project.parent)
    script = """set -e; echo x > best.pt; echo x | tee -a log.txt; sed -i s/o/0/ ../outside.txt; mv old older
        touch older/1.pt; chmod 400 older/2.pt; cp -r older copy; ln -s copy latest; truncate -s 0 older/1.pt
        rm -r older; echo done > /dev/stderr"""
    assert check(project, "sh", "-c", script)["findings"][0]["output"][-1] == "done"
    assert snapshot(project.parent) == before


@needs_seccomp
def test_a_job_cannot_delete_the_originals(project):
    before = snapshot(project)
    check(project, "sh", "-c", "echo x > best.pt; rm -rf ./* .samebits/checks .samebits/journal; mv .samebits gone")
    assert snapshot(project) == before


def test_kept_paths_and_caches_are_not_undone(project):
    script = "import os; [(os.makedirs(p), open(p + '/file', 'w')) for p in ('data', 'hf/hub', 'hf/mine')]"
    check(project, sys.executable, "-c", script, options=["--keep", "data"], HF_HOME=str(project / "hf"))
    assert [(project / name / "file").exists() for name in ("data", "hf/hub", "hf/mine")] == [True, True, False]


@pytest.mark.parametrize(("folder", "new_files_stay"), [("scratch", False), ("triton-cache", True)])
def test_the_users_own_file_in_a_cache_comes_back(project, folder, new_files_stay):
    write(project / folder / "best.pt", "original")
    script = f"import os; open('{folder}/new', 'w'); os.remove('{folder}/best.pt'); open('{folder}/best.pt', 'w')"
    check(project, sys.executable, "-c", script, TRITON_CACHE_DIR=str(project / folder))
    assert (project / folder / "best.pt").read_text() == "original"
    assert (project / folder / "new").exists() == new_files_stay


@needs_seccomp
def test_a_write_through_another_name_is_still_the_runs_own(project):
    before = snapshot(project)
    settled = "until grep -q 'left.*best.pt.*[0-9]]' .samebits/journal/log.jsonl; do sleep 0.02; done"
    report = check(project, "sh", "-c", f"echo 1 > last.pt; ln -f last.pt best.pt; {settled}; echo 22 > last.pt")
    assert (snapshot(project), report["notes"]) == (before, [])


@pytest.fixture
def server(tmp_path):
    write(tmp_path / "site/words.txt", "the quick brown fox jumps over the lazy dog")
    with tarfile.open(tmp_path / "site/set.tar", "w") as archive:
        archive.add(tmp_path / "site/words.txt", "set/part.txt")
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    handler = functools.partial(Handler, directory=tmp_path / "site")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as running:
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}", requests
        running.shutdown()


@pytest.mark.parametrize(
    "use_seccomp", [pytest.param("1", id="keeper", marks=pytest.mark.slow), pytest.param("0", id="probe")]
)
def test_downloads_happen_once_and_nothing_else_stays(project, server, use_seccomp):
    url, requests = server
    script = f"""
        import os, tarfile, urllib.request
        assert not os.path.exists("split.txt")
        if not os.path.exists("data"):
            os.mkdir("data")
            urllib.request.urlretrieve("{url}/set.tar", "data/partial")
            os.rename("data/partial", "data/set.tar")
            tarfile.open("data/set.tar").extractall("data")
            with open("data/words.txt", "w") as file:
                file.write(urllib.request.urlopen("{url}/words.txt").read().decode())
        open("split.txt", "w").write(open("data/set/part.txt").read() + open("data/words.txt").read())
        train(2)
    """
    write(project / "train.py", LOOP, script)
    report = check(project, SAMEBITS_SECCOMP=use_seccomp, no_proxy="127.0.0.1")
    assert report["verdict"] == "same"
    assert requests == ["/set.tar", "/words.txt"]
    assert "Downloads were left in place" in report["notes"][0]


@needs_seccomp
@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_a_shell_scripts_download_stays(project, server):
    script = f"curl -sO {server[0]}/set.tar && tar xf set.tar && tar cf mine.tar set.tar && gzip log.txt"
    check(project, "sh", "-c", script, no_proxy="*")
    assert sorted(os.listdir(project)) == [".samebits", "best.pt", "log.txt", "old", "set", "set.tar"]


def test_trackers_are_offline(project):
    write(project / "wandb/__init__.py", "def init(mode=None): return mode")
    script = "import os, wandb; print(os.environ['WANDB_MODE'], wandb.init(mode='online'))"
    report = check(project, sys.executable, "-c", script, WANDB_MODE="online")
    assert report["findings"][0]["output"] == ["offline offline"]


WAITING = """
    import os, subprocess, sys, time
    subprocess.run("setsid sleep 600 &", shell=True)
    for name in ("best.pt", "old/1.pt", "ready"):
        with open(name, "w") as file:
            file.write("run")
    while not os.path.exists("go"):
        time.sleep(0.02)
"""


def start_waiting(project):
    write(project / "wait.py", WAITING)
    before = snapshot(project)
    host = start_check(project, sys.executable, "wait.py")
    wait_until((project / "ready").exists)
    return host, psutil.Process(host.pid).children(recursive=True), before


def have_ended(processes):
    def has_ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(has_ended, processes))


def wait_until_settled(project, name):
    log = project / ".samebits/journal/log.jsonl"
    wait_until(lambda: any('"left"' in line and name in line for line in log.read_text().splitlines()))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_no_process_and_no_change(project, number):
    host, job, before = start_waiting(project)
    assert len(job) == 3
    host.send_signal(number)
    report = json.loads(host.communicate()[0])
    assert (host.returncode, report["findings"][0]["cause"]) == (3, "cancelled")
    assert have_ended(job)
    assert snapshot(project) == before


@needs_seccomp
@pytest.mark.parametrize("whole_tree", [False, True])
def test_after_a_kill_the_next_start_puts_files_back_but_keeps_a_later_edit(project, whole_tree):
    host, job, before = start_waiting(project)
    wait_until_settled(project, "1.pt")
    for process in job if whole_tree else []:
        process.suspend()  # else the keeper would notice the host's end
    host.kill()
    for process in job if whole_tree else []:
        process.kill()
    wait_until(lambda: have_ended(job))
    host.communicate()
    (project / "old/1.pt").write_text("edited since")
    next_start = ["clean"] if whole_tree else ["check", "--quiet", "--", "true"]
    message = samebits(project, *next_start).stderr
    assert "Put back: best.pt" in message
    assert "old/1.pt was changed by someone else" in message
    assert (project / "old/1.pt").read_text() == "edited since"
    assert [path.read_text() for path in project.glob(".samebits/originals/*/old/1.pt")] == ["original old/1.pt"]
    after = snapshot(project)
    assert {path for path in before | after if before.get(path) != after.get(path)} == {project / "old/1.pt"}


@needs_seccomp
def test_changes_by_others_during_a_run_are_kept(project):
    host, _, _ = start_waiting(project)
    wait_until_settled(project, "best.pt")
    for name in ("best.pt", "log.txt", "notes.txt"):
        (project / name).write_text("theirs")
    host.send_signal(signal.SIGINT)
    report = json.loads(host.communicate()[0])
    assert {(project / name).read_text() for name in ("best.pt", "log.txt", "notes.txt")} == {"theirs"}
    assert (project / "old/1.pt").read_text() == "original old/1.pt"
    assert (project / report["notes"][0].split("original is ")[1][:-1]).read_text() == "original best.pt"


def test_a_second_check_in_the_same_folder_is_refused(project):
    host, _, before = start_waiting(project)
    for options in ([], ["--store", project.parent / "other"]):
        second = samebits(project, "check", *options, "--", "true")
        assert (second.returncode, "already running" in second.stderr) == (2, True)
    host.terminate()
    host.communicate()
    assert snapshot(project) == before


def test_the_store_keeps_within_its_limit(project):
    script = "import sys; [open(name, 'w').write('x' * 300_000) for name in sys.argv[1:]]"
    for _ in range(3):
        report = check(project, sys.executable, "-c", script, "big", "{out}/big", options=["--store-limit", "400K"])
    assert os.listdir(project / ".samebits/checks") == ["3"]
    assert sum(path.stat().st_size for path in (project / ".samebits/checks").rglob("*") if path.is_file()) < 400 << 10
    assert any("store" in note for note in report["notes"])
