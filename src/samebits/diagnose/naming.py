"""Words that several readers have in common, mostly for GPUs and their faults."""

from __future__ import annotations

import re

from ..model.findings import Device
from ..model.wording import capitalised, count, listed, printable
from .evidence import Fault

MEND_THE_MISMATCH = (
    "Look for a collective under a condition, or a shape or a number of batches that differs between ranks."
)
_PLURALS = {"is": "are", "has": "have", "was": "were", "needs": "need", "asks": "ask", "gives": "give", "runs": "run"}


def sentence(clause: str) -> str:
    clause = printable(clause).rstrip(".:")
    return f"{capitalised(clause)}{'.' * (not clause.endswith('?'))}"


def sentence_of(fault: Fault) -> str:
    """A host's name keeps its case."""
    return printable(f"{clause_of(fault)}.") if fault.host and not fault.gpus else sentence(clause_of(fault))


def devices_of(fault: Fault) -> tuple[Device, ...]:
    return tuple(Device(gpu.host, gpu.index, gpu.pci) for gpu in fault.gpus)


def clause_of(fault: Fault) -> str:
    """As in "GPU 5 of node-12 fell off the bus"."""
    gpus, hosts = fault.gpus, {gpu.host for gpu in fault.gpus}
    if not gpus:
        return f"{fault.host or 'the node'} {fault.what}"
    where = f" on {count(len(hosts), 'node')}" if len(hosts) > 1 else f" of {fault.host}" if fault.host else ""
    if len(hosts) > 1 or len(gpus) > 4 or any(gpu.index is None and gpu.pci is None for gpu in gpus):
        subject = f"{len(gpus)} GPUs" if len(gpus) > 1 else "a GPU"
    else:
        subject = (
            f"GPU{'s' * (len(gpus) > 1)} {listed([str(gpu.pci if gpu.index is None else gpu.index) for gpu in gpus])}"
        )
    what = fault.what
    if len(gpus) > 1:
        what = re.sub(r"^\w+", lambda verb: _PLURALS.get(verb[0], verb[0]), what).replace(" its ", " their ")
    return f"{subject}{where} {what}"
