"""The pytest plugin. Every pytest run in the environment imports this, so all else waits until it is used."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from .baselines.fixture import Baselines


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("samebits").addoption(
        "--samebits-update",
        action="store_true",
        help="store this platform's baselines from the tests that pass, instead of comparing with them",
    )
    parser.addini(
        "samebits_unknown_platform",
        "what a test does whose baselines are all for other platforms: fail (the default) or skip",
        default="fail",
    )


def pytest_configure(config: pytest.Config) -> None:
    if (choice := config.getini("samebits_unknown_platform")) not in ("fail", "skip"):
        raise pytest.UsageError(f"samebits_unknown_platform must be fail or skip, not {choice!r}")
    if config.getoption("samebits_update"):
        from .baselines.updating import Updater

        config.pluginmanager.register(Updater(), "samebits-update")


@pytest.fixture
def samebits_baseline(request: pytest.FixtureRequest) -> Iterator[Baselines]:
    """Compares bits with those stored for this platform: `.check(value)`, or `with .training(model):`.

    `pytest --samebits-update` stores them.
    """
    __tracebackhide__ = True
    from .baselines.fixture import Baselines

    item, config = request.node, request.config
    updater = config.pluginmanager.get_plugin("samebits-update")
    # The node's id depends on the root directory, and xdist may add to it.
    test = "::".join(node.name for node in item.listchain() if isinstance(node, pytest.Class | pytest.Item))
    baselines = Baselines(
        item.path,
        test,
        base=config.invocation_params.dir,
        updates=updater is not None,
        skips_unknown=config.getini("samebits_unknown_platform") == "skip",
    )
    yield baselines
    if updater is not None:
        updater.finish(item, baselines)
