"""Lets background tasks wait for a condition without timers of their own.

Waking up is most of what an idle agent costs, so the conditions are all checked in the one wake-up
that each period needs anyway.
"""

from collections.abc import Callable

import trio


class Poller:
    """Checks the conditions that tasks are waiting for, whenever the driver calls `poll`."""

    def __init__(self) -> None:
        self._conditions: dict[trio.Event, Callable[[], bool]] = {}

    async def wait_for(self, condition: Callable[[], bool]) -> None:
        """Returns at once if the condition holds, or else once `poll` finds that it does."""
        if condition():
            return await trio.lowlevel.checkpoint()
        self._conditions[came_true := trio.Event()] = condition
        try:
            return await came_true.wait()
        finally:
            del self._conditions[came_true]

    def poll(self) -> None:
        for came_true, condition in self._conditions.items():
            if condition():
                came_true.set()
