"""Carries members' datagrams and exchanges over the simulated network.

Agents without a sealer have their messages encoded only to be counted, and these arrive as they
were sent.
"""

from collections.abc import Callable
from dataclasses import dataclass

from rackbank.hierarchy import events
from rackbank.hierarchy.member import Member
from rackbank.hierarchy.wire import codec, streams
from rackbank.hierarchy.wire.local import Reply, Request, Result
from rackbank.hierarchy.wire.messages import Message
from rackbank.hierarchy.wire.requests import PeerReply
from rackbank.hierarchy.wire.sealing import PAYLOAD_BYTES_MAX, SEAL_BYTES, TAG_BYTES, Rejected
from rackbank.sims.cluster.world import World
from rackbank.sims.members.agent import Agent

_FRAME_BYTES = streams.LENGTH_BYTES + TAG_BYTES
_REPLY_PATIENCE_S = 10.0


@dataclass(slots=True)
class _Exchange:
    caller: Agent
    member: Member | None
    id: int
    heard: bool = False
    over: bool = False


class Transport:
    def __init__(
        self,
        world: World,
        handle: Callable[[Agent, events.Event], None],
        ask: Callable[[Agent, Request, Callable[[Reply], None]], None],
    ) -> None:
        self._clock, self._network = world.clock, world.network
        self._handle, self._ask = handle, ask
        self.by_address: dict[str, Agent] = {}
        self.rejected = 0
        """Datagrams and calls under a key that their receiver lacked."""

    def send(self, agent: Agent, address: str, message: Message) -> None:
        source, target = agent.host, self.by_address.get(address)
        if target is None:
            return
        if agent.sealer:
            for payload in codec.encode_parts(message):
                self._send_sealed(agent, target, agent.sealer.seal(address, payload))
            return
        parts = [(message, len(codec.DATAGRAMS.encode(message)))]
        if parts[0][1] > PAYLOAD_BYTES_MAX:
            parts = [(part, len(codec.DATAGRAMS.encode(part))) for part in codec.split(message)]
        for part, size in parts:
            event = events.Received(source.address, part)
            self._network.datagram(
                source.link, target.host.link, size + SEAL_BYTES, self._handle, target, event
            )

    def call(self, agent: Agent, ask: events.Ask) -> None:
        exchange = _Exchange(agent, agent.member, ask.id)
        self._clock.after(ask.silence_s, self._give_up_if_silent, exchange)
        if (target := self.by_address.get(ask.address)) is None:
            return
        encoded, request = codec.REQUESTS.encode(ask.request), ask.request
        if agent.sealer and target.sealer:
            if agent.sealer.key_for(ask.address).prefix not in target.sealer.keys:
                self.rejected += 1
                return
            request = codec.REQUESTS.decode(encoded)
        size = streams.GREETING_BYTES + _FRAME_BYTES + len(encoded)
        self._network.stream(
            agent.host.link, target.host.link, size, self._serve, exchange, target, request
        )

    def complete(self, agent: Agent, step_id: int, reply: PeerReply) -> None:
        """Ends a need that takes no time, unless the agent ends first."""
        exchange = _Exchange(agent, agent.member, step_id)
        self._clock.after(0.0, self._finish, exchange, reply)

    def _send_sealed(self, source: Agent, target: Agent, datagrams: list[bytes]) -> None:
        links, address = (source.host.link, target.host.link), source.host.address
        for each in datagrams:
            self._network.datagram(*links, len(each), self._open, address, target, each)

    def _open(self, address: str, target: Agent, datagram: bytes) -> None:
        if target.member is None or target.sealer is None:
            return
        try:
            payload, replies = target.sealer.open(address, datagram)
        except Rejected as reason:
            self.rejected += str(reason) == "other_cluster"
            return
        if replies and (source := self.by_address.get(address)):
            self._send_sealed(target, source, replies)
        if payload:
            self._handle(target, events.Received(address, codec.DATAGRAMS.decode(payload)))

    def _serve(self, exchange: _Exchange, target: Agent, request: Request) -> None:
        if exchange.over or target.member is None or self._clock.now < target.resumes_at:
            return
        exchange.heard = True

        def answered(reply: Reply) -> None:
            assert not isinstance(reply, Result), "only local requests have results"
            encoded = codec.REPLIES.encode(reply)
            arrived = codec.REPLIES.decode(encoded) if target.sealer else reply
            size = streams.NONCE_BYTES + _FRAME_BYTES + len(encoded)
            self._network.stream(
                target.host.link, exchange.caller.host.link, size, self._finish, exchange, arrived
            )

        self._ask(target, request, answered)

    def _give_up_if_silent(self, exchange: _Exchange) -> None:
        if not exchange.heard:
            self._finish(exchange, None)
        elif not exchange.over:
            self._clock.after(_REPLY_PATIENCE_S, self._finish, exchange, None)

    def _finish(self, exchange: _Exchange, reply: PeerReply | None) -> None:
        if not exchange.over and exchange.caller.member is exchange.member:
            exchange.over = True
            self._handle(exchange.caller, events.Completed(exchange.id, reply))
