"""A command that lacks a package says how to add it to the environment that samebits is in."""

import sys

import pytest
from command_line import samebits, write

from samebits.model.installing import install_command

HIDE_TORCH = """
from importlib.machinery import PathFinder
find_spec = PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest: None if name == "torch" else find_spec(name, *rest)
"""


@pytest.mark.parametrize("command", ["demo", "survey", "verify .", "export a b", "kernel a.py:f", "selftest"])
def test_a_command_that_needs_torch_says_how_to_get_it(tmp_path, command):
    write(tmp_path / "a.py", "")
    write(tmp_path / "hiding" / "sitecustomize.py", HIDE_TORCH)
    result = samebits(tmp_path, *command.split(), PYTHONPATH=str(tmp_path / "hiding"))
    assert result.returncode == (3 if command == "selftest" else 2)
    assert "".join(install_command("torch").split()) in "".join((result.stdout + result.stderr).split())


@pytest.mark.parametrize(
    ("file", "has_pip", "expected"),
    [
        ("pipx_metadata.json", True, "pipx inject 'my tool' torch"),
        ("uv-receipt.toml", False, "uv pip install --python '{}/bin/python' torch"),
        ("bin/pip", True, "pip install torch"),
        ("pyvenv.cfg", True, "'{}/bin/python' -m pip install torch"),
    ],
)
def test_the_advice_fits_the_installer(monkeypatch, tmp_path, file, has_pip, expected):
    prefix = tmp_path / "my tool"
    write(prefix / file, "").chmod(0o755)
    monkeypatch.setattr(sys, "prefix", str(prefix))
    monkeypatch.setattr(sys, "executable", str(prefix / "bin" / "python"))
    monkeypatch.setitem(sys.modules, "pip", pytest if has_pip else None)
    monkeypatch.setenv("PATH", str(prefix / "bin"))
    assert install_command("torch") == expected.format(prefix)
