"""Builds and installs the project as users do. pip must be able to reach an index, for hatchling and click."""

import email
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import venv
import zipfile
from pathlib import Path

import pytest
import torch

CHECKOUT = Path(__file__).parents[2]
LIBRARIES = {"samebits/fingerprints/libkernel.so", "samebits/pins/accumulation/libordered.so"}
PIP = [sys.executable, "-m", "pip", "--no-input"]
TRAINER = CHECKOUT / "src" / "samebits" / "demo" / "train.py"

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def run(*command, status=0, cwd=None, **variables):
    result = subprocess.run(command, cwd=cwd, env={**os.environ, **variables}, capture_output=True, text=True)
    assert result.returncode == status, result.stdout + result.stderr
    return result


class Environment:
    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.python, self.samebits = folder / "bin" / "python", folder / "bin" / "samebits"
        self.packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))

    def install(self, *what, **variables):
        return run(*PIP, "--python", self.python, "install", *what, **variables)

    def borrow_torch(self):
        """Python does not follow the .pth files in a folder that one names, so the editable samebits stays out."""
        (self.packages / "borrowed.pth").write_text(f"{Path(torch.__file__).parents[1]}\n")

    def smoke(self, *options):
        return run(self.python, Path(__file__).with_name("smoke.py"), *options).stdout


@pytest.fixture(scope="module")
def builder(tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("builder"))
    command = [*PIP, "--python", environment.python, "install", "--retries", "0", "--timeout", "20", "hatchling"]
    if subprocess.run(command, capture_output=True).returncode:
        pytest.skip("needs pip and a package index")
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    return environment


@pytest.fixture(scope="module")
def sdist(builder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    run(builder.python, "-m", "hatchling", "build", "--target", "sdist", "--directory", folder, cwd=CHECKOUT)
    return next(folder.glob("*.tar.gz"))


@pytest.fixture(scope="module")
def wheel(sdist, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(*PIP, "wheel", "--no-deps", "--no-cache-dir", "--wheel-dir", folder, sdist)
    return next(folder.glob("*.whl"))


def unpack(sdist, folder):
    run("tar", "-xzf", sdist, "--strip-components=1", "-C", folder)
    return folder


def metadata_of(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return email.message_from_bytes(archive.read(next(n for n in archive.namelist() if n.endswith("/METADATA"))))


def test_the_sdist_holds_no_built_file(sdist):
    with tarfile.open(sdist) as archive:
        names = [name.partition("/")[2] for name in archive.getnames()]
    assert {"LICENSE", "README.md", "hatch_build.py", "src/samebits.pth"} <= set(names)
    assert not [name for name in names if name.endswith((".so", ".pyc")) or ".samebits/" in name]


def test_the_wheel_holds_every_source_and_both_kernels(wheel):
    assert wheel.name.endswith(f"-py3-none-{sysconfig.get_platform().replace('-', '_')}.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    files = (path for path in (CHECKOUT / "src").rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    sources = {path.relative_to(CHECKOUT / "src").as_posix() for path in files}
    assert sorted(name for name in names if ".dist-info/" not in name) == sorted(sources | LIBRARIES)
    assert any(name.endswith(".dist-info/licenses/LICENSE") for name in names)
    needs = metadata_of(wheel).get_all("Requires-Dist")
    assert not [need for need in needs if "torch" in need and "extra ==" not in need]


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_the_demo_runs(request, sdist, source, tmp_path, tmp_path_factory):
    if source == "git":
        git = ["git", "-C", unpack(sdist, tmp_path_factory.mktemp("repository"))]
        run(*git, "init")
        run(*git, "add", ".")
        run(*git, "-c", "user.name=A", "-c", "user.email=a@example.com", "commit", "--no-gpg-sign", "-m", "All")
    environment = Environment(tmp_path)
    environment.install(f"git+{git[-1].as_uri()}" if source == "git" else request.getfixturevalue(source))
    environment.borrow_torch()
    assert environment.smoke() == "samebits works with torch\n"


def test_without_a_compiler_the_bits_are_the_same(sdist, tmp_path):
    environment = Environment(tmp_path / "environment")
    installing = environment.install("--verbose", "--no-cache-dir", sdist, PATH=str(tmp_path / "nothing"), CC="")
    assert "libkernel.so was left out (there is no compiler cc)" in installing.stdout + installing.stderr
    environment.borrow_torch()
    assert environment.smoke("--portable") == "samebits works with torch\n"
    for name, python in (("portable.rec", environment.python), ("native.rec", sys.executable)):
        job = ["run", "--pin", "seed-torch", "--record", name, "--", python, TRAINER]
        run(python, "-m", "samebits", *job, cwd=tmp_path)
    assert run(environment.samebits, "diff", "portable.rec", "native.rec", cwd=tmp_path).stdout.startswith("same")


def test_a_build_leaves_the_kernels_of_an_editable_install_alone(sdist, tmp_path, tmp_path_factory):
    checkout = unpack(sdist, tmp_path_factory.mktemp("checkout"))
    Environment(tmp_path / "environment").install("--no-deps", "--editable", checkout)
    run(*PIP, "wheel", "--no-deps", "--wheel-dir", tmp_path, checkout, CC="false")
    assert all((checkout / "src" / name).is_file() for name in LIBRARIES)
    with zipfile.ZipFile(next(tmp_path.glob("*-py3-none-any.whl"))) as archive:
        assert not LIBRARIES & set(archive.namelist())


def test_pipx_without_torch_checks_a_job_in_another_environment(builder, wheel, tmp_path):
    builder.install("pipx")
    places = {f"PIPX_{name}": str(tmp_path / name) for name in ("HOME", "BIN_DIR", "MAN_DIR")}
    run(builder.python, "-m", "pipx", "install", wheel, **places)
    samebits, python = tmp_path / "BIN_DIR" / "samebits", tmp_path / "HOME" / "venvs" / "samebits" / "bin" / "python"
    assert run(python, Path(__file__).with_name("smoke.py")).stdout == "samebits works without torch\n"
    assert "pipx inject samebits torch" in run(samebits, "demo", status=2).stderr

    job = Environment(tmp_path / "job")
    job.borrow_torch()
    run(job.python, "-c", "import samebits", status=1)
    (folder := tmp_path / "project").mkdir()
    shutil.copy(TRAINER, folder)
    report = json.loads(run(samebits, "check", "--json", "--", job.python, "train.py", status=1, cwd=folder).stdout)
    assert report["findings"][0]["cause"] == "rng-torch"
    assert report["findings"][0]["fix"]["proved"]


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="the oldest releases do not build for newer Pythons")
def test_the_oldest_dependencies_that_we_allow(wheel, tmp_path):
    needs = (need for need in metadata_of(wheel).get_all("Requires-Dist") if "extra ==" not in need)
    environment = Environment(tmp_path / "environment")
    environment.install(wheel, *(need.replace(">=", "==", 1) for need in needs))
    assert environment.smoke() == "samebits works without torch\n"
    environment.borrow_torch()
    (tmp_path / "k.py").write_text("import torch\ndef inputs(): return (torch.ones(3),)\ndef f(x): return x[7]\n")
    assert "IndexError" in run(environment.samebits, "kernel", "k.py:f", status=1, cwd=tmp_path).stdout
