"""Ways round links that carry nothing, or carry in one direction only.

A member that others refer to a manager that never answers sends its `Join` through one of them as
well. Whoever gets a relayed message answers both directly and by the same way, which is harmless,
as messages carry state. Once each hears the other directly, the detour lapses. So a broken link
between two members that a third can reach costs no seat, and no node its tickets.
"""

import math
from dataclasses import dataclass

from rackbank.hierarchy.events import Send
from rackbank.hierarchy.wire.codec import encode_parts
from rackbank.hierarchy.wire.messages import Message, Relay
from rackbank.hierarchy.wire.sealing import PAYLOAD_BYTES_MAX

LASTS_PERIODS = 3.0
HEARD_PERIODS = 1.5
DETOURS_MAX = 4096
RELAYED_BYTES_MAX = PAYLOAD_BYTES_MAX - 112
"""Leaves room for a relay's own fields, with the longest address."""


@dataclass(slots=True)
class _Detour:
    via: str
    lapses_at: float
    heard_directly_at: float = -math.inf


class Detours:
    __slots__ = ("_period_s", "open")

    def __init__(self, period_s: float) -> None:
        self._period_s = period_s
        self.open: dict[str, _Detour] = {}

    def take(self, now: float, peer: str, via: str) -> None:
        if peer != via and (peer in self.open or len(self.open) < DETOURS_MAX):
            detour = self.open.setdefault(peer, _Detour(via, now))
            detour.via, detour.lapses_at = via, now + LASTS_PERIODS * self._period_s

    def via(self, now: float, peer: str) -> str | None:
        detour = self.open.get(peer)
        return detour.via if detour and now < detour.lapses_at else None

    def copies(self, now: float, peer: str, message: Message) -> list[Send]:
        if (via := self.via(now, peer)) is None:
            return []
        heard = self._hears(now, peer)
        payloads = encode_parts(message, RELAYED_BYTES_MAX)
        return [Send(via, Relay(peer, payload, heard)) for payload in payloads]

    def note_direct(self, now: float, peer: str) -> None:
        if detour := self.open.get(peer):
            detour.heard_directly_at = now

    def note_relayed(self, now: float, via: str, relay: Relay) -> None:
        mended = relay.heard and (relay.peer not in self.open or self._hears(now, relay.peer))
        if not mended:
            self.take(now, relay.peer, via)

    def prune(self, now: float) -> None:
        self.open = {peer: detour for peer, detour in self.open.items() if now < detour.lapses_at}

    def _hears(self, now: float, peer: str) -> bool:
        return now - self.open[peer].heard_directly_at < HEARD_PERIODS * self._period_s
