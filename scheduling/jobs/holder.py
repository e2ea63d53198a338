"""The jobs that one member holds. It stands in for a master that has gone, and answers for them."""

import random
from collections.abc import Iterable
from dataclasses import replace
from typing import assert_never

from rackbank.common.rpc import Coroutine
from rackbank.hierarchy.wire.requests import Done, Problem
from rackbank.scheduling import limits
from rackbank.scheduling.allocator.directory import masterless
from rackbank.scheduling.directory_sync import SyncSender
from rackbank.scheduling.environment import (
    MemberView,
    SchedulerClock,
    SchedulerOutbox,
)
from rackbank.scheduling.errands import Call, SchedulerRpc, Wait
from rackbank.scheduling.events import Erase, Kept, Save
from rackbank.scheduling.jobs.late import Rule
from rackbank.scheduling.jobs.master import Master
from rackbank.scheduling.jobs.replica import LOYAL_BEATS, Replica
from rackbank.scheduling.wire import jobs
from rackbank.scheduling.wire.links import AskedOfHolder, Reply, ToHolder

ORPHAN_BEATS = LOYAL_BEATS + 1
UNCONFIRMED_S = 86400.0
"""After this long, a submission that was given up is erased."""
WAIT_BEATS = 1.0


class Holder:
    def __init__(
        self,
        clock: SchedulerClock,
        outbox: SchedulerOutbox,
        member: MemberView,
        rng: random.Random,
        rpc: SchedulerRpc,
        sync: SyncSender,
        rule: Rule,
    ) -> None:
        self._clock, self._outbox, self._member, self._rng = clock, outbox, member, rng
        self._rpc, self._sync, self._rule = rpc, sync, rule
        self.unfinished: dict[str, Replica] = {}
        self.finished: dict[str, Replica] = {}
        """The oldest first."""
        self.masters: dict[str, Master] = {}
        self._fresh: set[str] = set()
        """Stored since this start, so that no master can have begun yet."""
        self._confirmed: set[str] = set()
        self._standing: set[str] = set()
        self._listed: dict[str, tuple[float, jobs.Progress]] = {}

    def recover(self, kept: Iterable[Kept]) -> None:
        for each in sorted(kept, key=lambda each: each.record.job.submitted_at):
            self._add(each)
        if self.unfinished or self.finished:
            self.list_all()

    def tick(self) -> None:
        clock, summaries = self._clock, []
        for job, master in list(self.masters.items()):
            if master.replicator.has_lost_post:
                self._outbox.log("master_resigned", warning=True, job=job)
                self._dismiss(job)
                continue
            master.tick()
            listed_at, listed = self._listed.get(job, (0.0, None))
            if (replica := self.unfinished[job]).progress != listed or (
                clock.now - listed_at >= 2 * clock.heartbeat_s
            ):
                self._listed[job] = clock.now, replica.progress
                summaries.append(replica.summary())
        for job, replica in self.unfinished.items():
            if job not in self._listed and self._is_confirmed(replica):
                self._listed[job] = clock.now, replica.progress
                summaries.append(replica.summary())
        if summaries:
            self._list(*summaries)
        for job, replica in list(self.unfinished.items()):
            silence_s = clock.now - max(replica.heard_at, replica.born_at)
            if job in self.masters or job in self._standing:
                continue
            if self._is_confirmed(replica) and silence_s > ORPHAN_BEATS * clock.heartbeat_s:
                self._rpc.start(self._stand(replica))
            elif silence_s > UNCONFIRMED_S:
                self._rpc.start(self._erase(self.unfinished.pop(job)))

    def list_all(self) -> None:
        replicas = (*filter(self._is_confirmed, self.unfinished.values()), *self.finished.values())
        self._list(*(each.summary() for each in replicas), whole=True)

    def on_message(self, address: str, message: ToHolder) -> None:
        replica = self._replica(message.job)
        if replica is None:
            if isinstance(message, jobs.Append):
                missing = jobs.Appended(
                    message.job, self._member.name, message.epoch, None, "missing"
                )
                self._outbox.send(address, missing)
            return
        if message.sender not in replica.addresses:
            return
        replica.addresses[message.sender] = address
        if isinstance(message, jobs.Append):
            if message.sender != self._member.name and (
                message.progress.is_final or message.epoch > replica.record.promised
            ):
                self._dismiss(message.job)
            replica.on_append(message)
        elif master := self.masters.get(message.job):
            master.replicator.on_appended(message)
        elif replica.record.final and not message.fault:
            is_behind = message.length is not None and message.length < replica.length
            replica.share(message.sender, message.length if is_behind else None)

    def answer(self, question: AskedOfHolder) -> Coroutine[Reply]:
        if isinstance(question, jobs.Hold):
            return (yield from self._hold(question.record))
        if (replica := self._replica(question.job)) is None:
            return jobs.Missing()
        match question:
            case jobs.Claim():
                is_holder = question.candidate in replica.addresses
                return (yield from replica.vote(question)) if is_holder else jobs.Missing()
            case jobs.Confirm():
                return (yield from self._confirm(replica))
            case jobs.Watch():
                return (yield from self._watch(replica, question))
            case jobs.Cancel():
                if question.uid not in (0, replica.job.user.uid):
                    return _not_yours(replica, "cancel it")
                if master := self.masters.get(question.job):
                    master.cancel()
                return (yield from self._watch(replica, jobs.Watch(question.job, 0, wait=True)))
            case _:
                assert_never(question)

    def _replica(self, job: str) -> Replica | None:
        return self.unfinished.get(job) or self.finished.get(job)

    def _is_confirmed(self, replica: Replica) -> bool:
        return bool(replica.length or replica.record.whole_at) or replica.job.id in self._confirmed

    def _add(self, kept: Kept) -> None:
        replica = Replica(
            self._clock, self._outbox, self._member, self._rpc, kept, self._on_concluded
        )
        (self.finished if kept.record.final else self.unfinished)[replica.job.id] = replica

    def _hold(self, record: jobs.Record) -> Coroutine[Reply]:
        job, name = record.job, self._member.name
        if known := self._replica(job.id):
            return Done() if known.job == job else Problem("another job has that id")
        if name not in job.holders:
            return Problem("another member has that address now")
        if (yield Save(record)) is None:
            return Problem(f'member "{name}" couldn\'t store the job; mend its disk')
        if not self._replica(job.id):
            self._add(Kept(record, (), 0))
            self._fresh.update([] if record.whole_at else [job.id])
        return Done()

    def _confirm(self, replica: Replica) -> Coroutine[Reply]:
        job = replica.job
        if not replica.record.final:
            self._confirmed.add(job.id)
        is_first = next(iter(job.holders)) == self._member.name
        if is_first and job.id in self._fresh and replica.record.promised == 1:
            self._lead(replica, 1)
        self._fresh.discard(job.id)
        deadline = self._clock.now + WAIT_BEATS * self._clock.heartbeat_s
        while not replica.committed and self._clock.now < deadline:
            yield Wait(WAIT_BEATS, replica.changed)
        return (
            jobs.Seen(replica.summary(), replica.committed) if replica.committed else jobs.NotNow()
        )

    def _watch(self, replica: Replica, watch: jobs.Watch) -> Coroutine[Reply]:
        offset = watch.offset
        if offset is not None and watch.uid not in (0, replica.job.user.uid):
            return _not_yours(replica, "read its output")
        if (
            watch.wait
            and not replica.record.final
            and (offset is None or offset >= replica.committed)
        ):
            yield Wait(WAIT_BEATS, replica.changed)
        summary, committed = replica.summary(), replica.committed
        if not (replica.record.final or replica.is_loyal):
            summary = masterless(summary)
        data = b"" if offset is None else (yield from replica.read(offset, committed))
        if offset is not None and offset < committed and not data:
            return jobs.NotNow()
        return jobs.Seen(summary, committed, data)

    def _stand(self, replica: Replica) -> Coroutine[None]:
        job = replica.job.id
        self._standing.add(job)
        yield from self._campaign(replica)
        yield Wait(self._rng.uniform(0.5, 2.5))
        self._standing.discard(job)

    def _campaign(self, replica: Replica) -> Coroutine[None]:
        member, job = self._member, replica.job
        apply = jobs.Apply(job.id, member.name, tuple(job.holders))
        if not isinstance(reply := (yield Call(member.root, apply)), jobs.Appointment):
            return
        replica.addresses |= {n: a for n, a in reply.addresses.items() if n in job.holders}
        others = [address for name, address in replica.addresses.items() if name != member.name]
        for address in others:  # This member may have moved, and its master not know where.
            self._outbox.send(address, jobs.Appended(job.id, member.name, 0, None))
        epoch = replica.record.promised + 1
        for _ in range(2 if reply.granted else 0):
            claim = jobs.Claim(job.id, member.name, epoch, replica.position)
            replies = yield [Call(address, claim, 1.0) for address in others]
            votes = [each for each in replies if isinstance(each, jobs.Vote)]
            # Its own vote comes last, so that one that is cut off never raises its epoch.
            if sum(vote.granted for vote in votes) + 1 >= job.quorum:
                if (yield from replica.vote(claim)).granted and job.id in self.unfinished:
                    self._lead(replica, epoch)
                return
            if others and all(isinstance(each, jobs.Missing) for each in replies):
                yield from self._give_up(replica)
            if not votes or (highest := max(vote.promised for vote in votes)) < epoch:
                return
            epoch = highest + 1

    def _give_up(self, replica: Replica) -> Coroutine[None]:
        if not replica.record.final:
            failure = "its other holders no longer have it, so what became of it isn't known"
            final = replace(replica.progress, state="failed", running=0, reason="", failure=failure)
            yield from replica.conclude(final)

    def _lead(self, replica: Replica, epoch: int) -> None:
        self._outbox.log("master_began", job=replica.job.id, epoch=epoch)
        self._dismiss(replica.job.id)
        self.masters[replica.job.id] = Master(
            self._clock, self._outbox, self._member, self._rpc, replica, epoch, self._rule
        )
        self._list(replica.summary())

    def _dismiss(self, job: str) -> None:
        self._listed.pop(job, None)
        if master := self.masters.pop(job, None):
            master.stop()

    def _on_concluded(self, replica: Replica) -> None:
        job = replica.job.id
        self._dismiss(job)
        self._fresh.discard(job)
        self._confirmed.discard(job)
        self.unfinished.pop(job, None)
        self.finished[job] = replica
        dropped, size = [], sum(each.length for each in self.finished.values())
        while len(self.finished) > limits.FINISHED_JOBS_MAX or size > limits.FINISHED_BYTES_MAX:
            oldest = self.finished.pop(next(iter(self.finished)))
            size -= oldest.length
            dropped.append(oldest.job.id)
            self._rpc.start(self._erase(oldest))
        self._list(replica.summary(), dropped=tuple(dropped))

    def _erase(self, replica: Replica) -> Coroutine[None]:
        self._fresh.discard(replica.job.id)
        yield Erase(replica.job.id)

    def _list(
        self, *summaries: jobs.Summary, dropped: tuple[str, ...] = (), whole: bool = False
    ) -> None:
        listing = jobs.Listing(
            self._member.name, self._sync.next_serial(), summaries, dropped, whole
        )
        self._outbox.send_to_root(listing)


def _not_yours(replica: Replica, action: str) -> Problem:
    user = replica.job.user
    return Problem(
        f"job {replica.job.id} is {user.name or user.uid}'s; only they and root may {action}"
    )
