"""Reads torchrun's options in a command, and rewrites them for a job that goes on with fewer ranks."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..runs.environment import is_python

_MODULE = re.compile(r"(?:-m)?torch\.distributed\.(?:run|launch)")  # the older launcher takes the same options
_WITHOUT_VALUE = ("--standalone", "--module", "--no-python", "--run-path", "--virtual-local-rank", "--use-env")
_READ = (
    *("--nnodes", "--nproc-per-node", "--node-rank", "--master-addr", "--master-port"),
    *("--rdzv-backend", "--rdzv-endpoint", "--rdzv-id"),
)
_PYTHONS_OPTIONS = re.compile(r"(?:-[bBOPqsuv]+ |-[WX] ?\S+ )*(?:-[bBOPqsuv]*m )?")
_ENDPOINT_PORT, _MASTER_PORT = 29400, 29500  # torchrun's defaults


@dataclass(frozen=True)
class Shape:
    """How a node's command differs from the user's."""

    nodes: int | None = None
    node_rank: int | None = None
    without: tuple[int, ...] = ()  # local ranks, each as it was numbered when it was left out


@dataclass(frozen=True)
class Torchrun:
    command: tuple[str, ...]
    first: int  # the places of its first option and of the script
    script: int
    options: Mapping[str, str]

    @classmethod
    def find(cls, command: Sequence[str], environment: Mapping[str, str]) -> Torchrun | None:
        before_a_script = itertools.takewhile(lambda word: not word.endswith(".py"), command)
        names = (number for number, word in enumerate(before_a_script) if _is_torchrun(word))
        if (first := next(names, -1) + 1) == 0:
            return None
        given = {name: value for name, value in environment.items() if name.startswith("PET_")}
        options = {"--" + name[4:].lower().replace("_", "-"): value for name, value in given.items()}
        options = {name: value for name, value in options.items() if name not in _WITHOUT_VALUE or value.strip("0 ")}
        script = first
        while script < len(command) and command[script].startswith("-") and command[script] != "--":
            name, is_joined, value = command[script].partition("=")
            if name.startswith("--"):
                name = _in_full(name)
                has_value = not is_joined and name not in _WITHOUT_VALUE
            else:  # as in -r 3, and not in -r3 or -m
                has_value = re.fullmatch("-m*[rt]", command[script]) is not None
            options[name] = "".join(command[script + 1 : script + 2]) if has_value else value
            script += 1 + has_value
        return cls(tuple(command), first, script, options)

    @property
    def is_whole_command(self) -> bool:
        """Then nothing of the user's runs before it."""
        between = "".join(f"{word} " for word in self.command[1 : self.first - 1])
        return self.first == 1 or (is_python(self.command[0]) and _PYTHONS_OPTIONS.fullmatch(between) is not None)

    @property
    def nodes(self) -> int:
        most = _number(self.options.get("--nnodes", "1").rpartition(":")[2])
        return most if most is not None and "--standalone" not in self.options else 1

    @property
    def node_rank(self) -> int | None:
        """None if the rendezvous gives it."""
        return _number(self.options.get("--node-rank", "0")) if self._is_static else None

    @property
    def _is_static(self) -> bool:
        return self.options.get("--rdzv-backend", "static") == "static"

    @property
    def rendezvous(self) -> tuple[str, int]:
        if (endpoint := self.options.get("--rdzv-endpoint", "").strip()) or not self._is_static:
            return split_address(endpoint or "localhost", _ENDPOINT_PORT)
        host, port = self.options.get("--master-addr", "127.0.0.1"), _number(self.options.get("--master-port", ""))
        return host.strip("[] "), _MASTER_PORT if port is None else port

    def reshaped(self, shape: Shape, workers: int, environment: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
        """The command, and the variables to set. Of two equal options, the later counts."""
        options = [] if shape.nodes is None else ["--nnodes", str(shape.nodes)]
        options += [] if shape.node_rank is None or self.node_rank is None else ["--node-rank", str(shape.node_rank)]
        variables = {}
        given = _number(self.options.get("--nproc-per-node", ""))
        if shape.without and (workers := workers if given is None else given):
            visible = environment.get("CUDA_VISIBLE_DEVICES")
            devices = list(map(str, range(workers))) if visible is None else visible.split(",")
            for device in shape.without:
                del devices[device : device + 1]
            options += ["--nproc-per-node", str(max(workers - len(shape.without), 1))]
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(devices)
        return [*self.command[: self.script], *options, *self.command[self.script :]], variables


def _is_torchrun(word: str) -> bool:
    return os.path.basename(word) == "torchrun" or _MODULE.fullmatch(word) is not None


def _in_full(name: str) -> str:
    """argparse takes any beginning of a name, as in --nnode. torchrun itself refuses one that is ambiguous."""
    name = name.replace("_", "-")
    return next((known for known in (*_READ, *_WITHOUT_VALUE) if known.startswith(name)), name)


def _number(text: str) -> int | None:
    """None for a word such as `gpu`, and for what torchrun will refuse."""
    return int(text) if re.fullmatch(r"\s*\d{1,6}\s*", text) else None


def split_address(text: str, default_port: int) -> tuple[str, int]:
    match = re.fullmatch(r"(\[.*\]|[^:]*):(\d{1,5})", text)
    return (match[1].strip("[]"), int(match[2])) if match else (text.strip("[]"), default_port)
