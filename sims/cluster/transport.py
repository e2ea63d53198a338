"""Simulated agents, and the transport that carries their datagrams and TCP requests."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from rackbank import __version__
from rackbank.hierarchy import events
from rackbank.hierarchy.documents.document import Document
from rackbank.hierarchy.member import Member
from rackbank.hierarchy.wire import codec, encryption
from rackbank.hierarchy.wire.encryption import OVERHEAD_BYTES, DatagramCipher, Rejected
from rackbank.hierarchy.wire.local import LocalReply, Reply, Request
from rackbank.hierarchy.wire.messages import Message
from rackbank.hierarchy.wire.requests import ClusterEvent, PeerReply
from rackbank.sims.cluster.world import SimHost, World
from rackbank.topology.inventory import Inventory

NO_SAVED_STATE = events.SaveState()
EMPTY_INVENTORY = Inventory()

_FRAME_BYTES = encryption.LENGTH_BYTES + encryption.TAG_BYTES
_REPLY_TIMEOUT_S = 10.0


@dataclass(slots=True, eq=False)
class SimAgent:
    """The agent on one simulated host. The fields above `member` survive the agent's restarts."""

    host: SimHost
    documents: tuple[Document, ...] = ()
    saved_state: events.SaveState = NO_SAVED_STATE
    inventory: Inventory = EMPTY_INVENTORY
    cluster_events: tuple[ClusterEvent, ...] = ()
    disk_full: bool = False
    release: str = __version__
    starts: int = 0
    member: Member | None = None
    """None while the agent isn't running."""
    cipher: DatagramCipher | None = None
    quit_reason: str | None = None
    wake_at: float = math.inf
    timer_at: float = math.inf
    """The earliest timer on the clock. Most `wake_at` values are replaced before they need one."""
    resumes_at: float = 0.0
    delayed: list[events.Event] = field(default_factory=list)
    """The events that arrived during a pause, which ends at `resumes_at`."""


@dataclass(slots=True)
class _Exchange:
    """One request that awaits its reply. It is void once the caller has restarted."""

    caller: SimAgent
    member: Member | None
    id: int
    was_received: bool = False
    is_done: bool = False


class SimTransport:
    """Carries messages between agents over the simulated network.

    If the agents have no cipher, a message is encoded only to count its bytes, and the receiver
    gets the sender's own object.
    """

    def __init__(
        self,
        world: World,
        handle: Callable[[SimAgent, events.Event], None],
        handle_request: Callable[[SimAgent, Request, Callable[[Reply], None]], None],
    ) -> None:
        self._clock, self._network = world.clock, world.network
        self._handle, self._handle_request = handle, handle_request
        self.by_address: dict[str, SimAgent] = {}
        self.rejected = 0
        """The count of datagrams and requests under a key that their receiver lacked."""

    def send(self, agent: SimAgent, address: str, message: Message) -> None:
        source, target = agent.host, self.by_address.get(address)
        if target is None:
            return
        if agent.cipher:
            for payload in codec.encode_parts(message):
                self._send_encrypted(agent, target, agent.cipher.encrypt(address, payload))
            return
        parts = [(message, len(codec.DATAGRAMS.encode(message)))]
        if parts[0][1] > encryption.PAYLOAD_BYTES_MAX:
            parts = [(part, len(codec.DATAGRAMS.encode(part))) for part in codec.split(message)]
        for part, size in parts:
            deliver = partial(self._handle, target, events.Received(source.address, part))
            self._network.datagram(source.link, target.host.link, size + OVERHEAD_BYTES, deliver)

    def call(self, agent: SimAgent, effect: events.SendRequest) -> None:
        exchange = _Exchange(agent, agent.member, effect.id)
        self._clock.after(effect.timeout_s, self._on_timeout, exchange)
        if (target := self.by_address.get(effect.address)) is None:
            return
        encoded, request = codec.REQUESTS.encode(effect.request), effect.request
        if agent.cipher and target.cipher:
            if agent.cipher.key_for(effect.address).prefix not in target.cipher.keys:
                self.rejected += 1
                return
            request = codec.REQUESTS.decode(encoded)
        size = encryption.GREETING_BYTES + _FRAME_BYTES + len(encoded)
        serve = partial(self._serve, exchange, target, request)
        self._network.stream(agent.host.link, target.host.link, size, serve)

    def complete(self, agent: SimAgent, step_id: int, reply: PeerReply) -> None:
        """Completes a local I/O request in no time, unless the agent ends first."""
        exchange = _Exchange(agent, agent.member, step_id)
        self._clock.after(0.0, self._finish, exchange, reply)

    def _send_encrypted(self, source: SimAgent, target: SimAgent, datagrams: list[bytes]) -> None:
        links, address = (source.host.link, target.host.link), source.host.address
        for each in datagrams:
            self._network.datagram(*links, len(each), partial(self._decrypt, address, target, each))

    def _decrypt(self, address: str, target: SimAgent, datagram: bytes) -> None:
        if target.member is None or target.cipher is None:
            return
        try:
            payload, replies = target.cipher.decrypt(address, datagram)
        except Rejected as reason:
            self.rejected += str(reason) == "other_cluster"
            return
        if replies and (source := self.by_address.get(address)):
            self._send_encrypted(target, source, replies)
        if payload:
            self._handle(target, events.Received(address, codec.DATAGRAMS.decode(payload)))

    def _serve(self, exchange: _Exchange, target: SimAgent, request: Request) -> None:
        if exchange.is_done or target.member is None or self._clock.now < target.resumes_at:
            return
        exchange.was_received = True

        def on_reply(reply: Reply) -> None:
            assert not isinstance(reply, LocalReply), "only local requests have results"
            encoded = codec.REPLIES.encode(reply)
            arrived = codec.REPLIES.decode(encoded) if target.cipher else reply
            size = encryption.NONCE_BYTES + _FRAME_BYTES + len(encoded)
            finish = partial(self._finish, exchange, arrived)
            self._network.stream(target.host.link, exchange.caller.host.link, size, finish)

        self._handle_request(target, request, on_reply)

    def _on_timeout(self, exchange: _Exchange) -> None:
        if not exchange.was_received:
            self._finish(exchange, None)
        elif not exchange.is_done:
            self._clock.after(_REPLY_TIMEOUT_S, self._finish, exchange, None)

    def _finish(self, exchange: _Exchange, reply: PeerReply | None) -> None:
        if not exchange.is_done and exchange.caller.member is exchange.member:
            exchange.is_done = True
            self._handle(exchange.caller, events.Completed(exchange.id, reply))
