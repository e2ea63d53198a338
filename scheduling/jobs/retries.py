"""When and where a job's failed tasks run again: after a pause, and on another node if possible."""

import heapq
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from rackbank.common.errors import listed
from rackbank.scheduling.environment import SchedulerClock
from rackbank.scheduling.jobs.bad_nodes import BadNodeDetector
from rackbank.scheduling.jobs.journal import AttemptRetried, JournalItem
from rackbank.scheduling.jobs.tasks import TaskArray, uses_retry
from rackbank.scheduling.leases.client import LeaseClient, OwnedLease

PAUSE_HEARTBEATS_MAX = 10
"""The pause is one heartbeat interval, and doubles with each failure of the task, up to this."""
PATIENCE_HEARTBEATS = 30
"""A job that gets no lease on any other node for this long takes the nodes that it avoids."""
LONG_PATIENCE_HEARTBEATS = 600
"""The same, once for each job, where such a node may be bad: a busy cluster's only free node often
is. It has an end because the job may be at fault, and the other nodes' work may never finish."""


@dataclass(eq=False)
class RetryPlanner:
    """Pauses tasks that have failed, and says which nodes the job's next leases should avoid."""

    _clock: SchedulerClock
    _array: TaskArray
    _bad_nodes: BadNodeDetector
    _is_placed: bool
    """Whether a lease can't take just any waiting task, as with inputs or in a gang."""

    def __post_init__(self) -> None:
        self._paused: list[tuple[float, int]] = []
        self._stuck_since = math.inf
        self._has_waited_long = False
        self.avoided: tuple[str, ...] = ()
        """The nodes on which the job wants no new lease."""
        self.bad = frozenset[str]()
        """Those of them on which it starts no task at all."""

    @property
    def reason(self) -> str:
        """Why tasks wait, if that is because of failures."""
        if nodes := self._bad_nodes.avoided:
            return f"it avoids {listed(nodes)}, where its tasks keep failing"
        if self.avoided:
            return f"it avoids {listed(self.avoided)} for a task that failed there"
        if self._bad_nodes.with_root:
            return "a task has failed, and waits to see whether other nodes run its program"
        return "it pauses before a retry" if self._array.paused else ""

    def pause_after(self, item: JournalItem | None, node: str) -> None:
        """Pauses a task if this item used up one of its retries."""
        if not (isinstance(item, AttemptRetried) and uses_retry(item.ended)):
            return
        task = item.ended.task
        heartbeats = min(2 ** max(0, self._array.failures_of(task) - 1), PAUSE_HEARTBEATS_MAX)
        self._array.pause(task, node)
        heapq.heappush(self._paused, (self._clock.after(heartbeats), task))

    def resume_due(self) -> Iterable[int]:
        """Ends the pauses that are over, and returns their tasks."""
        due = []
        while self._paused and self._paused[0][0] <= self._clock.now:
            due.append(heapq.heappop(self._paused)[1])
            self._array.resume(due[-1])
        return due

    def review(self, client: LeaseClient, ready: Mapping[OwnedLease, float]) -> None:
        """Has the nodes judged. `ready` has the leases, with when each last began a task."""
        bad_nodes, array = self._bad_nodes, self._array
        bad_nodes.review((each.lease.node, at) for each, at in ready.items() if each.orders)
        while bad_nodes.results:
            client.report(bad_nodes.results.pop(0))
        if bad_nodes.trial and array.unfinished == 1:  # Too few have failed to be worth a rerun.
            bad_nodes.blame_job()
        if bad_nodes.trial and not array.waiting:
            nodes = {each.lease.node for each in ready}
            if nodes.difference(bad_nodes.avoided):
                bad_nodes.release_trial()
        self._update_avoided(client)
        self.bad = frozenset(bad_nodes.avoided)

    def _update_avoided(self, client: LeaseClient) -> None:
        """A job that can get no other node stops avoiding any."""
        array, clock = self._array, self._clock
        failed_on = [
            node
            for node, tasks in array.failed_on.items()
            if self._is_placed or len(tasks) == array.waiting
        ]
        self.avoided = avoided = tuple(sorted({*self._bad_nodes.avoided, *failed_on}))
        is_wanting = avoided and (array.waiting or self._bad_nodes.trial)
        if not is_wanting or any(o.lease.node not in avoided for o in client.leases.values()):
            self._stuck_since = math.inf
            return
        self._stuck_since = min(self._stuck_since, clock.now)
        has_no_other = set(avoided) <= set(client.response.needs_avoided)
        is_long = not (self._has_waited_long or all(map(self._bad_nodes.is_good, avoided)))
        patience = LONG_PATIENCE_HEARTBEATS if is_long else PATIENCE_HEARTBEATS
        if not (has_no_other or clock.has_passed(patience, self._stuck_since)):
            return
        self._has_waited_long |= is_long and not has_no_other
        if failed_on:
            array.allow_anywhere()
        elif has_no_other or self._bad_nodes.trial:
            self._bad_nodes.give_up()
        self.avoided = self._bad_nodes.avoided
