"""Holds one transfer to a pace that may change at any moment."""

import math

import trio

_SLACK_S = 0.05
_PIECE_BYTES_MIN, _PIECE_BYTES_MAX = 16 << 10, 1 << 20


class Pacer:
    def __init__(self, pace: float) -> None:
        self._pace = pace
        self.scope = trio.CancelScope()
        """Around the whole transfer."""
        self.held_bytes = 0
        """Those that moved while it had a limit."""
        self._due_at = -math.inf
        self._pause = trio.CancelScope()

    @property
    def piece_bytes(self) -> int:
        """Little enough that a slow transfer comes in no bursts."""
        return int(max(_PIECE_BYTES_MIN, min(self._pace * _SLACK_S, _PIECE_BYTES_MAX)))

    def set(self, pace: float) -> None:
        if not pace:
            self.scope.cancel()
            return
        now = trio.current_time()
        owed_bytes = (self._due_at - now) * self._pace if self._due_at > now else 0.0
        self._pace = pace
        self._due_at = self._pause.deadline = now + owed_bytes / pace

    async def spend(self, count: int) -> None:
        if self._pace < math.inf:
            self.held_bytes += count
            self._due_at = max(self._due_at, trio.current_time() - _SLACK_S) + count / self._pace
            with trio.move_on_at(self._due_at) as self._pause:
                await trio.sleep_forever()
