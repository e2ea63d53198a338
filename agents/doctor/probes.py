"""The flags with which the shipped systemd units start their members.

The member under examination: how it is to be started and, if it runs, what it says.

Finds out whether a member answers on both of its ports, under a key that this machine holds.
"""

import contextlib
import os
import secrets
import shlex
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from pathlib import Path
from typing import Any

import trio

from rackbank.agents.cluster_folder import ClusterFolder
from rackbank.agents.network.addresses import choose_address, family_of
from rackbank.agents.network.connections import receive_exactly
from rackbank.agents.network.endpoint import numeric_address
from rackbank.agents.network.local_client import ask
from rackbank.common.errors import BadInput, RackbankError
from rackbank.common.text import read_text
from rackbank.hierarchy.wire import encryption
from rackbank.hierarchy.wire.encryption import (
    BOOT_ID_BYTES,
    DATAGRAM_BYTES_MAX,
    ClusterKey,
    DatagramCipher,
    Rejected,
)
from rackbank.topology.address import split_address

UNIT_DEFAULTS = Path("/etc/default")
_VARIABLE = "RACKBANK_FLAGS="

PROBE_TIMEOUT_S = 3.0
_RESEND_S = 0.5


def unit_flags(manager_only: bool) -> list[str]:
    """The node agent's, unless the manager's are asked for or are all that this machine has."""
    agent, manager = UNIT_DEFAULTS / "rackbank-agent", UNIT_DEFAULTS / "rackbank-manager"
    if not manager_only and (agent.exists() or not manager.exists()):
        return _read_flags(agent)
    own = [f"--name={socket.gethostname()}-manager", "--port=7441"]
    return ["--manager-only", *own, "--state=/var/lib/rackbank-manager", *_read_flags(manager)]


def _read_flags(path: Path) -> list[str]:
    if not os.access(path, os.F_OK):
        return []
    lines = read_text(path).replace("\\\n", "").splitlines()
    values = [
        line.strip().partition("=")[2] for line in lines if line.strip().startswith(_VARIABLE)
    ]
    try:
        # As in systemd, the last one counts, and is unquoted once to read it and again to split it.
        return shlex.split(" ".join(shlex.split(values[-1]))) if values else []
    except ValueError:
        raise BadInput(f"{path}: {_VARIABLE} has an open quote; close it on that line") from None


@dataclass(frozen=True)
class CheckedMember:
    cluster: Path
    state: Path
    name: str
    is_named: bool = False
    """Otherwise the name is only the host's, and any local member of the right kind will do."""
    location: str | None = None
    topology: Path | None = None
    labels: tuple[str, ...] = ()
    address: str | None = None
    port: int | None = None
    join: tuple[str, ...] = ()
    manager_only: bool = False
    cgroup: str | None = None
    adopts: bool = True
    adopt_under: str | None = None

    @cached_property
    def folder(self) -> ClusterFolder:
        return ClusterFolder.open(self.cluster)

    @property
    def seeds(self) -> tuple[str, ...]:
        return (*self.join, *self.folder.configuration.seeds)

    @cached_property
    def own_address(self) -> str:
        if self.running:
            return str(self.running["address"])
        return choose_address(self.address, self.seeds, self.port or self.folder.configuration.port)

    @cached_property
    def greeting(self) -> dict[str, Any] | None:
        for name in [self.name] if self.is_named else [self.name, None]:
            try:
                greeting = ask(self.cluster, "Ping", member=name, node=not self.manager_only)
            except RackbankError:
                continue
            if greeting["node"] != self.manager_only:
                return dict(greeting)
        return None

    @cached_property
    def status(self) -> dict[str, Any]:
        if self.greeting is None:
            return {"members": []}
        return dict(ask(self.cluster, "GetStatus", member=self.greeting["name"]))

    @property
    def running(self) -> dict[str, Any] | None:
        """Its entry in `status`."""
        name = self.greeting and self.greeting["name"]
        alive = (each for each in self.status["members"] if each["state"] == "alive")
        return next((each for each in alive if each["name"] == name), None)


class ProbeResult(Enum):
    ANSWERS = "answers"
    NO_DATAGRAMS = "answers on TCP but not on UDP"
    NO_STREAMS = "answers on UDP but not on TCP"
    OTHER_KEY = "doesn't accept this cluster key"
    REFUSES = "refuses the connection"
    SILENT = "is silent"
    UNRESOLVED = "doesn't resolve"


async def probe(address: str, own_address: str, keys: Sequence[ClusterKey]) -> ProbeResult:
    source = split_address(own_address)[0], 0
    by_tcp = ProbeResult.SILENT
    for key in keys:
        if (by_tcp := await _probe_tcp(address, source, key)) is not ProbeResult.OTHER_KEY:
            break
    if by_tcp is ProbeResult.OTHER_KEY:
        return by_tcp
    # Only this proves the key: anything that listens on TCP may send a few bytes.
    if await _probe_udp(address, source, keys):
        return ProbeResult.ANSWERS if by_tcp is ProbeResult.ANSWERS else ProbeResult.NO_STREAMS
    return ProbeResult.NO_DATAGRAMS if by_tcp is ProbeResult.ANSWERS else by_tcp


async def _probe_tcp(address: str, source: tuple[str, int], key: ClusterKey) -> ProbeResult:
    with trio.move_on_after(PROBE_TIMEOUT_S), trio.socket.socket(family_of(address)) as connection:
        try:
            await connection.bind(source)
            await connection.connect(numeric_address(address))
        except OSError as error:
            return (
                ProbeResult.REFUSES
                if isinstance(error, ConnectionRefusedError)
                else ProbeResult.SILENT
            )
        stream = trio.SocketStream(connection)
        try:
            await stream.send_all(
                encryption.greeting(key, secrets.token_bytes(encryption.NONCE_BYTES))
            )
            await receive_exactly(stream, encryption.NONCE_BYTES)
        except (EOFError, trio.BrokenResourceError):
            return ProbeResult.OTHER_KEY
        return ProbeResult.ANSWERS
    return ProbeResult.SILENT


async def _probe_udp(address: str, source: tuple[str, int], keys: Sequence[ClusterKey]) -> bool:
    sealer = DatagramCipher(keys, secrets.token_bytes(BOOT_ID_BYTES))
    with (
        contextlib.suppress(OSError),
        trio.move_on_after(PROBE_TIMEOUT_S),
        trio.socket.socket(family_of(address), trio.socket.SOCK_DGRAM) as channel,
    ):
        await channel.bind(source)
        await channel.connect(numeric_address(address))
        while True:
            for hello in sealer.encrypt(address, b""):
                await channel.send(hello)
            with trio.move_on_after(_RESEND_S), contextlib.suppress(Rejected):
                sealer.decrypt(address, await channel.recv(DATAGRAM_BYTES_MAX))
                return True
    return False
