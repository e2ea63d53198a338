"""The built-in job master: it runs an array of commands in leases, and journals what they do.

It reuses a lease for task after task without asking the root, and sends brief tasks several at a
time. A runner keeps its news until they are stored, so a master's death repeats no task,
but for one whose output was being written back.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from rackbank.common.rpc import Coroutine
from rackbank.scheduling.environment import (
    MemberView,
    SchedulerClock,
    SchedulerOutbox,
)
from rackbank.scheduling.errands import SchedulerRpc
from rackbank.scheduling.jobs import journal
from rackbank.scheduling.jobs.array import Array, Tally
from rackbank.scheduling.jobs.backlog import Backlog
from rackbank.scheduling.jobs.backups import Backups
from rackbank.scheduling.jobs.delivering import deliver
from rackbank.scheduling.jobs.gang import Gang
from rackbank.scheduling.jobs.late import Rule
from rackbank.scheduling.jobs.replica import Replica
from rackbank.scheduling.jobs.replicating import Replicator
from rackbank.scheduling.limits import JOB_OUTPUT_BYTES_MAX
from rackbank.scheduling.node.task_queue import GATHER_S, Ended, News, Outcome, Printed
from rackbank.scheduling.resources import bytes_in_words
from rackbank.scheduling.staging.inputs import Provision, access_in
from rackbank.scheduling.tenancy import Slot, Tenancy
from rackbank.scheduling.wire.jobs import JobState, Progress
from rackbank.scheduling.wire.leases import TEXT_CHARS_MAX, Ask

LIFETIMES_PER_LOSS = 3
"""A lease outlives its master by this many times `lost_after`, for the next to take it up."""
LIFETIME_S_MIN = 30.0
AHEAD_S = 4 * GATHER_S
AHEAD_MAX = 256
"""A lease is given about this long's work ahead, and at most this many tasks."""
_ITEM_BYTES = 1200
"""More than any item takes, apart from output."""


class Master:
    def __init__(
        self,
        clock: SchedulerClock,
        outbox: SchedulerOutbox,
        member: MemberView,
        rpc: SchedulerRpc,
        replica: Replica,
        epoch: int,
        rule: Rule,
    ) -> None:
        self._clock, self._outbox, self._member, self._rpc = clock, outbox, member, rpc
        self._replica, self._epoch = replica, epoch
        self._plan = plan = replica.job.plan
        self._array, self._tally = Array(plan.tasks, plan.retries), Tally()
        self.replicator = Replicator(clock, outbox, member, rpc, replica, epoch, self.progress)
        self.tenancy: Tenancy | None = None
        has_files = plan.inputs or plan.output
        self._access = access = access_in(plan.command.environment) if has_files else {}
        self._backlog = (
            Backlog(outbox, replica.job, epoch, self._array, access) if plan.inputs else None
        )
        self._backups = Backups(clock, rule) if plan.command.is_watched else None
        self._gang = Gang(self._array, plan.command) if plan.need.together else None
        self._heard: dict[str, int] = {}
        self._output_bytes = 0
        self._mean_s: float | None = None
        self._is_cancelled = self._is_finishing = self._is_stopped = False
        self._is_open = self._is_final = False
        self._ready: dict[Slot, float] = {}
        """Each with when a task last began or ended in it."""
        self._busy: set[Slot] = set()
        self._leaving: set[Slot] = set()
        self._touched: dict[Slot, None] = {}
        rpc.start(self._open())

    def progress(self) -> Progress:
        if not self._is_open:
            return replace(self._replica.progress, master=self._member.name)
        state: JobState = "running" if self._busy or self._array.writing else "waiting"
        reason = ""
        if self._is_final:
            state = "failed" if self._tally.failed else "succeeded"
            state = "cancelled" if self._is_cancelled else state
        elif self.tenancy and self._array.waiting:
            reason = self.tenancy.trouble or self.tenancy.verdict.reason
        # A result is told just before its lease has the next task, which counts already.
        unfinished = self._array.under_way + self._array.waiting
        running = min(len(self._busy) + self._array.writing, unfinished)
        return self._tally.into(
            Progress(
                state, running=running, reason=reason[:TEXT_CHARS_MAX], master=self._member.name
            )
        )

    def cancel(self) -> None:
        if self._is_open and not (self._is_cancelled or self._is_finishing):
            self._is_cancelled = True
            self.replicator.append(journal.Cancelled(), self._touch_all)
            self._touch_all()

    def stop(self) -> None:
        """Its leases are left for the next master."""
        self._is_stopped = True
        self.replicator.stop()
        if self.tenancy:
            self.tenancy.abandon()

    def tick(self) -> None:
        self.replicator.push()
        if self.tenancy:
            self.tenancy.tick()
            if self._backups:
                self._backups.review(is_due=not (self._array.waiting or self.tenancy.is_adopting))
            self._touch_all()

    def on_ready(self, slot: Slot) -> None:
        assert self.tenancy
        self._ready[slot] = self._clock.now
        for order in list(slot.orders.values()):
            if self._array.wants(order.task):
                self._array.adopt(order.task)
                if self._backups:
                    self._backups.began(slot, order)
            else:
                self.tenancy.wish(slot, [order.attempt], "kill")
        self._touch(slot)

    def on_news(self, slot: Slot, news: tuple[News, ...]) -> None:
        items: list[journal.Item] = []
        size, heard = 0, slot.heard - len(news)
        for each in news:
            heard += 1
            size += _ITEM_BYTES + (len(each.data) if isinstance(each, Printed) else 0)
            items += (
                self._within_output_limit(each)
                if isinstance(each, Printed)
                else self._judge(slot, each)
            )
            if size >= journal.ENTRY_BYTES or heard == slot.heard:
                self._record(slot, heard, items)
                items, size = [], 0
        self._touch(slot)

    def on_lost(self, slot: Slot, outcome: Outcome, reason: str) -> None:
        self._let_go(slot)
        orders = list(slot.orders.values())
        for order in orders[1:]:
            self._array.put_back(order.task)
        if orders:
            ended = Ended(orders[0].attempt, orders[0].task, outcome, 0, detail=reason[:500])
            self._record(slot, slot.heard, list(self._judge(slot, ended)))
        if self._gang and not self._ready:
            self._gang.is_regrouping = True
        self._outbox.defer(self._dispatch)

    def on_change(self, slot: Slot | None) -> None:
        if slot:
            self._touch(slot)
        elif self._backlog and self.tenancy and self.tenancy.verdict.lacks_backlog:
            self._backlog.tell_whole()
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
        self.replicator.append(journal.Opened(self._epoch), self._begin)

    def _replay(self, entry: journal.Entry) -> None:
        self._is_cancelled |= isinstance(entry, journal.Cancelled)
        self._is_finishing |= isinstance(entry, journal.Finished)
        if isinstance(entry, journal.Heard):
            self._heard[entry.lease] = entry.count_heard
            self._tally.add(entry)
            for item in entry.items:
                if isinstance(item, journal.Counted | journal.Retried):
                    self._array.apply(item)
                elif isinstance(item, Printed):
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
        ask = Ask(job.id, self._epoch, job.user, self._plan.need, 0, lifetime_s, age_s)
        ask = replace(ask, backlog=self._backlog.serial if self._backlog else 0)
        self.tenancy, self._heard = (
            Tenancy(self._clock, self._outbox, self._member, ask, self, self._heard),
            {},
        )
        self._dispatch()

    def _within_output_limit(self, printed: Printed) -> Iterator[journal.Item]:
        if self._output_bytes < JOB_OUTPUT_BYTES_MAX:
            self._output_bytes += len(printed.data)
            yield printed
            if self._output_bytes >= JOB_OUTPUT_BYTES_MAX:
                limit = bytes_in_words(JOB_OUTPUT_BYTES_MAX)
                yield journal.Remark(f"the job's output reached {limit}; the rest is dropped")

    def _judge(self, slot: Slot, ended: Ended) -> Iterator[journal.Item]:
        if ended.outcome != "withdrawn" and slot in self._ready:
            self._ready[slot] = self._clock.now
            mean_s = ended.seconds if self._mean_s is None else self._mean_s
            self._mean_s = mean_s + (ended.seconds - mean_s) / 8
            if self._is_wanted_back(slot):
                self._leaving.add(slot)
            if self.tenancy and ended.outcome == "lost" and ended.detail:
                self.tenancy.shun(slot.lease.node, f"couldn't start a task: {ended.detail}")
                self._leaving.add(slot)
        if item := self._settle(slot, ended):
            yield item
        if self._gang and not isinstance(item, journal.Counted):
            self._gang.is_regrouping = True
            self._touch_all()

    def _settle(self, slot: Slot, ended: Ended) -> journal.Item | None:
        array, task = self._array, ended.task
        if self._backlog:
            self._backlog.touch(task)
        if self._backups and self.tenancy:
            rivals = self._backups.ended(ended)
            if not array.wants(task) or (rivals and not ended.succeeded):
                return None if ended.outcome == "withdrawn" else journal.Outrun(ended)
            if self.tenancy.is_adopting and not ended.succeeded and ended.outcome != "withdrawn":
                array.put_back(task)  # It may have a rival, in a lease that is yet to be heard of.
                return journal.Outrun(ended)
            for attempt, rival in rivals.items():
                self.tenancy.wish(rival, {attempt} & rival.orders.keys(), "kill")
        if not (self._plan.output and ended.succeeded and array.wants(task)):
            return array.judge(ended)
        array.set_writing(task)
        coroutine = deliver(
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

    def _on_delivered(self, slot: Slot, ended: Ended) -> None:
        if not self._is_stopped:
            self._array.adopt(ended.task)
            if self._backlog:
                self._backlog.touch(ended.task)
            self._record(slot, slot.heard, list(filter(None, [self._array.judge(ended)])))
            self._outbox.defer(self._dispatch)

    def _is_wanted_back(self, slot: Slot) -> bool:
        assert self.tenancy
        due = self.tenancy.verdict.due
        is_spare = due is not None and len(self.tenancy.slots) - len(self._leaving) > due
        # A lease that nobody else could use comes straight back, and each new one has a cost.
        has_had_turn = self._clock.now - slot.granted_at >= self._clock.heartbeat_s
        return slot.lease.id in self.tenancy.recalled or (is_spare and has_had_turn)

    def _record(self, slot: Slot, heard: int, items: list[journal.Item]) -> None:
        if not self._is_finishing:
            entry = journal.Heard(slot.lease.id, slot.lease.node, heard, tuple(items))
            self.replicator.append(entry, partial(self._on_stored, slot, entry))

    def _on_stored(self, slot: Slot, entry: journal.Heard) -> None:
        self._tally.add(entry)
        if self.tenancy:
            self.tenancy.mark_stored(slot, entry.count_heard)
            self._touch(slot)

    def _touch(self, slot: Slot) -> None:
        self._touched[slot] = None
        self._outbox.defer(self._dispatch)

    def _touch_all(self) -> None:
        self._touched.update(dict.fromkeys(self._ready))
        self._outbox.defer(self._dispatch)

    def _dispatch(self) -> None:
        tenancy, array, gang = self.tenancy, self._array, self._gang
        if tenancy is None or self._is_stopped:
            return
        is_ending = self._is_cancelled or array.is_done or (gang is not None and array.has_failure)
        if gang and not tenancy.is_adopting:
            started = gang.keep_whole(tenancy, self._ready, is_cancelled=self._is_cancelled)
            self._touched.update(dict.fromkeys(started))
        if is_stopping := is_ending or (gang is not None and gang.is_regrouping):
            self._touched.update(dict.fromkeys(self._ready))
        touched, self._touched = self._touched, {}
        for slot in touched:
            if slot in self._ready:
                self._tend(tenancy, slot, is_stopping)
        if gang and not tenancy.slots:
            gang.is_regrouping = False
        if is_ending and not (self._busy or tenancy.is_adopting):
            tenancy.close()
            self.tenancy, self._is_finishing = None, True
            self.replicator.append(journal.Finished(), self._finalise)
        elif is_ending or tenancy.is_adopting or (gang and tenancy.slots):
            tenancy.want(0)
        else:
            self._ask_for_leases(tenancy)

    def _ask_for_leases(self, tenancy: Tenancy) -> None:
        array, plan = self._array, self._plan
        unready = len(tenancy.slots) - len(self._ready)
        waiting = array.waiting + (len(self._backups.wanted) if self._backups else 0)
        tenancy.want(min(waiting - unready, plan.parallel - len(tenancy.slots)))
        tenancy.keep_off(self._backups.avoid if self._backups and not array.waiting else ())
        if self._backlog:
            self._backlog.tell_changes(self._backups.extra_attempts() if self._backups else ())
            tenancy.backlog = self._backlog.serial

    def _tend(self, tenancy: Tenancy, slot: Slot, is_stopping: bool) -> None:
        now = self._clock.now
        if is_stopping:
            tenancy.wish(slot, list(slot.orders), "kill")
        elif slot.is_evicted or slot in self._leaving:
            tenancy.wish(slot, list(slot.orders), "withdraw")
        elif slot.orders and now - self._ready[slot] > self._clock.heartbeat_s / 2:
            # One task has turned out long, and those behind it may as well run elsewhere.
            tenancy.wish(slot, list(slot.orders)[1:], "withdraw")
        elif not (tenancy.is_adopting or self._gang) and (
            slot in self._busy or len(self._busy) < self._plan.parallel
        ):
            self._ready[slot] = self._ready[slot] if slot.orders else now
            self._give_work(tenancy, slot)
        if slot.orders:
            self._busy.add(slot)
            return
        self._busy.discard(slot)
        if slot.stored == slot.heard and not tenancy.is_adopting:
            self._let_go(slot)
            tenancy.release(slot)

    def _give_work(self, tenancy: Tenancy, slot: Slot) -> None:
        array, plan, number = self._array, self._plan, slot.lease.input
        if not (self._backlog or self._backups or plan.output):
            count = self._queue_depth(len(tenancy.slots)) - len(slot.orders)
            tenancy.order(slot, array.take(count), plan.command)
            return
        if slot.orders:
            return
        among = self._backlog.tasks_of(number) if self._backlog else range(plan.tasks)
        tasks = array.take_among(among) if self._backlog else array.take(1)
        if self._backups and not tasks:
            tasks = self._backups.take(slot.lease.node, among)
        given = plan.inputs[number] if tasks and number is not None else None
        provision = Provision(given, self._access, bool(plan.output))
        tenancy.order(slot, tasks, plan.command, provision if given or plan.output else None)
        if self._backups:
            for order in slot.orders.values():
                self._backups.began(slot, order)

    def _queue_depth(self, leases: int) -> int:
        if self._mean_s is None:
            return 1
        ahead = min(AHEAD_S / max(self._mean_s, 1e-6), AHEAD_MAX, self._array.waiting / leases)
        return 1 + int(ahead)

    def _let_go(self, slot: Slot) -> None:
        self._ready.pop(slot, None)
        self._busy.discard(slot)
        self._leaving.discard(slot)

    def _finalise(self) -> None:
        self._is_final = True
        self._outbox.defer(self.replicator.push)
