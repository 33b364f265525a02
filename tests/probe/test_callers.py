"""Whose code an installed package is."""

import sys

import pytest

from samebits.intercept import callers


@pytest.mark.parametrize(
    ("entry", "package", "kind"),
    [
        ("trainer", "trainer", callers.USER),
        ("trainer", "zoo", callers.LIBRARY),
        ("_pytest", "_pytest", callers.LIBRARY),
    ],
)
def test_only_the_package_of_the_installed_command_is_the_users(tmp_path, monkeypatch, entry, package, kind):
    command = tmp_path / "command"
    command.write_text(f'import sys\nfrom {entry}.cli import main\nif __name__ == "__main__":\n    sys.exit(main())\n')
    monkeypatch.setattr(sys.modules["__main__"], "__file__", str(command), raising=False)
    assert callers.kinds[f"{tmp_path}/site-packages/{package}/loop.py"] == kind
