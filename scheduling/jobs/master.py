"""The built-in job master, which runs a job's tasks in leases and journals their results.

The master reuses a lease for task after task without asking the root, and sends short tasks several
at a time. A runner keeps its updates until the journal has them, so the death of a master repeats
no task, except one whose output was being uploaded, or whose failure was withheld.
"""

import math
from collections.abc import Iterator
from dataclasses import InitVar, dataclass, replace
from functools import partial

from rackbank.common.rpc import Coroutine
from rackbank.scheduling.environment import MemberView, SchedulerClock, SchedulerOutbox
from rackbank.scheduling.jobs import dependencies, journal
from rackbank.scheduling.jobs.bad_nodes import BadNodeDetector, program_of
from rackbank.scheduling.jobs.dependencies import Dependencies
from rackbank.scheduling.jobs.journal import JournalItem
from rackbank.scheduling.jobs.lease_terms import first_request, queue_depth
from rackbank.scheduling.jobs.messages import JobProgress, JobSpec, JobState
from rackbank.scheduling.jobs.output_limit import OutputLimit
from rackbank.scheduling.jobs.replica import JobReplica
from rackbank.scheduling.jobs.replication import JournalReplicator
from rackbank.scheduling.jobs.retries import RetryPlanner
from rackbank.scheduling.jobs.speculation import SpeculationRule, Speculator
from rackbank.scheduling.jobs.tasks import BacklogReporter, Gang, ResultTotals, TaskArray
from rackbank.scheduling.jobs.uploads import Uploader
from rackbank.scheduling.leases.client import LeaseClient, OwnedLease
from rackbank.scheduling.leases.messages import TEXT_CHARS_MAX
from rackbank.scheduling.leases.task_queue import TaskEnded, TaskOutcome, TaskOutput, TaskUpdate
from rackbank.scheduling.rpc import SchedulerRpc
from rackbank.scheduling.staging.inputs import StagingRequest, access_variables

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
    whole: InitVar[JobSpec]

    def __post_init__(self, whole: JobSpec) -> None:
        clock, outbox, replica, epoch = self._clock, self._outbox, self._replica, self._epoch
        self._spec = spec = replace(replica.job.spec, inputs=whole.inputs)
        """It has no command until the job has a lease, so that waiting takes little memory."""
        self._is_reading_command = self._has_command = False
        self._array = array = TaskArray(spec.tasks, spec.retries, spec.selected)
        on_verdict = None if spec.max_failures else self._mark_all_dirty  # It must stop at once.
        self._bad_nodes = BadNodeDetector(clock, self._member, self._rpc, on_verdict)
        self._program = program_of(whole.command.argv)
        is_placed = bool(spec.inputs or spec.resources.together)
        self._retries = RetryPlanner(clock, array, self._bad_nodes, is_placed)
        after = Dependencies(clock, self._member, lambda: replica.job.spec.after)
        self._after = after if spec.after else None
        self._failures_max = 1 if spec.resources.together else spec.max_failures or math.inf
        services = clock, outbox, self._member, self._rpc
        self.replicator = JournalReplicator(*services, replica, epoch, self.progress)
        self.lease_client: LeaseClient | None = None
        has_files = spec.inputs or spec.output
        self._access = access = access_variables(whole.command.environment) if has_files else {}
        self._backlog: BacklogReporter | None = None
        if spec.inputs:
            job = replace(replica.job, spec=spec)
            self._backlog = BacklogReporter(outbox, job, epoch, self._array, access)
        self._speculator = Speculator(clock, self._rule) if spec.command.is_watched else None
        self._gang = Gang(array) if spec.resources.together else None
        self._received, self._output, self._totals = dict[str, int](), OutputLimit(), ResultTotals()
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
            state = "failed" if self._totals.failure else "succeeded"
            state = "cancelled" if self._is_cancelled else state
        elif self._after:
            reason = self._after.reason
        elif client := self.lease_client:
            queued = self._array.waiting and (client.last_fault or client.response.reason)
            reason = "; ".join(filter(None, [self._retries.reason, queued or ""]))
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
        self._bad_nodes.stop()
        self.replicator.stop()
        if self.lease_client:
            self.lease_client.abandon()

    def tick(self) -> None:
        self.replicator.push()
        if client := self.lease_client:
            client.tick()
            for task in self._retries.resume_due():
                if self._backlog:
                    self._backlog.mark_changed(task)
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
                items += self._output.admit(each)
            else:
                tails = self._output.kept_tail(each)
                size += sum(len(tail.data) for tail in tails)
                items += *tails, *self._on_attempt_ended(owned, each)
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
            items = [*self._output.kept_tail(ended), *self._on_attempt_ended(owned, ended)]
            self._append(owned, owned.received, items)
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
            if entry.lease == dependencies.MARKER:
                self._end_waiting(entry)
            for item in entry.items:
                if isinstance(item, journal.TaskResult | journal.AttemptRetried):
                    self._array.apply(item)
                    self._retries.pause_after(item, entry.node)
                elif isinstance(item, TaskOutput):
                    self._output.stored_bytes += len(item.data)

    def _begin(self) -> None:
        if self._is_open or self._is_stopped:
            return
        self._is_open = True
        if self._is_finishing:
            self._finalize()
            return
        clock, serial = self._clock, self._backlog.serial if self._backlog else 0
        request = first_request(self._replica.job, self._epoch, clock, self._member, serial)
        request = replace(request, program=self._program)
        stored, self._received = self._received, {}
        self.lease_client = LeaseClient(clock, self._outbox, self._member, request, self, stored)
        if self._after:
            self._rpc.start(self._after.wait(self._is_wanted), self._on_dependencies)
        self._dispatch()

    def _on_dependencies(self, entry: journal.UpdatesReceived | None) -> None:
        if entry:
            self.replicator.append(entry, partial(self._end_waiting, entry))

    def _end_waiting(self, entry: journal.UpdatesReceived) -> None:
        self._after = None
        if failure := dependencies.failure_in(entry):
            self._totals.failure, self._failures_max = failure, 0
        self._outbox.defer(self._dispatch)

    @property
    def _is_ending(self) -> bool:
        array = self._array
        return self._is_cancelled or not array.unfinished or array.failed >= self._failures_max

    def _is_wanted(self) -> bool:
        return not (self._is_stopped or self._is_cancelled)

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
        if not array.needs_result(task):
            return None
        is_repeat = array.has_failed_before(task)
        if not self._gang and self._bad_nodes.withholds(owned, ended, has_failed_before=is_repeat):
            array.set_withheld(task)
            return None
        if not (self._spec.output and ended.succeeded):
            return self._end_attempt(owned, ended)
        array.set_uploading(task)
        job, is_urgent = self._replica.job, lambda: not (array.waiting or self._busy)
        uploader = Uploader(
            self._clock, self._member, job, self._access, self._is_wanted, is_urgent
        )
        self._rpc.start(uploader.upload(owned.lease, ended), partial(self._settle, owned))
        return None

    def _end_attempt(self, owned: OwnedLease, ended: TaskEnded) -> JournalItem | None:
        if self._backlog:
            self._backlog.mark_changed(ended.task)
        item = self._array.end_attempt(ended)
        self._retries.pause_after(item, owned.lease.node)
        return item

    def _settle(self, owned: OwnedLease, ended: TaskEnded) -> None:
        """Ends an attempt whose outcome had to wait for an upload, or for a verdict on its node."""
        if not self._is_stopped:
            self._array.set_assigned(ended.task)
            item = self._end_attempt(owned, ended)
            self._append(owned, owned.received, [item] if item else [])
            self._mark_dirty(owned)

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
        if client.leases and not self._has_command:
            if not self._is_reading_command:
                self._is_reading_command = True
                self._rpc.start(self._replica.read_spec(), self._on_spec)
            return
        self._review_failures(client)
        is_ending = self._is_ending
        if gang and not client.is_recovering:
            started = gang.start_or_regroup(client, self._ready, self._spec, self._is_cancelled)
            self._dirty.update(dict.fromkeys(started))
        if is_stopping := is_ending or (gang is not None and gang.is_regrouping):
            self._dirty.update(dict.fromkeys(self._ready))
        dirty, self._dirty = self._dirty, {}
        for owned in dirty:
            if owned in self._ready:
                self._update_lease(client, owned, is_stopping)
        if gang and not client.leases:
            gang.is_regrouping = False
        is_gang_served = gang and (client.leases or array.paused)
        if is_ending and not (self._busy or client.is_recovering):
            client.close()
            self.lease_client, self._is_finishing = None, True
            self.replicator.append(journal.JobFinished(), self._finalize)
        elif is_ending or client.is_recovering or self._after or is_gang_served:
            client.request_more(0)
        else:
            self._ask_for_leases(client)

    def _on_spec(self, whole: JobSpec | None) -> None:
        if whole is None:
            self.replicator.stop()
            return
        self._spec = replace(self._spec, command=whole.command, lines=whole.lines)
        self._has_command = True
        self._mark_all_dirty()

    def _review_failures(self, client: LeaseClient) -> None:
        """Settles the failures that have a verdict, and decides which nodes to avoid."""
        array, retries = self._array, self._retries
        before = retries.avoided, array.waiting
        retries.review(client, self._ready)
        while settled := self._bad_nodes.take_settled(is_ending=self._is_ending):
            for owned, ended in settled:
                if array.needs_result(ended.task):
                    self._settle(owned, ended)
        if before != (retries.avoided, array.waiting):
            self._dirty.update(dict.fromkeys(self._ready))

    def _ask_for_leases(self, client: LeaseClient) -> None:
        array, spec = self._array, self._spec
        unready = len(client.leases) - len(self._ready)
        waiting = array.waiting + (len(self._speculator.wanted) if self._speculator else 0)
        waiting = max(waiting, len(trial := self._bad_nodes.trial))
        client.request_more(min(waiting - unready, spec.parallel - len(client.leases)))
        slow = self._speculator.avoid if self._speculator and not array.waiting else ()
        client.set_avoided(tuple(dict.fromkeys((*self._retries.avoided, *slow))))
        if self._backlog:
            extra = self._speculator.extra_attempts() if self._speculator else ()
            self._backlog.send_changes((*extra, *(() if array.waiting else trial)))
            client.backlog_serial = self._backlog.serial

    def _update_lease(self, client: LeaseClient, owned: OwnedLease, is_stopping: bool) -> None:
        now = self._clock.now
        may_run = owned in self._busy or len(self._busy) < self._spec.parallel
        if is_stopping:
            client.set_action(owned, list(owned.orders), "kill")
        elif owned.is_evicted or owned in self._releasing or owned.lease.node in self._retries.bad:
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
        node = owned.lease.node
        if not (self._backlog or self._speculator or spec.output or spec.lines):
            depth = queue_depth(spec, self._mean_s, array.waiting / len(client.leases))
            client.run_tasks(owned, array.take(depth - len(owned.orders), node), spec.command)
            return
        if owned.orders:  # A runner is sent one command at a time.
            return
        among = self._backlog.tasks_of(number) if self._backlog else range(spec.tasks)
        tasks = array.take_among(among, node) if self._backlog else array.take(1, node)
        if self._speculator and not tasks:
            tasks = self._speculator.take(node, among)
        task_input = spec.inputs[number] if tasks and number is not None else None
        staging = StagingRequest(task_input, self._access, bool(spec.output))
        command = spec.command_for(tasks[0]) if tasks else spec.command
        client.run_tasks(owned, tasks, command, staging if task_input or spec.output else None)
        if self._speculator:
            for order in owned.orders.values():
                self._speculator.on_started(owned, order)

    def _forget(self, owned: OwnedLease) -> None:
        self._ready.pop(owned, None)
        self._busy.discard(owned)
        self._releasing.discard(owned)

    def _finalize(self) -> None:
        self._is_final = True
        self._outbox.defer(self.replicator.push)
