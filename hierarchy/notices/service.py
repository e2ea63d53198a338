"""Every member's part in notices: it records its node's kills and failed deliveries as events.

The events travel to the root as any others do. There, under a policy with `[notices]`, this module
also loads and runs the `Notifier`.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from rackbank.common.rpc import Coroutine
from rackbank.common.sizes import format_size
from rackbank.hierarchy.documents.store import DocumentStore
from rackbank.hierarchy.event_log import EventLog
from rackbank.hierarchy.event_replication import EventReplicator
from rackbank.hierarchy.events import DeliveryFailed, KilledForMemory
from rackbank.hierarchy.settings import MemberClock
from rackbank.hierarchy.tree.manager import Seat
from rackbank.hierarchy.tree.view import TreeView
from rackbank.hierarchy.wire.requests import COMMAND_CHARS_MAX, NoticeDetails

if TYPE_CHECKING:
    from rackbank.hierarchy.notices.notifier import Notifier

REPEAT_S = 60.0
"""A kill or a failure is recorded at once. Its repeats are summed into one event this often."""
SETTLING_PERIODS = 12
"""A new root waits this long for reports, and for the events that say what was told before."""

_KillOrFailure = KilledForMemory | DeliveryFailed


@dataclass(eq=False)
class NoticeService:
    """Turns what happens on this node into events, and at the root, events into notices."""

    _view: TreeView
    _clock: MemberClock
    _documents: DocumentStore
    _log: EventLog
    _replicator: EventReplicator

    def __post_init__(self) -> None:
        self._unrecorded: dict[object, _KillOrFailure] = {}
        self._recorded_at: dict[object, float] = {}
        self._root: Seat | None = None
        self._settled_at = 0.0
        self._notifier: Notifier | None = None

    def on_kill_or_failure(self, event: _KillOrFailure) -> None:
        key = (
            event.channel if isinstance(event, DeliveryFailed) else (event.service_class, event.uid)
        )
        earlier = self._unrecorded.get(key)
        self._unrecorded[key] = replace(
            event, count=event.count + (earlier.count if earlier else 0)
        )
        self._record_due()

    def due_coroutines(self, root: Seat | None) -> list[Coroutine[None]]:
        """Called once a period, with the root's seat if this member holds it."""
        if self._recorded_at:
            self._record_due()
        if root is not self._root:
            period_s = self._view.settings.period_s * self._clock.pace.slowest
            self._root, self._notifier = root, None
            self._settled_at = self._clock.now + SETTLING_PERIODS * period_s
        if root and not self._notifier and self._documents.policy.top.notices:
            try:
                from rackbank.hierarchy.notices.notifier import Notifier
            except OSError:  # Out of descriptors, most likely. The next period tries again.
                return []
            parts = self._view, self._clock, self._documents, self._log, self._replicator
            self._notifier = Notifier(*parts, root, self._settled_at)
        return self._notifier.due_coroutines() if self._notifier else []

    def _record_due(self) -> None:
        now = self._clock.now
        self._recorded_at = {k: at for k, at in self._recorded_at.items() if now - at < REPEAT_S}
        for key in [key for key in self._unrecorded if key not in self._recorded_at]:
            self._recorded_at[key] = now
            self._record(self._unrecorded.pop(key))

    def _record(self, event: _KillOrFailure) -> None:
        node, count = self._view.settings.name, event.count
        if isinstance(event, DeliveryFailed):
            notices = "a notice" if count == 1 else f"{count:,} notices"
            text = f"{node} couldn't deliver {notices} by {event.channel}: {event.reason}"
            self._log.record("undelivered", node, text)
            return
        # Anyone may read the text, so the command stays out of it.
        processes = "a process" if count == 1 else f"{count:,} processes"
        text = (
            f"{event.service_class} reached its node_memory_max of "
            f"{format_size(event.limit_bytes)} on {node}, and lost {processes}"
        )
        command = event.command and event.command[:COMMAND_CHARS_MAX]
        details = NoticeDetails("memory", "killed", event.uid, count, event.limit_bytes, command)
        self._log.record("killed", event.service_class, text, details)
