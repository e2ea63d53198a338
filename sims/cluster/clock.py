"""Simulated time, as a discrete-event queue."""

import heapq
from collections.abc import Callable
from typing import Any, TypeVarTuple

Args = TypeVarTuple("Args")


class SimClock:
    """Runs callbacks in order of their time. Ties run in the order in which they were scheduled."""

    def __init__(self) -> None:
        self.now = 0.0
        self._heap: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._sequence = 0

    def at(self, time: float, action: Callable[[*Args], None], *arguments: *Args) -> None:
        self._sequence += 1
        heapq.heappush(self._heap, (max(time, self.now), self._sequence, action, arguments))

    def after(self, seconds: float, action: Callable[[*Args], None], *arguments: *Args) -> None:
        self.at(self.now + seconds, action, *arguments)

    def run_until(self, time: float) -> None:
        """Runs every callback that is due before `time`, and then sets the clock to it."""
        heap = self._heap
        while heap and heap[0][0] < time:
            self.now, _, action, arguments = heapq.heappop(heap)
            action(*arguments)
        self.now = time
