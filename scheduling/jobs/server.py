"""The jobs that one member stores: it answers requests about them, and elects and runs masters."""

import random
from collections.abc import Iterable
from dataclasses import dataclass

from rackbank.common.errors import listed
from rackbank.common.rpc import Coroutine, ErrorReply, HandlerTable
from rackbank.hierarchy.wire.requests import Done
from rackbank.scheduling import limits
from rackbank.scheduling.departures import REPLICA_TIMEOUT_HEARTBEATS
from rackbank.scheduling.directory_sync import SyncSender
from rackbank.scheduling.environment import MemberView, SchedulerClock, SchedulerOutbox
from rackbank.scheduling.events import EraseJob, SaveJob, StoredJob
from rackbank.scheduling.jobs import messages
from rackbank.scheduling.jobs.directory import without_master
from rackbank.scheduling.jobs.election import campaign
from rackbank.scheduling.jobs.finished import JobCopier, KeptJob, least_missed
from rackbank.scheduling.jobs.master import JobMaster
from rackbank.scheduling.jobs.messages import AppendEntriesReply, JobStatus, NotFound, RetryLater
from rackbank.scheduling.jobs.orders import (
    CopyJob,
    DropJob,
    FetchJob,
    FetchRecord,
    JobChunk,
    ParkJob,
    StopJob,
    UndoReplacement,
)
from rackbank.scheduling.jobs.replica import MASTER_TIMEOUT_HEARTBEATS, JobReplica
from rackbank.scheduling.jobs.reporter import JobReporter, summarize
from rackbank.scheduling.jobs.speculation import SpeculationRule
from rackbank.scheduling.links import JobServerRequest, PeerReply, RepairOrder, ToJobServer
from rackbank.scheduling.rpc import Call, SchedulerRpc, Wait

ELECTION_TIMEOUT_HEARTBEATS = MASTER_TIMEOUT_HEARTBEATS + 1
ABANDON_HEARTBEATS = 2 * ELECTION_TIMEOUT_HEARTBEATS
"""A replica cancels a job by itself only after it has heard no master for this long."""
STAND_ASIDE_HEARTBEATS = 3 * ELECTION_TIMEOUT_HEARTBEATS
"""How long a replica that shouldn't be the master leaves the elections to the others."""
UNCONFIRMED_HEARTBEATS = 60
"""After this long, and again as often, a replica asks whether an unconfirmed job has begun."""
RESTORE_HEARTBEATS = 10
"""The time between searches for a lost record, while the replicas that may have it are silent."""
LONG_POLL_HEARTBEATS = 1.0
CAMPAIGNS_PER_TICK = 100
RECOVERED_AWAKE = 100
"""After a restart, any more jobs that have started nothing are parked until the root wakes them."""
ROOT_CHECK_HEARTBEATS = 10
"""How often a member with parked jobs makes sure that the root is one that can wake them."""


@dataclass(eq=False)
class JobServer:
    """Owns a member's job replicas and masters, and keeps the root's directory of them current."""

    _clock: SchedulerClock
    _outbox: SchedulerOutbox
    _member: MemberView
    _rng: random.Random
    _rpc: SchedulerRpc
    _sync: SyncSender
    _rule: SpeculationRule

    def __post_init__(self) -> None:
        self._services = self._clock, self._outbox, self._member, self._rpc
        self.unfinished: dict[str, JobReplica] = {}
        self._awake: dict[str, JobReplica] = {}
        """The unfinished jobs that aren't parked. A tick looks at no others."""
        self._root_checked_at = self._clock.now
        self.finished: dict[str, JobReplica] = {}
        self.masters: dict[str, JobMaster] = {}
        self._fresh: set[str] = set()
        """Jobs stored since the agent started, for which no master can have begun yet."""
        self._confirmed, self._campaigning = set[str](), set[str]()
        self._restoring: set[JobReplica] = set()
        self._synced: dict[str, tuple[float, messages.JobProgress]] = {}
        storage = self._replica, self._kept, self._erase, self._add
        self._reporter = JobReporter(self._outbox, self._member.name, self._sync, self._summary_of)
        self._copier = JobCopier(*self._services, *storage, self._reporter.send_dropped)
        self._listener = self._on_change
        """One object for all replicas, as each mention of a method makes another."""
        from_frontend = messages.ConfirmJob | messages.WatchJob | messages.AbortJob
        self._handlers = HandlerTable[PeerReply](
            messages.RequestVote | FetchJob | FetchRecord | from_frontend,
            {
                FetchJob: JobReplica.fetch,
                FetchRecord: JobReplica.give_record,
                messages.RequestVote: self._vote,
                messages.ConfirmJob: self._confirm,
                messages.WatchJob: self._watch,
                messages.AbortJob: self._cancel,
            },
        )

    def recover(self, stored: Iterable[StoredJob]) -> None:
        for each in stored:
            replica = self._add_abridged(each)
            if len(self._awake) > RECOVERED_AWAKE and replica.length and replica.is_queued:
                del self._awake[replica.job.id]
                replica.park()
        if self.unfinished or self.finished:
            self._sync.next_serial()  # The root will miss that sync, and ask for a whole one.

    def tick(self) -> None:
        clock, summaries = self._clock, []
        for job, master in list(self.masters.items()):
            if master.replicator.must_step_down:
                self._outbox.log("master_resigned", warning=True, job=job)
                self._stop_master(job)
                continue
            master.tick()
            synced_at, synced = self._synced.get(job, (0.0, None))
            replica = self.unfinished[job]
            if replica.progress != synced or clock.now - synced_at >= 2 * clock.heartbeat_s:
                self._synced[job] = clock.now, replica.progress
                summaries.append(summarize(replica))
        for job, replica in self._awake.items():
            if job not in self._synced and self._is_confirmed(replica):
                self._synced[job] = clock.now, replica.progress
                summaries.append(summarize(replica))
        self._reporter.send(*summaries)
        self._reporter.tick()
        if clock.has_passed(ROOT_CHECK_HEARTBEATS, self._root_checked_at):
            self._root_checked_at = clock.now
            self._rpc.start(self._check_root())
        campaigns = 0
        for job, replica in list(self._awake.items()):
            silence_s = clock.now - max(replica.heard_at, replica.created_at)
            if job in self.masters or job in self._campaigning:
                continue
            is_overdue = silence_s > ELECTION_TIMEOUT_HEARTBEATS * clock.heartbeat_s
            if is_overdue and self._is_confirmed(replica):
                if len(self._awake) > CAMPAIGNS_PER_TICK:  # Its next turn comes after the others'.
                    self._awake[job] = self._awake.pop(job)
                self._rpc.start(self._campaign_and_back_off(replica))
                if (campaigns := campaigns + 1) == CAMPAIGNS_PER_TICK:
                    break
            elif silence_s > UNCONFIRMED_HEARTBEATS * clock.heartbeat_s:
                self._rpc.start(self._erase_if_abandoned(replica))

    def send_full_sync(self, *, in_pieces: bool) -> None:
        jobs = *self._awake, *self.unfinished, *self.finished
        self._reporter.begin_whole_sync(jobs, in_pieces=in_pieces)

    def on_message(self, address: str, message: ToJobServer) -> None:
        name, replica = self._member.name, self._replica(message.job)
        if isinstance(message, RepairOrder):
            self._on_order(message, replica)
            return
        theirs = message.replica_set if isinstance(message, messages.AppendEntries) else None
        if replica and replica.predates(theirs):
            self._erase(replica)
            return
        if replica is None:
            if isinstance(message, messages.AppendEntries):
                missing = AppendEntriesReply(message.job, name, message.epoch, None, "missing")
                self._outbox.send(address, missing)
            return
        if not replica.knows(message.sender, theirs):
            return
        replica.note_addresses({message.sender: address})
        if isinstance(message, messages.AppendEntries):
            is_later = message.progress.is_final or message.epoch > replica.record.promised
            if is_later and message.sender != name:
                self._stop_master(message.job)
            replica.on_append(message)
        elif master := self.masters.get(message.job):
            master.replicator.on_reply(message)
        elif replica.record.final and not message.fault:
            is_behind = message.length is not None and message.length < replica.length
            replica.send_finished_journal(message.sender, message.length if is_behind else None)

    def answer(self, request: JobServerRequest) -> Coroutine[PeerReply]:
        if isinstance(request, messages.StoreJob):
            return (yield from self._store(request.record))
        if (replica := self._replica(request.job)) is None:
            return NotFound()
        is_begun = replica.record.final or self._is_confirmed(replica)
        if isinstance(request, FetchJob) and not is_begun:
            return NotFound()  # See `_erase_if_abandoned`.
        return (yield from self._handlers.dispatch(request, replica))

    def _on_order(self, order: RepairOrder, replica: JobReplica | None) -> None:
        master = self.masters.get(order.job)
        if isinstance(order, CopyJob):
            self._copier.on_order(order)
        elif replica is None:
            pass
        elif isinstance(order, ParkJob):
            if order.after is not None:
                self._rpc.start(replica.await_only(order.after))
            (self._park if order.is_parked else self._wake)(replica)
        elif isinstance(order, DropJob):
            if replica.replica_set.serial < order.serial:
                self._erase(replica)
        elif isinstance(order, StopJob):
            self._rpc.start(self._stop(replica, alone=True))
        elif order.serial != replica.replica_set.serial or replica.record.final:
            pass
        elif isinstance(order, UndoReplacement):
            self._stop_master(order.job)
            self._rpc.start(replica.undo_replacement(order))
        elif not order.new:
            is_safe = order.is_stopped or replica.was_master
            if is_safe and replica.addresses.keys() == {order.old, self._member.name}:
                self._stop_master(order.job)
                self._rpc.start(replica.go_on_alone())
        elif master and order.old == self._member.name:
            self._stop_master(order.job)
            self._rpc.start(self._stand_aside(order.job))
        elif master:
            master.replicator.replace_replica(order)

    def _park(self, replica: JobReplica) -> None:
        job, master = replica.job.id, self.masters.get(replica.job.id)
        # A job that was woken to be cancelled needs time to elect a master.
        is_wanted = not self._clock.has_passed(ABANDON_HEARTBEATS, replica.woken_at)
        if job in self._awake and replica.is_queued and not is_wanted:
            if master:
                client = master.lease_client
                if not client or client.leases or client.is_recovering:
                    return
                if not master.replicator.is_settled:
                    return
                client.close()
            self._stop_master(job)
            del self._awake[job]
            self._confirmed.difference_update([job] if replica.length else [])
            replica.park()
            self._reporter.send(summarize(replica))

    def _wake(self, replica: JobReplica) -> None:
        if replica.is_parked and not replica.record.final:
            replica.is_parked, replica.woken_at = False, self._clock.now
            self._awake[replica.job.id] = replica
            self._reporter.send(summarize(replica))

    def _check_root(self) -> Coroutine[None]:
        """A root of release 0.5 wakes nothing, and shows itself by knowing nothing of copies."""
        if parked := next((job for job in self.unfinished if job not in self._awake), None):
            reply = yield Call(self._member.root, messages.FindJobs(parked))
            if isinstance(reply, messages.JobsFound) and any(not e.copy for e in reply.summaries):
                for replica in self.unfinished.values():
                    self._wake(replica)

    def _replica(self, job: str) -> JobReplica | None:
        return self.unfinished.get(job) or self.finished.get(job)

    def _is_confirmed(self, replica: JobReplica) -> bool:
        has_begun = replica.length or replica.record.catch_up_length or replica.record.promised > 1
        return bool(has_begun) or replica.job.id in self._confirmed

    def _summary_of(self, job: str) -> messages.JobSummary | None:
        replica = self._replica(job)
        is_listed = replica and (replica.record.final or self._is_confirmed(replica))
        return summarize(replica) if replica and is_listed else None

    def _add(self, stored: StoredJob) -> JobReplica:
        return self._add_abridged(stored.abridged())

    def _add_abridged(self, stored: StoredJob) -> JobReplica:
        replica = JobReplica(*self._services, stored, self._listener)
        if not stored.record.final:
            self._awake[replica.job.id] = replica
        (self.finished if stored.record.final else self.unfinished)[replica.job.id] = replica
        return replica

    def _erase(self, replica: JobReplica, *, has_room: bool = True) -> bool:
        """False if the replica is writing, and so can't be erased now."""
        if not replica.close():
            return False
        self._retire(job := replica.job.id)
        self.finished.pop(job, None)
        self._rpc.submit(EraseJob(job))
        self._reporter.send_dropped(job, has_room=has_room)
        return True

    def _erase_if_abandoned(self, replica: JobReplica) -> Coroutine[None]:
        """Erases what an interrupted submission left, unless another member knows that it began.

        A silent replica is awaited until the root would replace it. This copy has no entry and no
        vote, so to erase it is safe in any case, and a master would restore it.
        """
        self._campaigning.add(job := replica.job.id)
        calls = [Call(address, FetchJob(job)) for address in replica.peer_addresses]
        found, *replies = yield [Call(self._member.root, messages.FindJobs(job)), *calls]
        is_listed = isinstance(found, messages.JobsFound) and found.summaries
        is_overdue = self._clock.has_passed(REPLICA_TIMEOUT_HEARTBEATS, replica.created_at)
        if self.unfinished.get(job) is not replica or self._is_confirmed(replica):
            pass
        elif is_listed or any(isinstance(each, JobChunk) for each in replies):
            self._confirmed.add(job)
        elif is_overdue or all(isinstance(each, NotFound) for each in replies):
            self._erase(replica)
        yield Wait(UNCONFIRMED_HEARTBEATS, replica.changed)
        self._campaigning.discard(job)

    def _restore(self, replica: JobReplica) -> Coroutine[None]:
        """Tries until a lost record is back. If no replica has the command, the job fails."""
        self._restoring.add(replica)
        while replica.record_loss and self._replica(replica.job.id) is replica:
            yield from replica.restore_record()
            if replica.record_loss == "replaceable":
                self._erase(replica)
            elif replica.record_loss == "permanent" and replica.record.final:
                break
            elif replica.record_loss == "permanent" and not replica.has_live_master:
                disks = f"the disk of {listed([*replica.addresses])}"
                yield from replica.abandon("failed", f"its command was lost from {disks}")
            yield Wait(
                RESTORE_HEARTBEATS if replica.record_loss in ("unanswered", "unsaved") else 1
            )
        self._restoring.discard(replica)

    def _kept(self) -> list[KeptJob]:
        return [KeptJob.of(each.record, each.committed) for each in self.finished.values()]

    def _store(self, record: messages.JobRecord) -> Coroutine[PeerReply]:
        job, name = record.job, self._member.name
        known = self._replica(job.id)
        if known and known.predates(record.replica_set) and self._erase(known):
            known = None
        if known:
            is_same = (known.job.user, known.job.submitted_at) == (job.user, job.submitted_at)
            return Done() if is_same else ErrorReply("another job has that id")
        if job.id in self._copier.active:
            return RetryLater()
        if name not in job.replicas:
            return ErrorReply("another member has that address now")
        if (yield SaveJob(record)) is None:
            return ErrorReply(f'member "{name}" couldn\'t store the job; check its disk')
        if not self._replica(job.id):
            self._add(StoredJob(record, (), 0))
            self._fresh.update([] if record.catch_up_length else [job.id])
        return Done()

    def _vote(self, replica: JobReplica, request: messages.RequestVote) -> Coroutine[PeerReply]:
        if replica.predates(request.replica_set):
            self._erase(replica)
        elif replica.knows(request.candidate, request.replica_set):
            return (yield from replica.vote(request))
        return messages.VoteReply(False, 0)

    def _cancel(self, replica: JobReplica, request: messages.AbortJob) -> Coroutine[PeerReply]:
        if request.uid not in (0, replica.job.user.uid):
            return _denied(replica, "cancel it")
        yield from self._stop(replica, alone=request.alone)
        return (yield from self._watch(replica, messages.WatchJob(request.job, 0, wait=True)))

    def _stop(self, replica: JobReplica, *, alone: bool) -> Coroutine[None]:
        if replica.is_parked and not replica.record.final:
            self._wake(replica)
            self._rpc.start(self._campaign_and_back_off(replica))
        heard_at = max(replica.heard_at, replica.created_at, replica.woken_at)
        if master := self.masters.get(replica.job.id):
            master.cancel()
        elif alone and self._clock.has_passed(ABANDON_HEARTBEATS, heard_at):
            yield from replica.abandon("cancelled")

    def _confirm(self, replica: JobReplica, _: messages.ConfirmJob) -> Coroutine[PeerReply]:
        job = replica.job
        if not replica.record.final:
            self._confirmed.add(job.id)
        is_first = next(iter(job.replicas)) == self._member.name and job.id in self._fresh
        self._fresh.discard(job.id)
        if is_first:
            yield from self._start_master(replica, 1)
        deadline = self._clock.after(LONG_POLL_HEARTBEATS)
        while not replica.committed and self._clock.now < deadline:
            yield Wait(LONG_POLL_HEARTBEATS, replica.changed)
        committed = replica.committed
        return JobStatus(summarize(replica), committed) if committed else RetryLater()

    def _watch(self, replica: JobReplica, watch: messages.WatchJob) -> Coroutine[PeerReply]:
        offset = watch.offset
        if offset is not None and watch.uid not in (0, replica.job.user.uid):
            return _denied(replica, "read its output")
        is_up_to_date = offset is None or offset >= replica.committed
        if watch.wait and is_up_to_date and not replica.record.final:
            yield Wait(LONG_POLL_HEARTBEATS, replica.changed)
        spec = yield from replica.spec_for(watch)
        summary, committed = summarize(replica), replica.committed
        if not (replica.record.final or replica.has_live_master):
            summary = without_master(summary, is_parked=replica.is_parked)
        data = b"" if offset is None else (yield from replica.read(offset, committed))
        if offset is not None and offset < committed and not data:
            return RetryLater()
        return JobStatus(summary, committed, data, spec)

    def _stand_aside(self, job: str) -> Coroutine[None]:
        self._campaigning.add(job)
        yield Wait(STAND_ASIDE_HEARTBEATS)
        self._campaigning.discard(job)

    def _campaign_and_back_off(self, replica: JobReplica) -> Coroutine[None]:
        self._campaigning.add(replica.job.id)
        if epoch := (yield from campaign(self._member, self._outbox, replica)):
            yield from self._start_master(replica, epoch)
        yield Wait(self._rng.uniform(0.5, 2.5))
        self._campaigning.discard(replica.job.id)

    def _start_master(self, replica: JobReplica, epoch: int) -> Coroutine[None]:
        job, spec = replica.job.id, (yield from replica.read_spec())
        if spec and self.unfinished.get(job) is replica and replica.record.promised == epoch:
            self._outbox.log("master_began", job=job, epoch=epoch)
            self._stop_master(job)
            self._wake(replica)
            replica.led_epoch = epoch
            self.masters[job] = JobMaster(*self._services, replica, epoch, self._rule, spec)
            self._reporter.send(summarize(replica))

    def _stop_master(self, job: str) -> None:
        self._synced.pop(job, None)
        if master := self.masters.pop(job, None):
            master.stop()

    def _retire(self, job: str) -> None:
        self._stop_master(job)
        self._fresh.discard(job)
        self._confirmed.discard(job)
        self._awake.pop(job, None)
        self.unfinished.pop(job, None)

    def _on_change(self, replica: JobReplica) -> None:
        if self._replica(replica.job.id) is not replica:
            return
        if replica.record_loss and replica not in self._restoring:
            self._outbox.log("record_lost", warning=True, job=replica.job.id)
            self._rpc.start(self._restore(replica))
        if replica.record.final:
            self._retire(replica.job.id)
            self.finished[replica.job.id] = replica
            self._outbox.defer(self._make_room)
        self._reporter.send(summarize(replica))

    def _make_room(self) -> None:
        size = sum(each.committed for each in self.finished.values())
        if len(self.finished) <= limits.FINISHED_JOBS_MAX and size <= limits.FINISHED_BYTES_MAX:
            return
        for job in [*least_missed(self._kept(), self._clock.wall_s)]:
            self._erase(self.finished[job], has_room=False)


def _denied(replica: JobReplica, action: str) -> ErrorReply:
    owner = replica.job.user.label
    return ErrorReply(f"job {replica.job.id} is {owner}'s; only they and root may {action}")
