"""The simulator's counterpart of the daemon: feeds members events, and performs their effects."""

import itertools
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import assert_never

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from rackbank.common.rpc import ErrorReply
from rackbank.hierarchy import events
from rackbank.hierarchy.documents.document import Document
from rackbank.hierarchy.documents.keys import Authority
from rackbank.hierarchy.documents.store import DocumentStore
from rackbank.hierarchy.member import Member
from rackbank.hierarchy.settings import Timing
from rackbank.hierarchy.wire.encryption import BOOT_ID_BYTES, ClusterKey, DatagramCipher
from rackbank.hierarchy.wire.local import Reply, Request
from rackbank.hierarchy.wire.messages import MemberInfo
from rackbank.hierarchy.wire.requests import Done, EventList
from rackbank.sims.algorithm import ManagerChange
from rackbank.sims.cluster.transport import EMPTY_INVENTORY, NO_SAVED_STATE, SimAgent, SimTransport
from rackbank.sims.cluster.world import World
from rackbank.topology.inventory import Inventory

SEEDS = 3
"""The number of hosts, from the first, through which members join."""
CLUSTER_ID = "simulated"
_SOCKET_DATAGRAMS_MAX = 256
"""The datagrams that a paused agent's socket holds. Any more are dropped."""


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
        self.transport = SimTransport(world, self.deliver, self._request)
        self._seeds = tuple(host.address for host in itertools.islice(world.hosts.values(), SEEDS))
        self._on_reply: dict[int, Callable[[Reply], None]] = {}
        self._ids = itertools.count()
        self.manager_changes: list[ManagerChange] = []
        self.logged: Counter[str] = Counter()
        self.wall_offset_s: float | None = None
        """Set this to give members a wall clock, so that they record cluster events."""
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
        info = MemberInfo(
            host.name,
            host.address,
            host.location,
            host.machine.cpus,
            incarnation,
            host.manager_only,
            pid=agent.starts,
            release=agent.release,
        )
        store = DocumentStore(self._authority, self._first_policy)
        store.load(agent.documents)
        seeds = self._seeds if seeds is None else seeds
        stored = saved, agent.inventory, agent.cluster_events
        agent.member = Member(info, self._timing, store, seeds, *stored)
        if self.folder_key:
            keys = store.keyring.with_folder_key(self.folder_key)
            agent.cipher = DatagramCipher(keys, self._rng.randbytes(BOOT_ID_BYTES))
        self.transport.by_address[host.address] = agent
        host.machine.measure(self._clock.now)  # Discards the usage from before the start.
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
        self.deliver(self.agents[name], events.Stopped())
        self.kill(name)

    def wipe(self, name: str) -> None:
        self.kill(name)
        agent = self.agents[name]
        agent.documents, agent.saved_state, agent.inventory = (), NO_SAVED_STATE, EMPTY_INVENTORY
        agent.cluster_events = ()
        if self.on_wipe:
            self.on_wipe(agent)

    def pause(self, name: str, seconds: float) -> None:
        agent = self.agents[name]
        agent.resumes_at = max(agent.resumes_at, self._clock.now + seconds)
        self._clock.at(agent.resumes_at, self._resume, agent)

    def work_arrived(self, name: str, service_class: str) -> None:
        self.deliver(self.agents[name], events.WorkArrived(service_class))

    def request(self, name: str, request: Request, on_reply: Callable[[Reply], None]) -> None:
        """Sends a request to a member, as a local user would."""
        self._request(self.agents[name], request, on_reply)

    def managers_of(self, domain: str) -> list[str]:
        agents = self.agents.items()
        return [name for name, agent in agents if agent.member and domain in agent.member.seats]

    def _request(
        self, agent: SimAgent, request: Request, on_reply: Callable[[Reply], None]
    ) -> None:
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
                    self.transport.complete(agent, effect.id, ErrorReply("it has no real machine"))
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


def _store(agent: SimAgent, item: Document | Inventory | EventList) -> Done | ErrorReply:
    """Writes an item to the agent's simulated disk."""
    if agent.disk_full:
        return ErrorReply(f'member "{agent.host.name}" has a full disk')
    if isinstance(item, Inventory):
        agent.inventory = item
    elif isinstance(item, EventList):
        agent.cluster_events = item.events
    elif item not in agent.documents:
        agent.documents += (item,)
    return Done()
