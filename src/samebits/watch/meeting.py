"""How the watches of several nodes find each other, and which of them leads."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec

from ..model.errors import UsageError
from .launchers import Torchrun, split_address

SECRET_VARIABLE = "SAMEBITS_SECRET"
_LEAST_SECRET = 16
_PORT_OFFSET, _DEFAULT_PORT = 17, 29417  # beside the rendezvous, where frameworks do not look for a free port


class Hello(msgspec.Struct):
    """A follower's first message."""

    name: str
    node_rank: int | None


@dataclass(frozen=True)
class Meeting:
    host: str
    port: int
    node_rank: int | None
    secret: bytes

    def listen(self) -> socket.socket | None:
        """None if another watch is to lead: this is not that host, or one on it was first."""
        if self.node_rank:
            return None
        with contextlib.suppress(OSError):
            family, _, _, _, address = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)[0]
            with socket.socket(family) as trial:
                trial.bind((address[0], 0))
            # A host often knows its own name as a loopback address, which others could not reach.
            is_alias = str(address[0]).startswith("127.") and self.host not in (address[0], "localhost")
            return socket.create_server(("" if is_alias else str(address[0]), self.port), family=family, backlog=1024)
        return None


def find_meeting(
    leader: str | None, job: str | None, torchrun: Torchrun | None, environment: Mapping[str, str], home: Path
) -> Meeting | None:
    """None for a watch that has the whole job to itself."""
    if torchrun is not None and not torchrun.is_whole_command:  # as under srun, which starts all nodes from here
        torchrun = None
    if leader is not None:
        host, port = split_address(leader, _DEFAULT_PORT)
    elif torchrun is not None and torchrun.nodes > 1:
        host, port = torchrun.rendezvous[0], (torchrun.rendezvous[1] + _PORT_OFFSET - 1024) % 64512 + 1024
    else:
        return None
    if not host or host.count(":") == 1 or not 0 < port < 65536:  # an IPv6 address has more colons
        raise UsageError(f"--leader {leader!r} is not HOST or HOST:PORT")
    identity = repr([job, torchrun and torchrun.options.get("--rdzv-id")])  # jobs may share a rendezvous and a store
    return Meeting(host, port, torchrun.node_rank if torchrun else None, _secret(environment, home) + identity.encode())


def _secret(environment: Mapping[str, str], home: Path) -> bytes:
    """Without the variable, nodes that share the store share one that the first of them makes."""
    if (given := environment.get(SECRET_VARIABLE)) is not None:
        if len(given.strip()) < _LEAST_SECRET:
            raise UsageError(f"{SECRET_VARIABLE} must have at least {_LEAST_SECRET} characters")
        return os.fsencode(given.strip())
    path, draft = home / "secret", home / f"secret.{os.urandom(4).hex()}"
    if not path.exists():
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            file.write(os.urandom(32).hex())
        try:
            os.link(draft, path)
        except FileExistsError:
            pass
        except OSError:  # a file system without links
            draft.replace(path)
        draft.unlink(missing_ok=True)
    if len(secret := path.read_bytes().strip()) < _LEAST_SECRET:
        raise UsageError(f"{path} is too short for a secret; remove it")
    return secret
