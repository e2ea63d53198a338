"""The built-in job master: it runs an array of commands in leases, and journals what they do.

It reuses a lease for task after task without asking the root, and sends brief tasks several at a
time. A runner keeps its news until they are stored, so a master's death repeats no task,
but for one whose output was being written back.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from rackbank.common.rpc import Coroutine
from rackbank.scheduling.environment import MemberView, SchedulerClock, SchedulerOutbox
from rackbank.scheduling.jobs import journal
from rackbank.scheduling.jobs.messages import JobProgress, JobState
from rackbank.scheduling.jobs.replication import JobReplica, JournalReplicator
from rackbank.scheduling.jobs.speculation import SpeculationRule, Speculator
from rackbank.scheduling.jobs.task_data import BacklogReporter, upload_output
from rackbank.scheduling.jobs.tasks import Gang, ResultTotals, TaskArray
from rackbank.scheduling.leases.client import LeaseClient, OwnedLease
from rackbank.scheduling.leases.messages import TEXT_CHARS_MAX, AllocateRequest
from rackbank.scheduling.leases.task_queue import (
    BATCH_S,
    TaskEnded,
    TaskOutcome,
    TaskOutput,
    TaskUpdate,
)
from rackbank.scheduling.limits import JOB_OUTPUT_BYTES_MAX
from rackbank.scheduling.resources import format_bytes
from rackbank.scheduling.rpc import SchedulerRpc
from rackbank.scheduling.staging.inputs import StagingRequest, access_variables

LIFETIMES_PER_LOSS = 3
"""A lease outlives its master by this many times `lost_after`, for the next to take it up."""
LIFETIME_S_MIN = 30.0
AHEAD_S = 4 * BATCH_S
AHEAD_MAX = 256
"""A lease is given about this long's work ahead, and at most this many tasks."""
_ITEM_BYTES = 1200
"""More than any item takes, apart from output."""


class JobMaster:
    def __init__(
        self,
        clock: SchedulerClock,
        outbox: SchedulerOutbox,
        member: MemberView,
        rpc: SchedulerRpc,
        replica: JobReplica,
        epoch: int,
        rule: SpeculationRule,
    ) -> None:
        self._clock, self._outbox, self._member, self._rpc = clock, outbox, member, rpc
        self._replica, self._epoch = replica, epoch
        self._plan = plan = replica.job.spec
        self._array, self._tally = TaskArray(plan.tasks, plan.retries), ResultTotals()
        self.replicator = JournalReplicator(
            clock, outbox, member, rpc, replica, epoch, self.progress
        )
        self.lease_client: LeaseClient | None = None
        has_files = plan.inputs or plan.output
        self._access = access = access_variables(plan.command.environment) if has_files else {}
        self._backlog = (
            BacklogReporter(outbox, replica.job, epoch, self._array, access)
            if plan.inputs
            else None
        )
        self._backups = Speculator(clock, rule) if plan.command.is_watched else None
        self._gang = Gang(self._array, plan.command) if plan.resources.together else None
        self._heard: dict[str, int] = {}
        self._output_bytes = 0
        self._mean_s: float | None = None
        self._is_cancelled = self._is_finishing = self._is_stopped = False
        self._is_open = self._is_final = False
        self._ready: dict[OwnedLease, float] = {}
        """Each with when a task last began or ended in it."""
        self._busy: set[OwnedLease] = set()
        self._leaving: set[OwnedLease] = set()
        self._touched: dict[OwnedLease, None] = {}
        rpc.start(self._open())

    def progress(self) -> JobProgress:
        if not self._is_open:
            return replace(self._replica.progress, master=self._member.name)
        state: JobState = "running" if self._busy or self._array.uploading else "waiting"
        reason = ""
        if self._is_final:
            state = "failed" if self._tally.failed else "succeeded"
            state = "cancelled" if self._is_cancelled else state
        elif self.lease_client and self._array.waiting:
            reason = self.lease_client.last_fault or self.lease_client.response.reason
        # A result is told just before its lease has the next task, which counts already.
        unfinished = self._array.in_progress + self._array.waiting
        running = min(len(self._busy) + self._array.uploading, unfinished)
        return self._tally.apply_to(
            JobProgress(
                state, running=running, reason=reason[:TEXT_CHARS_MAX], master=self._member.name
            )
        )

    def cancel(self) -> None:
        if self._is_open and not (self._is_cancelled or self._is_finishing):
            self._is_cancelled = True
            self.replicator.append(journal.JobCancelled(), self._touch_all)
            self._touch_all()

    def stop(self) -> None:
        """Its leases are left for the next master."""
        self._is_stopped = True
        self.replicator.stop()
        if self.lease_client:
            self.lease_client.abandon()

    def tick(self) -> None:
        self.replicator.push()
        if self.lease_client:
            self.lease_client.tick()
            if self._backups:
                self._backups.review(
                    is_due=not (self._array.waiting or self.lease_client.is_recovering)
                )
            self._touch_all()

    def on_ready(self, slot: OwnedLease) -> None:
        assert self.lease_client
        self._ready[slot] = self._clock.now
        for order in list(slot.orders.values()):
            if self._array.needs_result(order.task):
                self._array.set_assigned(order.task)
                if self._backups:
                    self._backups.on_started(slot, order)
            else:
                self.lease_client.set_action(slot, [order.attempt], "kill")
        self._touch(slot)

    def on_updates(self, slot: OwnedLease, news: tuple[TaskUpdate, ...]) -> None:
        items: list[journal.JournalItem] = []
        size, heard = 0, slot.received - len(news)
        for each in news:
            heard += 1
            size += _ITEM_BYTES + (len(each.data) if isinstance(each, TaskOutput) else 0)
            items += (
                self._within_output_limit(each)
                if isinstance(each, TaskOutput)
                else self._judge(slot, each)
            )
            if size >= journal.ENTRY_BYTES or heard == slot.received:
                self._record(slot, heard, items)
                items, size = [], 0
        self._touch(slot)

    def on_lost(self, slot: OwnedLease, outcome: TaskOutcome, reason: str) -> None:
        self._let_go(slot)
        orders = list(slot.orders.values())
        for order in orders[1:]:
            self._array.requeue(order.task)
        if orders:
            ended = TaskEnded(orders[0].attempt, orders[0].task, outcome, 0, detail=reason[:500])
            self._record(slot, slot.received, list(self._judge(slot, ended)))
        if self._gang and not self._ready:
            self._gang.is_regrouping = True
        self._outbox.defer(self._dispatch)

    def on_change(self, slot: OwnedLease | None) -> None:
        if slot:
            self._touch(slot)
        elif self._backlog and self.lease_client and self.lease_client.response.lacks_backlog:
            self._backlog.send_all()
        self._outbox.defer(self._dispatch)
        self._outbox.defer(self.replicator.push)

    def _open(self) -> Coroutine[None]:
        offset, length = 0, self._replica.length
        while offset < length:
            if not (data := (yield from self._replica.read(offset, length))):
                self.replicator.stop()
                return
            offset += len(data)
            for _, entry in journal.entries(data):
                self._replay(entry)
        if self._epoch == 1:  # Nothing came before, so it needn't wait to ask for leases.
            self._begin()
        self.replicator.append(journal.EpochStarted(self._epoch), self._begin)

    def _replay(self, entry: journal.JournalEntry) -> None:
        self._is_cancelled |= isinstance(entry, journal.JobCancelled)
        self._is_finishing |= isinstance(entry, journal.JobFinished)
        if isinstance(entry, journal.UpdatesReceived):
            self._heard[entry.lease] = entry.updates_received
            self._tally.add(entry)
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
            self._finalise()
            return
        job = self._replica.job
        lifetime_s = max(LIFETIME_S_MIN, LIFETIMES_PER_LOSS * self._member.policy.jobs.lost_after)
        age_s = max(0.0, self._clock.wall_s - job.submitted_at)
        ask = AllocateRequest(
            job.id, self._epoch, job.user, self._plan.resources, 0, lifetime_s, age_s
        )
        ask = replace(ask, backlog_serial=self._backlog.serial if self._backlog else 0)
        self.lease_client, self._heard = (
            LeaseClient(self._clock, self._outbox, self._member, ask, self, self._heard),
            {},
        )
        self._dispatch()

    def _within_output_limit(self, printed: TaskOutput) -> Iterator[journal.JournalItem]:
        if self._output_bytes < JOB_OUTPUT_BYTES_MAX:
            self._output_bytes += len(printed.data)
            yield printed
            if self._output_bytes >= JOB_OUTPUT_BYTES_MAX:
                limit = format_bytes(JOB_OUTPUT_BYTES_MAX)
                yield journal.JobNote(f"the job's output reached {limit}; the rest is dropped")

    def _judge(self, slot: OwnedLease, ended: TaskEnded) -> Iterator[journal.JournalItem]:
        if ended.outcome != "withdrawn" and slot in self._ready:
            self._ready[slot] = self._clock.now
            mean_s = ended.seconds if self._mean_s is None else self._mean_s
            self._mean_s = mean_s + (ended.seconds - mean_s) / 8
            if self._is_wanted_back(slot):
                self._leaving.add(slot)
            if self.lease_client and ended.outcome == "lost" and ended.detail:
                self.lease_client.avoid_faulty(
                    slot.lease.node, f"couldn't start a task: {ended.detail}"
                )
                self._leaving.add(slot)
        if item := self._settle(slot, ended):
            yield item
        if self._gang and not isinstance(item, journal.TaskResult):
            self._gang.is_regrouping = True
            self._touch_all()

    def _settle(self, slot: OwnedLease, ended: TaskEnded) -> journal.JournalItem | None:
        array, task = self._array, ended.task
        if self._backlog:
            self._backlog.mark_changed(task)
        if self._backups and self.lease_client:
            rivals = self._backups.on_ended(ended)
            if not array.needs_result(task) or (rivals and not ended.succeeded):
                return None if ended.outcome == "withdrawn" else journal.AttemptSuperseded(ended)
            if (
                self.lease_client.is_recovering
                and not ended.succeeded
                and ended.outcome != "withdrawn"
            ):
                array.requeue(task)  # It may have a rival, in a lease that is yet to be heard of.
                return journal.AttemptSuperseded(ended)
            for attempt, rival in rivals.items():
                self.lease_client.set_action(rival, {attempt} & rival.orders.keys(), "kill")
        if not (self._plan.output and ended.succeeded and array.needs_result(task)):
            return array.end_attempt(ended)
        array.set_uploading(task)
        coroutine = upload_output(
            self._clock,
            self._member,
            self._replica.job,
            self._access,
            slot.lease,
            ended,
            self._urgency,
        )
        self._rpc.start(coroutine, partial(self._on_delivered, slot))
        return None

    def _urgency(self) -> bool | None:
        """Once the job waits for nothing else, its outputs are no longer background work."""
        if self._is_stopped or self._is_cancelled:
            return None
        return not (self._array.waiting or self._busy)

    def _on_delivered(self, slot: OwnedLease, ended: TaskEnded) -> None:
        if not self._is_stopped:
            self._array.set_assigned(ended.task)
            if self._backlog:
                self._backlog.mark_changed(ended.task)
            self._record(slot, slot.received, list(filter(None, [self._array.end_attempt(ended)])))
            self._outbox.defer(self._dispatch)

    def _is_wanted_back(self, slot: OwnedLease) -> bool:
        assert self.lease_client
        due = self.lease_client.response.fair_share
        is_spare = due is not None and len(self.lease_client.leases) - len(self._leaving) > due
        # A lease that nobody else could use comes straight back, and each new one has a cost.
        has_had_turn = self._clock.now - slot.granted_at >= self._clock.heartbeat_s
        return slot.lease.id in self.lease_client.recalled or (is_spare and has_had_turn)

    def _record(self, slot: OwnedLease, heard: int, items: list[journal.JournalItem]) -> None:
        if not self._is_finishing:
            entry = journal.UpdatesReceived(slot.lease.id, slot.lease.node, heard, tuple(items))
            self.replicator.append(entry, partial(self._on_stored, slot, entry))

    def _on_stored(self, slot: OwnedLease, entry: journal.UpdatesReceived) -> None:
        self._tally.add(entry)
        if self.lease_client:
            self.lease_client.mark_stored(slot, entry.updates_received)
            self._touch(slot)

    def _touch(self, slot: OwnedLease) -> None:
        self._touched[slot] = None
        self._outbox.defer(self._dispatch)

    def _touch_all(self) -> None:
        self._touched.update(dict.fromkeys(self._ready))
        self._outbox.defer(self._dispatch)

    def _dispatch(self) -> None:
        tenancy, array, gang = self.lease_client, self._array, self._gang
        if tenancy is None or self._is_stopped:
            return
        is_ending = self._is_cancelled or array.is_done or (gang is not None and array.has_failure)
        if gang and not tenancy.is_recovering:
            started = gang.start_or_regroup(tenancy, self._ready, is_cancelled=self._is_cancelled)
            self._touched.update(dict.fromkeys(started))
        if is_stopping := is_ending or (gang is not None and gang.is_regrouping):
            self._touched.update(dict.fromkeys(self._ready))
        touched, self._touched = self._touched, {}
        for slot in touched:
            if slot in self._ready:
                self._tend(tenancy, slot, is_stopping)
        if gang and not tenancy.leases:
            gang.is_regrouping = False
        if is_ending and not (self._busy or tenancy.is_recovering):
            tenancy.close()
            self.lease_client, self._is_finishing = None, True
            self.replicator.append(journal.JobFinished(), self._finalise)
        elif is_ending or tenancy.is_recovering or (gang and tenancy.leases):
            tenancy.request_more(0)
        else:
            self._ask_for_leases(tenancy)

    def _ask_for_leases(self, tenancy: LeaseClient) -> None:
        array, plan = self._array, self._plan
        unready = len(tenancy.leases) - len(self._ready)
        waiting = array.waiting + (len(self._backups.wanted) if self._backups else 0)
        tenancy.request_more(min(waiting - unready, plan.parallel - len(tenancy.leases)))
        tenancy.set_avoided(self._backups.avoid if self._backups and not array.waiting else ())
        if self._backlog:
            self._backlog.send_changes(self._backups.extra_attempts() if self._backups else ())
            tenancy.backlog_serial = self._backlog.serial

    def _tend(self, tenancy: LeaseClient, slot: OwnedLease, is_stopping: bool) -> None:
        now = self._clock.now
        if is_stopping:
            tenancy.set_action(slot, list(slot.orders), "kill")
        elif slot.is_evicted or slot in self._leaving:
            tenancy.set_action(slot, list(slot.orders), "withdraw")
        elif slot.orders and now - self._ready[slot] > self._clock.heartbeat_s / 2:
            # One task has turned out long, and those behind it may as well run elsewhere.
            tenancy.set_action(slot, list(slot.orders)[1:], "withdraw")
        elif not (tenancy.is_recovering or self._gang) and (
            slot in self._busy or len(self._busy) < self._plan.parallel
        ):
            self._ready[slot] = self._ready[slot] if slot.orders else now
            self._give_work(tenancy, slot)
        if slot.orders:
            self._busy.add(slot)
            return
        self._busy.discard(slot)
        if slot.stored == slot.received and not tenancy.is_recovering:
            self._let_go(slot)
            tenancy.release(slot)

    def _give_work(self, tenancy: LeaseClient, slot: OwnedLease) -> None:
        array, plan, number = self._array, self._plan, slot.lease.input
        if not (self._backlog or self._backups or plan.output):
            count = self._queue_depth(len(tenancy.leases)) - len(slot.orders)
            tenancy.run_tasks(slot, array.take(count), plan.command)
            return
        if slot.orders:
            return
        among = self._backlog.tasks_of(number) if self._backlog else range(plan.tasks)
        tasks = array.take_among(among) if self._backlog else array.take(1)
        if self._backups and not tasks:
            tasks = self._backups.take(slot.lease.node, among)
        given = plan.inputs[number] if tasks and number is not None else None
        provision = StagingRequest(given, self._access, bool(plan.output))
        tenancy.run_tasks(slot, tasks, plan.command, provision if given or plan.output else None)
        if self._backups:
            for order in slot.orders.values():
                self._backups.on_started(slot, order)

    def _queue_depth(self, leases: int) -> int:
        if self._mean_s is None:
            return 1
        ahead = min(AHEAD_S / max(self._mean_s, 1e-6), AHEAD_MAX, self._array.waiting / leases)
        return 1 + int(ahead)

    def _let_go(self, slot: OwnedLease) -> None:
        self._ready.pop(slot, None)
        self._busy.discard(slot)
        self._leaving.discard(slot)

    def _finalise(self) -> None:
        self._is_final = True
        self._outbox.defer(self.replicator.push)
