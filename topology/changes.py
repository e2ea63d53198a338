"""Compares snapshots of where members, guests and blocks are, for `rackbank watch`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

MoveKind = Literal["member", "guest", "block"]
Positions = Mapping[tuple[MoveKind, str], tuple[str, ...]]
"""A snapshot: the position of each member, guest or block, keyed by its kind and name."""


@dataclass(frozen=True, slots=True)
class Move:
    """A change in the position of one member, guest or block.

    A member's position is (location, address), a guest's is (host, location), and a block's is its
    nodes.
    """

    kind: MoveKind
    name: str
    """For a block, `FILE:START:END`."""
    change: Literal["appeared", "moved", "vanished"]
    before: tuple[str, ...]
    after: tuple[str, ...]


class MoveTracker:
    """Turns successive snapshots into moves.

    Something that vanishes and later appears elsewhere is reported as moved. That is how a member
    moves, since it must restart.
    """

    VANISHED_MAX = 100_000

    def __init__(self, positions: Positions) -> None:
        self._positions = positions
        self._vanished: dict[tuple[MoveKind, str], tuple[str, ...]] = {}

    def update(self, positions: Positions) -> list[Move]:
        """Takes the next snapshot, and returns the moves since the previous one."""
        moves = []
        for key, after in positions.items():
            before = self._positions.get(key) or self._vanished.pop(key, ())
            if before and before != after:
                moves.append(Move(*key, "moved", before, after))
            elif key not in self._positions:
                moves.append(Move(*key, "appeared", (), after))
        for key, before in self._positions.items():
            if key not in positions:
                moves.append(Move(*key, "vanished", before, ()))
                if len(self._vanished) < self.VANISHED_MAX:
                    self._vanished[key] = before
        self._positions = positions
        return moves
