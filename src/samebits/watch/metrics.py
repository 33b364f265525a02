"""Offers the state of the job to Prometheus."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, get_args

from ..diagnose.catalogue import Cause
from ..model.errors import UsageError
from ..model.installing import install_command
from .launchers import split_address
from .ledger import Ledger
from .summary import productive_share


@dataclass(eq=False)
class Gauges:
    """What the loop keeps up to date for another thread to read."""

    ledger: Ledger | None = None
    step: int = 0
    ranks: int = 0
    stepped: float = 0.0  # in seconds since 1970
    step_seconds: float = 0.0
    is_suspected: bool = False

    def collect(self) -> Iterator[Any]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        if (ledger := self.ledger) is None:
            return
        for name, text, value in (
            ("step", "The last step that all ranks have made.", self.step),
            ("ranks", "Ranks that are running.", self.ranks),
            ("last_step_timestamp_seconds", "When that step ended.", self.stepped),
            ("step_seconds", "How long it took.", self.step_seconds),
            ("hang_suspected", "1 while a hang is suspected.", self.is_suspected),
            ("productive_ratio", "The share of the time that went into steps.", productive_share(ledger, time.time())),
        ):
            yield GaugeMetricFamily(f"samebits_{name}", text, float(value or 0))
        findings = [incident.finding for incident in list(ledger.incidents)]
        yield CounterMetricFamily("samebits_restarts", "Starts after the first.", max(ledger.attempts - 1, 0))
        yield CounterMetricFamily("samebits_lost_seconds", "To incidents.", sum(f.lost or 0 for f in findings))
        mismatches = {
            finding.replayed for finding in findings if finding.replayed and finding.replayed.matched is False
        }
        yield CounterMetricFamily("samebits_replay_mismatches", "Replays that gave other bits.", len(mismatches))
        incidents = CounterMetricFamily("samebits_incidents", "By cause.", labels=["cause"])
        causes = Counter(dict.fromkeys(get_args(Cause), 0))  # increase() misses the first of a series that begins at 1
        causes.update(finding.cause for finding in findings)
        for cause, number in causes.items():
            incidents.add_metric([cause], number)
        yield incidents


def serve(address: str, gauges: Gauges) -> str:
    """Returns the URL. A bare port is on localhost."""
    host, port = ("127.0.0.1", int(address)) if address.isdecimal() else split_address(address, -1)
    if not 0 <= port < 65536 or not host:
        raise UsageError(f"--metrics {address!r} is not PORT or HOST:PORT")
    try:
        from prometheus_client import CollectorRegistry, start_http_server
    except ImportError:
        raise UsageError(f"--metrics needs the extra `metrics`: {install_command('prometheus-client')}") from None
    registry = CollectorRegistry()
    registry.register(gauges)
    try:
        server, _ = start_http_server(port, host, registry)
    except OSError as error:
        raise UsageError(f"cannot offer metrics at {host}:{port}: {error.strerror}") from None
    return f"http://{f'[{host}]' if ':' in host else host}:{server.server_port}/metrics"
