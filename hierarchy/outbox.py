"""The effects that a member gives its driver, and the relay routes that its datagrams take."""

import math
from dataclasses import dataclass

from rackbank.hierarchy.events import Effect, Log, Send
from rackbank.hierarchy.settings import MemberClock, MemberSettings
from rackbank.hierarchy.wire.codec import encode_parts
from rackbank.hierarchy.wire.encryption import PAYLOAD_BYTES_MAX
from rackbank.hierarchy.wire.messages import Message, Relay

ROUTE_TTL_PERIODS = 3.0
HEARD_PERIODS = 1.5
"""How long the direct path counts as working after a datagram has arrived over it."""
ROUTES_MAX = 4096
RELAYED_BYTES_MAX = PAYLOAD_BYTES_MAX - 112
"""Leaves room for a `Relay`'s own fields, with the longest address."""


@dataclass(slots=True)
class _Route:
    """The third member through which one peer is reached."""

    via: str
    expires_at: float
    heard_directly_at: float = -math.inf


class RelayRoutes:
    """Routes through a third member, to peers whose direct path is broken in either direction.

    A member that is redirected to a manager that never answers also sends its `Join` through the
    member that redirected it. The receiver of a relayed message answers both directly and through
    the relay. The duplicates are harmless, because messages carry state. Once both ends hear each
    other directly, the route expires. So one broken link costs no seat, and no node its tickets.
    """

    def __init__(self, clock: MemberClock, period_s: float) -> None:
        self._clock, self._link_period_s = clock, period_s
        self.by_peer: dict[str, _Route] = {}

    @property
    def _period_s(self) -> float:
        return self._link_period_s * self._clock.pace.slowest

    def add(self, peer: str, via: str) -> None:
        """Adds or renews the route to a peer."""
        if peer != via and (peer in self.by_peer or len(self.by_peer) < ROUTES_MAX):
            expires_at = self._clock.now + ROUTE_TTL_PERIODS * self._period_s
            route = self.by_peer.setdefault(peer, _Route(via, expires_at))
            route.via, route.expires_at = via, expires_at

    def via(self, peer: str) -> str | None:
        route = self.by_peer.get(peer)
        return route.via if route and self._clock.now < route.expires_at else None

    def wrap(self, peer: str, message: Message) -> list[Send]:
        """The datagrams that carry a message along the route to a peer, if there is a route."""
        if (via := self.via(peer)) is None:
            return []
        heard = self._hears_directly(peer)
        payloads = encode_parts(message, RELAYED_BYTES_MAX)
        return [Send(via, Relay(peer, payload, heard)) for payload in payloads]

    def on_direct(self, peer: str) -> None:
        if route := self.by_peer.get(peer):
            route.heard_directly_at = self._clock.now

    def on_relayed(self, via: str, relay: Relay) -> None:
        peer = relay.peer
        works_directly = relay.heard and (peer not in self.by_peer or self._hears_directly(peer))
        if not works_directly:
            self.add(peer, via)

    def prune(self) -> None:
        self.by_peer = {peer: route for peer, route in self.by_peer.items() if self.via(peer)}

    def _hears_directly(self, peer: str) -> bool:
        silence_s = self._clock.now - self.by_peer[peer].heard_directly_at
        return silence_s < HEARD_PERIODS * self._period_s


class MemberOutbox:
    """Collects the effects of one event, in order, until `Member.handle` returns them."""

    def __init__(self, settings: MemberSettings, clock: MemberClock) -> None:
        self._address = settings.address
        self._effects: list[Effect] = []
        self.routes = RelayRoutes(clock, settings.timing.link_period_s(True))
        self.loopback: list[Message] = []
        """Messages between this member's own node and seats, which `Member` handles like any."""

    def emit(self, effect: Effect) -> None:
        self._effects.append(effect)

    def log(self, event: str, *, warning: bool = False, **fields: object) -> None:
        self._effects.append(Log(event, fields, warning))

    def send(self, address: str, message: Message) -> None:
        """Sends a datagram directly, and also by the relay route to the address if there is one."""
        if address == self._address:
            self.loopback.append(message)
        else:
            self._effects.append(Send(address, message))
            if self.routes.by_peer:
                self.send_relayed(address, message)

    def send_relayed(self, address: str, message: Message) -> None:
        self._effects += self.routes.wrap(address, message)

    def drain(self) -> list[Effect]:
        effects, self._effects = self._effects, []
        return effects
