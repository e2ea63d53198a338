"""Gathers facts for the doctor: the unit's flags, the agent's status, and the seeds' replies."""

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

import trio

from rackbank.agents.cluster_folder import ClusterFolder
from rackbank.agents.daemon.options import AgentOptions
from rackbank.agents.network.addresses import choose_address, family_of
from rackbank.agents.network.connections import receive_exactly
from rackbank.agents.network.endpoint import numeric_address
from rackbank.agents.network.local_client import ask
from rackbank.common.aliases import Json
from rackbank.common.errors import BadInput, RackbankError
from rackbank.common.text import read_text
from rackbank.hierarchy.wire import encryption
from rackbank.hierarchy.wire.encryption import ClusterKey, DatagramCipher, Rejected
from rackbank.topology.address import split_address

UNIT_DEFAULTS = Path("/etc/default")
_VARIABLE = "RACKBANK_FLAGS="

PROBE_TIMEOUT_S = 3.0
_RESEND_S = 0.5


def unit_flags(manager_only: bool) -> list[str]:
    """The flags of rackbank-agent, or of rackbank-manager if that is asked for or is alone."""
    if (in_pod := os.environ.get("RACKBANK_FLAGS", "")).startswith("--chart="):
        return in_pod.split()
    agent, manager = UNIT_DEFAULTS / "rackbank-agent", UNIT_DEFAULTS / "rackbank-manager"
    if not manager_only and (agent.exists() or not manager.exists()):
        return _read_flags(agent)
    own = [f"--name={socket.gethostname()}-manager", "--port=7441"]
    return ["--manager-only", *own, "--state=/var/lib/rackbank-manager", *_read_flags(manager)]


def _read_flags(path: Path) -> list[str]:
    if not os.access(path, os.F_OK):
        return []
    lines = map(str.strip, read_text(path).replace("\\\n", "").splitlines())
    values = [line.removeprefix(_VARIABLE) for line in lines if line.startswith(_VARIABLE)]
    try:
        # As in systemd, the last one counts, and is unquoted once to read it and again to split it.
        return shlex.split(" ".join(shlex.split(values[-1]))) if values else []
    except ValueError:
        raise BadInput(f"{path}: {_VARIABLE} has an open quote; close it on that line") from None


@dataclass(frozen=True)
class CheckedMember(AgentOptions):
    """The member that the doctor checks: its flags and, if its agent runs, that agent's status."""

    is_named: bool = False
    """Whether `--name` was given. If not, any local member of the right kind is accepted."""

    @cached_property
    def folder(self) -> ClusterFolder:
        return ClusterFolder.open(self.cluster)

    @cached_property
    def seeds(self) -> tuple[str, ...]:
        if self.chart:
            from rackbank.agents.kubernetes.daemon_set import DaemonSetMember

            return tuple(DaemonSetMember(self).seeds())
        return (*self.join, *self.folder.configuration.seeds)

    @property
    def is_standalone(self) -> bool:
        """Whether this is one machine on its own: nothing names another, or a place among them."""
        if self.join or self.location or self.topology or self.manager_only or self.chart:
            return False
        return not self.folder.configuration.names_other_machines and not self.status["members"][1:]

    @cached_property
    def own_address(self) -> str:
        if self.running:
            return str(self.running["address"])
        return choose_address(self.address, self.seeds, self.port or self.folder.configuration.port)

    @cached_property
    def greeting(self) -> Json | None:
        """The local agent's reply to a ping, or None if no agent answers."""
        for name in [self.name] if self.is_named else [self.name, None]:
            try:
                greeting = ask(self.cluster, "Ping", member=name, node=not self.manager_only)
            except RackbankError:
                continue
            if greeting["node"] != self.manager_only:
                return dict(greeting)
        return None

    @cached_property
    def status(self) -> Json:
        if self.greeting is None:
            return {"members": []}
        return dict(ask(self.cluster, "GetStatus", member=self.greeting["name"]))

    @property
    def running(self) -> Json | None:
        """The member's entry in `status`, if it is alive."""
        name = self.greeting and self.greeting["name"]
        alive = (each for each in self.status["members"] if each["state"] == "alive")
        return next((each for each in alive if each["name"] == name), None)


class ProbeResult(Enum):
    """How a seed responded, from best to worst. Each value completes a sentence about the seed."""

    ANSWERS = "answers"
    NO_UDP = "answers on TCP but not on UDP"
    NO_TCP = "answers on UDP but not on TCP"
    OTHER_KEY = "doesn't accept this cluster key"
    REFUSES = "refuses the connection"
    SILENT = "is silent"
    UNRESOLVED = "doesn't resolve"


async def probe(address: str, own_address: str, keys: Sequence[ClusterKey]) -> ProbeResult:
    """Tests whether a member answers on both TCP and UDP, with one of these cluster keys."""
    source = split_address(own_address)[0], 0
    by_tcp = ProbeResult.SILENT
    for key in keys:
        if (by_tcp := await _probe_tcp(address, source, key)) is not ProbeResult.OTHER_KEY:
            break
    if by_tcp is ProbeResult.OTHER_KEY:
        return by_tcp
    # Only UDP proves the key: anything that listens on TCP may send a few bytes.
    if await _probe_udp(address, source, keys):
        return ProbeResult.ANSWERS if by_tcp is ProbeResult.ANSWERS else ProbeResult.NO_TCP
    return ProbeResult.NO_UDP if by_tcp is ProbeResult.ANSWERS else by_tcp


async def _probe_tcp(address: str, source: tuple[str, int], key: ClusterKey) -> ProbeResult:
    with trio.move_on_after(PROBE_TIMEOUT_S), trio.socket.socket(family_of(address)) as connection:
        try:
            await connection.bind(source)
            await connection.connect(numeric_address(address))
        except ConnectionRefusedError:
            return ProbeResult.REFUSES
        except OSError:
            return ProbeResult.SILENT
        stream = trio.SocketStream(connection)
        nonce = secrets.token_bytes(encryption.NONCE_BYTES)
        try:
            await stream.send_all(encryption.greeting(key, nonce))
            await receive_exactly(stream, encryption.NONCE_BYTES)
        except (EOFError, trio.BrokenResourceError):
            return ProbeResult.OTHER_KEY
        return ProbeResult.ANSWERS
    return ProbeResult.SILENT


async def _probe_udp(address: str, source: tuple[str, int], keys: Sequence[ClusterKey]) -> bool:
    cipher = DatagramCipher(keys, secrets.token_bytes(encryption.BOOT_ID_BYTES))
    with (
        contextlib.suppress(OSError),
        trio.move_on_after(PROBE_TIMEOUT_S),
        trio.socket.socket(family_of(address), trio.socket.SOCK_DGRAM) as channel,
    ):
        await channel.bind(source)
        await channel.connect(numeric_address(address))
        while True:
            for hello in cipher.encrypt(address, b""):
                await channel.send(hello)
            with trio.move_on_after(_RESEND_S), contextlib.suppress(Rejected):
                cipher.decrypt(address, await channel.recv(encryption.DATAGRAM_BYTES_MAX))
                return True
    return False
