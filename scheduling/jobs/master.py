"""The built-in job master, which runs a job's tasks in leases and journals their results.

The master reuses a lease for task after task without asking the root, and sends short tasks several
at a time. A runner keeps its updates until the journal has them, so the death of a master repeats
no task, except one whose output was being uploaded.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from rackbank.common.rpc import Coroutine, ErrorReply
from rackbank.hierarchy.wire.requests import Done
from rackbank.scheduling.environment import MemberView, SchedulerClock, SchedulerOutbox
from rackbank.scheduling.jobs import journal
from rackbank.scheduling.jobs.journal import JournalItem
from rackbank.scheduling.jobs.messages import JobProgress, JobState
from rackbank.scheduling.jobs.replication import JobReplica, JournalReplicator
from rackbank.scheduling.jobs.speculation import SpeculationRule, Speculator
from rackbank.scheduling.jobs.tasks import BacklogReporter, Gang, ResultTotals, TaskArray
from rackbank.scheduling.leases import task_queue
from rackbank.scheduling.leases.client import LeaseClient, OwnedLease
from rackbank.scheduling.leases.messages import TEXT_CHARS_MAX, AllocateRequest, Lease
from rackbank.scheduling.leases.task_queue import TaskEnded, TaskOutcome, TaskOutput, TaskUpdate
from rackbank.scheduling.limits import JOB_OUTPUT_BYTES_MAX
from rackbank.scheduling.resources import format_bytes
from rackbank.scheduling.rpc import Call, SchedulerRpc
from rackbank.scheduling.staging.inputs import StagingRequest, access_variables
from rackbank.scheduling.staging.messages import Credentials, UploadOutput

LIFETIMES_PER_LOSS = 3
"""A lease outlives its master by this many times `lost_after`, so the next master can take it."""
LIFETIME_S_MIN = 30.0
AHEAD_S = 4 * task_queue.BATCH_S
AHEAD_MAX = 256
"""A lease's queue holds about `AHEAD_S` of work, and at most this many tasks."""
_ITEM_BYTES = 1200
"""An upper bound on the size of a journal item, apart from its output."""


@dataclass(eq=False)
class JobMaster:
    """The master of one job for one epoch. The `on_` methods are its lease client's callbacks."""

    _clock: SchedulerClock
    _outbox: SchedulerOutbox
    _member: MemberView
    _rpc: SchedulerRpc
    _replica: JobReplica
    _epoch: int
    _rule: SpeculationRule

    def __post_init__(self) -> None:
        clock, outbox, replica, epoch = self._clock, self._outbox, self._replica, self._epoch
        self._spec = spec = replica.job.spec
        self._array, self._totals = TaskArray(spec.tasks, spec.retries), ResultTotals()
        services = clock, outbox, self._member, self._rpc
        self.replicator = JournalReplicator(*services, replica, epoch, self.progress)
        self.lease_client: LeaseClient | None = None
        has_files = spec.inputs or spec.output
        self._access = access = access_variables(spec.command.environment) if has_files else {}
        self._backlog: BacklogReporter | None = None
        if spec.inputs:
            self._backlog = BacklogReporter(outbox, replica.job, epoch, self._array, access)
        self._speculator = Speculator(clock, self._rule) if spec.command.is_watched else None
        self._gang = Gang(self._array, spec.command) if spec.resources.together else None
        self._received: dict[str, int] = {}
        self._output_bytes = 0
        self._mean_s: float | None = None
        self._is_cancelled = self._is_finishing = self._is_stopped = False
        self._is_open = self._is_final = False
        self._ready: dict[OwnedLease, float] = {}
        """The leases that can take tasks, with when a task last began or ended in each."""
        self._busy, self._releasing = set[OwnedLease](), set[OwnedLease]()
        self._dirty: dict[OwnedLease, None] = {}
        self._rpc.start(self._open())

    def progress(self) -> JobProgress:
        if not self._is_open:
            return replace(self._replica.progress, master=self._member.name)
        state: JobState = "running" if self._busy or self._array.uploading else "waiting"
        reason = ""
        if self._is_final:
            state = "failed" if self._totals.failed else "succeeded"
            state = "cancelled" if self._is_cancelled else state
        elif self.lease_client and self._array.waiting:
            reason = self.lease_client.last_fault or self.lease_client.response.reason
        # A result is reported just before its lease gets the next task, so `_busy` may overcount.
        running = min(len(self._busy) + self._array.uploading, self._array.unfinished)
        reason, master, totals = reason[:TEXT_CHARS_MAX], self._member.name, vars(self._totals)
        return JobProgress(state, running=running, reason=reason, master=master, **totals)

    def cancel(self) -> None:
        if self._is_open and not (self._is_cancelled or self._is_finishing):
            self._is_cancelled = True
            self.replicator.append(journal.JobCancelled(), self._mark_all_dirty)
            self._mark_all_dirty()

    def stop(self) -> None:
        """Steps down, and leaves the leases for the next master."""
        self._is_stopped = True
        self.replicator.stop()
        if self.lease_client:
            self.lease_client.abandon()

    def tick(self) -> None:
        self.replicator.push()
        if client := self.lease_client:
            client.tick()
            if self._speculator:
                self._speculator.review(is_due=not (self._array.waiting or client.is_recovering))
            self._mark_all_dirty()

    def on_ready(self, owned: OwnedLease) -> None:
        assert self.lease_client
        self._ready[owned] = self._clock.now
        for order in list(owned.orders.values()):
            if self._array.needs_result(order.task):
                self._array.set_assigned(order.task)
                if self._speculator:
                    self._speculator.on_started(owned, order)
            else:
                self.lease_client.set_action(owned, [order.attempt], "kill")
        self._mark_dirty(owned)

    def on_updates(self, owned: OwnedLease, updates: tuple[TaskUpdate, ...]) -> None:
        items: list[JournalItem] = []
        size, received = 0, owned.received - len(updates)
        for each in updates:
            received, size = received + 1, size + _ITEM_BYTES
            if isinstance(each, TaskOutput):
                size += len(each.data)
                items += self._within_output_limit(each)
            else:
                items += self._on_attempt_ended(owned, each)
            if size >= journal.ENTRY_BYTES or received == owned.received:
                self._append(owned, received, items)
                items, size = [], 0
        self._mark_dirty(owned)

    def on_lost(self, owned: OwnedLease, outcome: TaskOutcome, reason: str) -> None:
        self._forget(owned)
        orders = list(owned.orders.values())
        for order in orders[1:]:
            self._array.requeue(order.task)
        if orders:
            ended = TaskEnded(orders[0].attempt, orders[0].task, outcome, 0, detail=reason[:500])
            self._append(owned, owned.received, list(self._on_attempt_ended(owned, ended)))
        if self._gang and not self._ready:
            self._gang.is_regrouping = True
        self._outbox.defer(self._dispatch)

    def on_change(self, owned: OwnedLease | None) -> None:
        if owned:
            self._mark_dirty(owned)
        elif self._backlog and self.lease_client and self.lease_client.response.lacks_backlog:
            self._backlog.send_all()
        self._outbox.defer(self._dispatch)
        self._outbox.defer(self.replicator.push)

    def _open(self) -> Coroutine[None]:
        """Rebuilds the job's state from the journal, then commits this epoch's first entry."""
        offset, length = 0, self._replica.length
        while offset < length:
            if not (data := (yield from self._replica.read(offset, length))):
                self.replicator.stop()
                return
            offset += len(data)
            for _, entry in journal.entries(data):
                self._replay(entry)
        if self._epoch == 1:  # The first master needn't wait for a commit to ask for leases.
            self._begin()
        self.replicator.append(journal.EpochStarted(self._epoch), self._begin)

    def _replay(self, entry: journal.JournalEntry) -> None:
        self._is_cancelled |= isinstance(entry, journal.JobCancelled)
        self._is_finishing |= isinstance(entry, journal.JobFinished)
        if isinstance(entry, journal.UpdatesReceived):
            self._received[entry.lease] = entry.updates_received
            self._totals.add(entry)
            for item in entry.items:
                if isinstance(item, journal.TaskResult | journal.AttemptRetried):
                    self._array.apply(item)
                elif isinstance(item, TaskOutput):
                    self._output_bytes += len(item.data)

    def _begin(self) -> None:
        if self._is_open or self._is_stopped:
            return
        self._is_open = True
        if self._is_finishing:
            self._finalize()
            return
        job, clock = self._replica.job, self._clock
        lifetime_s = max(LIFETIME_S_MIN, LIFETIMES_PER_LOSS * self._member.policy.jobs.lost_after)
        age_s = max(0.0, clock.wall_s - job.submitted_at)
        resources, serial = job.spec.resources, self._backlog.serial if self._backlog else 0
        terms = job.id, self._epoch, job.user, resources, 0, lifetime_s, age_s
        request = AllocateRequest(*terms, backlog_serial=serial)
        stored, self._received = self._received, {}
        self.lease_client = LeaseClient(clock, self._outbox, self._member, request, self, stored)
        self._dispatch()

    def _within_output_limit(self, output: TaskOutput) -> Iterator[JournalItem]:
        if self._output_bytes < JOB_OUTPUT_BYTES_MAX:
            self._output_bytes += len(output.data)
            yield output
            if self._output_bytes >= JOB_OUTPUT_BYTES_MAX:
                limit = format_bytes(JOB_OUTPUT_BYTES_MAX)
                yield journal.JobNote(f"the job's output reached {limit}; the rest is dropped")

    def _on_attempt_ended(self, owned: OwnedLease, ended: TaskEnded) -> Iterator[JournalItem]:
        if ended.outcome != "withdrawn" and owned in self._ready:
            self._ready[owned] = self._clock.now
            mean_s = ended.seconds if self._mean_s is None else self._mean_s
            self._mean_s = mean_s + (ended.seconds - mean_s) / 8
            if self._should_release(owned):
                self._releasing.add(owned)
            if self.lease_client and ended.outcome == "lost" and ended.detail:
                fault = f"couldn't start a task: {ended.detail}"
                self.lease_client.avoid_faulty(owned.lease.node, fault)
                self._releasing.add(owned)
        if item := self._resolve_attempt(owned, ended):
            yield item
        if self._gang and not isinstance(item, journal.TaskResult):
            self._gang.is_regrouping = True
            self._mark_all_dirty()

    def _resolve_attempt(self, owned: OwnedLease, ended: TaskEnded) -> JournalItem | None:
        """Applies an attempt's end to its task, and returns the item to journal now, if any."""
        array, task, client = self._array, ended.task, self.lease_client
        if self._backlog:
            self._backlog.mark_changed(task)
        if self._speculator and client:
            others = self._speculator.on_ended(ended)
            if not array.needs_result(task) or (others and not ended.succeeded):
                return None if ended.outcome == "withdrawn" else journal.AttemptSuperseded(ended)
            if client.is_recovering and not ended.succeeded and ended.outcome != "withdrawn":
                array.requeue(task)  # A lease that has yet to report may run another attempt.
                return journal.AttemptSuperseded(ended)
            for attempt, other in others.items():
                client.set_action(other, {attempt} & other.orders.keys(), "kill")
        if not (self._spec.output and ended.succeeded and array.needs_result(task)):
            return array.end_attempt(ended)
        array.set_uploading(task)
        self._rpc.start(self._upload(owned.lease, ended), partial(self._on_uploaded, owned))
        return None

    def _upload(self, lease: Lease, ended: TaskEnded) -> Coroutine[TaskEnded]:
        """Has a node upload a successful attempt's output, and returns the attempt's outcome."""
        job, clock, heard_at = self._replica.job, self._clock, self._clock.now
        assert job.spec.output
        credentials = Credentials(job.user, lease.service_class, self._access)
        target = f"{job.spec.output.rstrip('/')}/{ended.task:0{len(str(job.spec.tasks - 1))}}"
        while not (self._is_stopped or self._is_cancelled):
            is_urgent = not (self._array.waiting or self._busy)  # The job waits only for uploads.
            request = UploadOutput(job.id, ended.attempt, credentials, target, is_urgent)
            match (yield Call(lease.address, request)):
                case Done():
                    return ended
                case ErrorReply(text):
                    return ended._replace(outcome="unwritten", detail=text[:500])
                case None if clock.now - heard_at > self._member.policy.jobs.lost_after:
                    detail = f"node {lease.node} stopped answering before its output was written"
                    return ended._replace(outcome="lost", detail=detail)
                case reply if reply is not None:
                    heard_at = clock.now
        return ended._replace(outcome="killed")

    def _on_uploaded(self, owned: OwnedLease, ended: TaskEnded) -> None:
        if not self._is_stopped:
            self._array.set_assigned(ended.task)
            if self._backlog:
                self._backlog.mark_changed(ended.task)
            item = self._array.end_attempt(ended)
            self._append(owned, owned.received, [item] if item else [])
            self._outbox.defer(self._dispatch)

    def _should_release(self, owned: OwnedLease) -> bool:
        assert self.lease_client
        fair_share = self.lease_client.response.fair_share
        kept = len(self.lease_client.leases) - len(self._releasing)
        is_spare = fair_share is not None and kept > fair_share
        # Keep each lease a while: one that nobody else can use comes straight back, at a cost.
        has_had_turn = self._clock.now - owned.granted_at >= self._clock.heartbeat_s
        return owned.lease.id in self.lease_client.recalled or (is_spare and has_had_turn)

    def _append(self, owned: OwnedLease, received: int, items: list[JournalItem]) -> None:
        if not self._is_finishing:
            lease = owned.lease
            entry = journal.UpdatesReceived(lease.id, lease.node, received, tuple(items))
            self.replicator.append(entry, partial(self._on_stored, owned, entry))

    def _on_stored(self, owned: OwnedLease, entry: journal.UpdatesReceived) -> None:
        self._totals.add(entry)
        if self.lease_client:
            self.lease_client.mark_stored(owned, entry.updates_received)
            self._mark_dirty(owned)

    def _mark_dirty(self, owned: OwnedLease) -> None:
        self._dirty[owned] = None
        self._outbox.defer(self._dispatch)

    def _mark_all_dirty(self) -> None:
        self._dirty.update(dict.fromkeys(self._ready))
        self._outbox.defer(self._dispatch)

    def _dispatch(self) -> None:
        """Updates each dirty lease, then finishes the job or asks for the leases that it needs."""
        client, array, gang = self.lease_client, self._array, self._gang
        if client is None or self._is_stopped:
            return
        is_ending = self._is_cancelled or not array.unfinished or bool(gang and array.has_failure)
        if gang and not client.is_recovering:
            started = gang.start_or_regroup(client, self._ready, is_cancelled=self._is_cancelled)
            self._dirty.update(dict.fromkeys(started))
        if is_stopping := is_ending or (gang is not None and gang.is_regrouping):
            self._dirty.update(dict.fromkeys(self._ready))
        dirty, self._dirty = self._dirty, {}
        for owned in dirty:
            if owned in self._ready:
                self._update_lease(client, owned, is_stopping)
        if gang and not client.leases:
            gang.is_regrouping = False
        if is_ending and not (self._busy or client.is_recovering):
            client.close()
            self.lease_client, self._is_finishing = None, True
            self.replicator.append(journal.JobFinished(), self._finalize)
        elif is_ending or client.is_recovering or (gang and client.leases):
            client.request_more(0)
        else:
            self._ask_for_leases(client)

    def _ask_for_leases(self, client: LeaseClient) -> None:
        array, spec = self._array, self._spec
        unready = len(client.leases) - len(self._ready)
        waiting = array.waiting + (len(self._speculator.wanted) if self._speculator else 0)
        client.request_more(min(waiting - unready, spec.parallel - len(client.leases)))
        client.set_avoided(self._speculator.avoid if self._speculator and not array.waiting else ())
        if self._backlog:
            extra = self._speculator.extra_attempts() if self._speculator else ()
            self._backlog.send_changes(extra)
            client.backlog_serial = self._backlog.serial

    def _update_lease(self, client: LeaseClient, owned: OwnedLease, is_stopping: bool) -> None:
        now = self._clock.now
        may_run = owned in self._busy or len(self._busy) < self._spec.parallel
        if is_stopping:
            client.set_action(owned, list(owned.orders), "kill")
        elif owned.is_evicted or owned in self._releasing:
            client.set_action(owned, list(owned.orders), "withdraw")
        elif owned.orders and now - self._ready[owned] > self._clock.heartbeat_s / 2:
            # One task has turned out long, so the tasks queued behind it should run elsewhere.
            client.set_action(owned, list(owned.orders)[1:], "withdraw")
        elif may_run and not (client.is_recovering or self._gang):
            self._ready[owned] = self._ready[owned] if owned.orders else now
            self._assign_tasks(client, owned)
        if owned.orders:
            self._busy.add(owned)
            return
        self._busy.discard(owned)
        if owned.stored == owned.received and not client.is_recovering:
            self._forget(owned)
            client.release(owned)

    def _assign_tasks(self, client: LeaseClient, owned: OwnedLease) -> None:
        array, spec, number = self._array, self._spec, owned.lease.input
        if not (self._backlog or self._speculator or spec.output):
            count = self._queue_depth(len(client.leases)) - len(owned.orders)
            client.run_tasks(owned, array.take(count), spec.command)
            return
        if owned.orders:
            return
        among = self._backlog.tasks_of(number) if self._backlog else range(spec.tasks)
        tasks = array.take_among(among) if self._backlog else array.take(1)
        if self._speculator and not tasks:
            tasks = self._speculator.take(owned.lease.node, among)
        task_input = spec.inputs[number] if tasks and number is not None else None
        staging = StagingRequest(task_input, self._access, bool(spec.output))
        client.run_tasks(owned, tasks, spec.command, staging if task_input or spec.output else None)
        if self._speculator:
            for order in owned.orders.values():
                self._speculator.on_started(owned, order)

    def _queue_depth(self, leases: int) -> int:
        if self._mean_s is None:
            return 1
        ahead = min(AHEAD_S / max(self._mean_s, 1e-6), AHEAD_MAX, self._array.waiting / leases)
        return 1 + int(ahead)

    def _forget(self, owned: OwnedLease) -> None:
        self._ready.pop(owned, None)
        self._busy.discard(owned)
        self._releasing.discard(owned)

    def _finalize(self) -> None:
        self._is_final = True
        self._outbox.defer(self.replicator.push)
