"""Sibling lists."""

import zlib

from rackbank.hierarchy.outbox import MemberOutbox
from rackbank.hierarchy.tree.roster import Roster
from rackbank.hierarchy.wire.messages import INTRODUCED_MAX, SUCCESSORS_MAX, Introduction

CHILDREN_PER_ROUND = 16


class Introducer:
    """Tells a seat's children about each other, in case the manager dies with all its successors.

    The children are placed on a ring by hash, and each learns of the children 1, 2, 4, … places on.
    Such a graph stays connected when many die, and only one of two members need know the other.
    """

    def __init__(self, outbox: MemberOutbox, children: Roster) -> None:
        self._outbox, self._children = outbox, children
        self._revision = -1
        self._ring: list[str] = []
        self._sent = 0

    def send_some(self) -> None:
        if self._sent >= len(self._ring) and self._revision != self._children.revision:
            self._revision = self._children.revision
            addresses = [child.card.address for child in self._children.others()]
            ring = sorted(addresses, key=lambda address: zlib.crc32(address.encode()))
            if ring != self._ring and len(ring) > SUCCESSORS_MAX + 1:
                self._ring, self._sent = ring, 0
        ring = self._ring
        steps = [2**power for power in range(INTRODUCED_MAX) if 2**power < len(ring)]
        for place in range(self._sent, min(len(ring), self._sent + CHILDREN_PER_ROUND)):
            peers = tuple(ring[(place + step) % len(ring)] for step in steps)
            self._outbox.send(ring[place], Introduction(peers))
            self._sent += 1
