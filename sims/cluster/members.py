"""The simulator's daemon: feeds members events, performs their effects, and carries messages."""

import itertools
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import assert_never

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from rackbank import __version__
from rackbank.common.rpc import ErrorReply
from rackbank.hierarchy import events
from rackbank.hierarchy.documents.document import Document
from rackbank.hierarchy.documents.keys import Authority
from rackbank.hierarchy.documents.store import DocumentStore
from rackbank.hierarchy.member import Member
from rackbank.hierarchy.settings import Timing
from rackbank.hierarchy.wire import codec, encryption
from rackbank.hierarchy.wire.encryption import OVERHEAD_BYTES, ClusterKey, DatagramCipher, Rejected
from rackbank.hierarchy.wire.local import LocalReply, Reply, Request
from rackbank.hierarchy.wire.messages import MemberInfo, Message
from rackbank.hierarchy.wire.requests import (
    ClusterEvent,
    Done,
    EventList,
    NodeQuery,
    PeerReply,
    StoredLedger,
)
from rackbank.sims.algorithm import ManagerChange
from rackbank.sims.cluster.world import SimHost, World
from rackbank.topology.inventory import Inventory

SEEDS = 3
"""The number of hosts, from the first, through which members join."""
CLUSTER_ID = "simulated"
NO_SAVED_STATE = events.SaveState()
EMPTY_INVENTORY = Inventory()

_OnReply = Callable[[Reply], None]
_FRAME_BYTES = encryption.LENGTH_BYTES + encryption.TAG_BYTES
_REPLY_TIMEOUT_S = 10.0
_SOCKET_DATAGRAMS_MAX = 256
"""The datagrams that a paused agent's socket holds. Any more are dropped."""


@dataclass(slots=True, eq=False)
class SimAgent:
    """The agent on one simulated host. The fields above `member` survive the agent's restarts."""

    host: SimHost
    documents: tuple[Document, ...] = ()
    saved_state: events.SaveState = NO_SAVED_STATE
    inventory: Inventory = EMPTY_INVENTORY
    cluster_events: tuple[ClusterEvent, ...] = ()
    ledger: StoredLedger | None = None
    per_thread: bool = False
    disk_full: bool = False
    release: str = __version__
    starts: int = 0
    member: Member | None = None
    """None while the agent isn't running."""
    cipher: DatagramCipher | None = None
    quit_reason: str | None = None
    found_weights: dict[str, float] = field(default_factory=dict)
    """The machine's weights when the agent started, until its first measurement."""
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

    def __init__(self, world: World, driver: "MemberDriver") -> None:
        self._clock, self._network = world.clock, world.network
        self._deliver, self._deliver_request = driver.deliver, driver.deliver_request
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
            received = events.Received(source.address, part, size + OVERHEAD_BYTES)
            deliver = partial(self._deliver, target, received)
            self._network.datagram(source.link, target.host.link, received.size, deliver)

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

    def complete(self, agent: SimAgent, step_id: int, reply: Reply) -> None:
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
            message = codec.DATAGRAMS.decode(payload)
            self._deliver(target, events.Received(address, message, len(datagram)))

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

        self._deliver_request(target, request, on_reply)

    def _on_timeout(self, exchange: _Exchange) -> None:
        if not exchange.was_received:
            self._finish(exchange, None)
        elif not exchange.is_done:
            self._clock.after(_REPLY_TIMEOUT_S, self._finish, exchange, None)

    def _finish(self, exchange: _Exchange, reply: Reply | None) -> None:
        if not exchange.is_done and exchange.caller.member is exchange.member:
            exchange.is_done = True
            self._deliver(exchange.caller, events.Completed(exchange.id, reply))


class MemberDriver:
    """Runs a real `Member` on every host of a world. It is the `Algorithm` named "banking".

    With `encrypted`, messages are really encrypted and decoded. Without it they are encoded only to
    count their bytes, which is faster.
    """

    def __init__(
        self, world: World, policy_text: str, timing: Timing, *, encrypted: bool = False
    ) -> None:
        self._clock, self._timing, self._rng = world.clock, timing, world.rng("members")
        self.folder_key = ClusterKey(CLUSTER_ID, self._rng.randbytes(32)) if encrypted else None
        self.operator_key = Ed25519PrivateKey.from_private_bytes(self._rng.randbytes(32))
        public_key = self.operator_key.public_key().public_bytes_raw()
        self._authority = Authority(CLUSTER_ID, (public_key,))
        self._first_policy = self.sign("policy", 1, policy_text)
        self.agents = {name: SimAgent(host) for name, host in world.hosts.items()}
        self.transport = SimTransport(world, self)
        self._seeds = tuple(host.address for host in itertools.islice(world.hosts.values(), SEEDS))
        self._on_reply: dict[int, _OnReply] = {}
        self._ids = itertools.count()
        self.manager_changes: list[ManagerChange] = []
        self.logged: Counter[str] = Counter()
        self.wall_offset_s: float | None = None
        """Set this to give members a wall clock, so that they record cluster events."""
        self.answer_query: Callable[[str, NodeQuery], PeerReply] = _no_real_machine
        """Stands in for a member's machine. It gets the member's name."""
        self.after_step: Callable[[SimAgent], None] | None = None
        """Called each time that a member has handled an event."""
        self.on_start: Callable[[SimAgent], None] | None = None
        self.on_wipe: Callable[[SimAgent], None] | None = None
        self.on_end: Callable[[SimAgent], None] | None = None

    def sign(self, kind: str, version: int, text: str, parents: tuple[int, ...] = ()) -> Document:
        document = Document(kind, version, text, "simulator", "", parents=parents)
        return document.signed(CLUSTER_ID, self.operator_key)

    def start(self, name: str, seeds: tuple[str, ...] | None = None) -> None:
        """Starts a new agent, in place of any that runs, at the host's address and location."""
        agent = self.agents[name]
        host = agent.host
        self.kill(name)
        agent.starts += 1
        incarnation = agent.saved_state.incarnation + 1
        saved = agent.saved_state = replace(agent.saved_state, incarnation=incarnation)
        identity = host.name, host.address, host.location, host.machine.cpus, incarnation
        info = MemberInfo(*identity, host.manager_only, pid=agent.starts, release=agent.release)
        store = DocumentStore(self._authority, self._first_policy)
        store.load(agent.documents)
        seeds = self._seeds if seeds is None else seeds
        stored = saved, agent.inventory, agent.cluster_events, agent.ledger
        agent.member = Member(info, self._timing, store, seeds, *stored)
        if self.folder_key:
            keys = store.keyring.with_folder_key(self.folder_key)
            agent.cipher = DatagramCipher(keys, self._rng.randbytes(encryption.BOOT_ID_BYTES))
        self.transport.by_address[host.address] = agent
        host.machine.measure(self._clock.now)  # Discards the usage from before the start.
        agent.found_weights = host.machine.weights()
        self.deliver(agent, events.Started(self.wall_offset_s))
        if self.on_start and agent.member:
            self.on_start(agent)

    def kill(self, name: str) -> None:
        self._end(self.agents[name])

    def _end(self, agent: SimAgent) -> None:
        agent.member, agent.wake_at, agent.resumes_at, agent.delayed = None, math.inf, 0.0, []
        self.transport.by_address.pop(agent.host.address, None)
        if self.on_end:
            self.on_end(agent)

    def stop(self, name: str) -> None:
        agent = self.agents[name]
        self.deliver(agent, events.Stopped())
        if agent.member and (ledger := agent.member.unsaved_ledger()):
            _store(agent, ledger)
        self.kill(name)

    def wipe(self, name: str) -> None:
        self.kill(name)
        agent = self.agents[name]
        agent.documents, agent.saved_state, agent.inventory = (), NO_SAVED_STATE, EMPTY_INVENTORY
        agent.cluster_events, agent.ledger = (), None
        if self.on_wipe:
            self.on_wipe(agent)

    def pause(self, name: str, seconds: float) -> None:
        agent = self.agents[name]
        agent.resumes_at = max(agent.resumes_at, self._clock.now + seconds)
        self._clock.at(agent.resumes_at, self._resume, agent)

    def work_arrived(self, name: str, service_class: str) -> None:
        self.deliver(self.agents[name], events.WorkArrived(service_class))

    def request(self, name: str, request: Request, on_reply: _OnReply) -> None:
        """Sends a request to a member, as a local user would."""
        self.deliver_request(self.agents[name], request, on_reply)

    def managers_of(self, domain: str) -> list[str]:
        agents = self.agents.items()
        return [name for name, agent in agents if agent.member and domain in agent.member.seats]

    def deliver_request(self, agent: SimAgent, request: Request, on_reply: _OnReply) -> None:
        request_id = next(self._ids)
        self._on_reply[request_id] = on_reply
        self.deliver(agent, events.RequestReceived(request_id, request))

    def deliver(self, agent: SimAgent, event: events.Event) -> None:
        """Hands an event to an agent's member, and performs the effects. A pause delays it."""
        now, member = self._clock.now, agent.member
        if member is None:
            return
        if now < agent.resumes_at:
            is_full = len(agent.delayed) >= _SOCKET_DATAGRAMS_MAX
            if not (is_full and isinstance(event, events.Received)):
                agent.delayed.append(event)
            return
        measure = False
        for effect in member.handle(now, event):
            match effect:
                case events.Send():
                    self.transport.send(agent, effect.address, effect.message)
                case events.WakeAt():
                    agent.wake_at = effect.at
                case events.Enforce():
                    agent.host.machine.enforce(now, effect.controls)
                    if effect.controls and effect.controls.weights:
                        agent.per_thread = bool(effect.controls.threads)
                case events.Measure():
                    measure = True
                case events.Log("seat_taken", {"domain": str(domain), "term": int(term)}):
                    self.manager_changes.append(ManagerChange(now, domain, agent.host.name, term))
                case events.Log():
                    self.logged[effect.event] += 1
                case events.SaveState():
                    agent.saved_state = agent.saved_state if agent.disk_full else effect
                case events.SendRequest():
                    self.transport.call(agent, effect)
                case events.SendReply():
                    self._on_reply.pop(effect.id)(effect.reply)
                case events.WriteToDisk():
                    self.transport.complete(agent, effect.id, _store(agent, effect.item))
                case events.QueryMachine():
                    reply = self.answer_query(agent.host.name, effect.query)
                    self.transport.complete(agent, effect.id, reply)
                case events.Compute():
                    self.transport.complete(agent, effect.id, effect.function())
                case events.UseKeys():
                    if agent.cipher and self.folder_key:
                        agent.cipher.use_keys(effect.keyring.with_folder_key(self.folder_key))
                case events.Quit():
                    agent.quit_reason = effect.reason
                    self._end(agent)  # Not by name, since a duplicate name is a reason to quit.
                case _:
                    assert_never(effect)
        if self.after_step:
            self.after_step(agent)
        if measure:
            measurement = agent.host.machine.measure(now)
            measurement.found_weights, agent.found_weights = agent.found_weights, {}
            measurement.was_per_thread = agent.per_thread
            self.deliver(agent, events.Measured(measurement, self.wall_offset_s))
        self._set_timer(agent)

    def _set_timer(self, agent: SimAgent) -> None:
        if agent.wake_at < agent.timer_at:
            agent.timer_at = agent.wake_at
            self._clock.at(agent.wake_at, self._on_timer, agent, agent.wake_at)

    def _on_timer(self, agent: SimAgent, at: float) -> None:
        if at != agent.timer_at:
            return
        agent.timer_at = math.inf
        if agent.wake_at <= self._clock.now:
            agent.wake_at = math.inf
            self.deliver(agent, events.TimerFired())
        self._set_timer(agent)

    def _resume(self, agent: SimAgent) -> None:
        delayed, agent.delayed = agent.delayed, []
        for event in delayed:
            self.deliver(agent, event)


def _no_real_machine(_name: str, _query: NodeQuery) -> ErrorReply:
    return ErrorReply("it has no real machine")


def _store(
    agent: SimAgent, item: Document | Inventory | EventList | StoredLedger
) -> Done | ErrorReply:
    """Writes an item to the agent's simulated disk."""
    if agent.disk_full:
        return ErrorReply(f'member "{agent.host.name}" has a full disk')
    if isinstance(item, Inventory):
        agent.inventory = item
    elif isinstance(item, EventList):
        agent.cluster_events = item.events
    elif isinstance(item, StoredLedger):
        agent.ledger = item
    elif item not in agent.documents:
        agent.documents += (item,)
    return Done()
