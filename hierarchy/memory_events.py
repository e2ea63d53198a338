"""Records a cluster event for each class over its memory limit, on a node that sets none."""

from rackbank.common.sizes import format_size
from rackbank.hierarchy.event_log import EventLog
from rackbank.hierarchy.events import OverMemoryLimit
from rackbank.hierarchy.settings import MemberClock

WINDOW_S = 3600.0
CLASSES_PER_WINDOW_MAX = 100


class OverMemoryRecorder:
    """Records `OverMemoryLimit` events, at most once for each class in `WINDOW_S`."""

    def __init__(self, node: str, clock: MemberClock, event_log: EventLog) -> None:
        self._node, self._clock, self._log = node, clock, event_log
        self._recorded: set[str] = set()
        self._window_ends_at = 0.0

    def on_over(self, event: OverMemoryLimit) -> None:
        if self._clock.now >= self._window_ends_at:
            self._recorded, self._window_ends_at = set(), self._clock.now + WINDOW_S
        name, held, limit = event.service_class, *map(format_size, (event.held, event.limit_bytes))
        if name not in self._recorded and len(self._recorded) < CLASSES_PER_WINDOW_MAX:
            self._recorded.add(name)
            text = f"{name} holds {held} on {self._node}, over its node_memory_max of {limit}"
            self._log.record("over_memory", name, f"{text}, which isn't enforced there")
