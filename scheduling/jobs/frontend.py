"""Serves a local user's requests to submit, list, follow and cancel jobs."""

import random
from dataclasses import dataclass, field, replace

from rackbank.common.aliases import Json
from rackbank.common.errors import BadInput, Failure
from rackbank.common.rpc import Coroutine, raise_if_error
from rackbank.common.serialization import as_dict
from rackbank.hierarchy.wire.requests import Done
from rackbank.scheduling import local_requests
from rackbank.scheduling.access import AccessControl
from rackbank.scheduling.environment import MemberView, SchedulerClock, SchedulerOutbox
from rackbank.scheduling.jobs import messages
from rackbank.scheduling.jobs.messages import AbortJob, ConfirmJob, JobStatus, WatchJob
from rackbank.scheduling.jobs.orders import DropJob
from rackbank.scheduling.jobs.search import search_jobs
from rackbank.scheduling.jobs.spec import ExtendedJobSpec
from rackbank.scheduling.leases.messages import User
from rackbank.scheduling.limits import FINISHED_JOBS_MAX
from rackbank.scheduling.rpc import ROOT_TIMEOUT_HEARTBEATS, Call, Wait, call_root, new_id

ROUNDS_MAX = 4
STORE_TIMEOUT_HEARTBEATS = 3.0
_REMEMBERED_MAX = 256
_ReplicaRequest = ConfirmJob | AbortJob | WatchJob


@dataclass(eq=False)
class JobFrontend:
    """The handlers of users' requests about jobs. They call the root and the job's replicas."""

    _clock: SchedulerClock
    _outbox: SchedulerOutbox
    _member: MemberView
    _permissions: AccessControl
    _rng: random.Random
    _replicas: dict[str, dict[str, str]] = field(default_factory=dict)
    """The replicas' addresses for recently used jobs, with the one to try first at the front."""

    def submit(self, user: User, spec: messages.JobSpec) -> Coroutine[Json]:
        self._permissions.check(user, spec.resources.service_class)
        if spec.resources.together and spec.parallel < spec.task_count:
            raise BadInput("tasks that run together can't be held to fewer at once; drop one")
        if spec.resources.together and (spec.inputs or spec.output or spec.command.is_watched):
            raise BadInput("--together doesn't go with --input, --output or --speculate; drop one")
        if spec.inputs and spec.tasks % len(spec.inputs):
            raise BadInput("each input must have as many tasks as the others")
        if not spec.task_count:
            raise BadInput("the job has no task to run")
        for earlier in spec.after:
            yield from self._find_one(earlier)
        job = yield from self._store(user, spec.extended_if_needed())
        self._remember(job.id, job.replicas)
        if (status := (yield from self._retry_replicas(job.id, ConfirmJob(job.id)))) is None:
            raise Failure(
                f"the members that hold job {job.id} stopped answering; it may yet run, so see "
                "`rackbank jobs` before you submit it again"
            )
        millicores, memory = job.spec.resources.size
        return describe_job(status.summary) | {"cpus": millicores / 1000, "memory": memory}

    def latest(self, request: local_requests.ListJobs) -> Coroutine[Json]:
        choices = request.user, request.failed, request.is_paged, request.cursor, request.search
        find = messages.FindJobs(None, request.limit, *choices)
        found = yield from call_root(self._clock, self._member, find, messages.JobsFound)
        reply: Json = {"cursor": found.cursor} if found.cursor else {}
        if not request.search:
            summaries = sorted(found.summaries, key=lambda each: (each.submitted_at, each.id))
        elif found.total is not None:
            summaries, reply = [*found.summaries], {"total": found.total, "is_partial": False}
        else:  # The root is of release 0.5, and has sent its latest jobs.
            summaries, total = search_jobs(filter(find.matches, found.summaries), request.search)
            reply = {"total": total, "is_partial": len(found.summaries) >= request.limit}
        jobs = [describe_job(each) for each in summaries]
        return {"jobs": jobs, "leases": [as_dict(each) for each in found.sessions], **reply}

    def follow(self, user: User, follow: local_requests.FollowJob) -> Coroutine[Json]:
        """A reply without the key "job" means that no replica could be reached."""
        watch = WatchJob(follow.job, user.uid, follow.offset, follow.wait, follow.detail)
        if (status := (yield from self._call_replicas(follow.job, watch))) is None:
            replicas = list(self._replicas.pop(follow.job, ()))
            yield Wait(1.0 if follow.wait else 0.0)
            return {"holders": replicas}
        job, spec = describe_job(status.summary), status.spec and as_dict(status.spec)
        return {"job": job, "committed": status.committed, "data": status.data, "spec": spec}

    def cancel(self, user: User, job: str) -> Coroutine[Json]:
        deadline, alone = self._clock.after(2 * ROOT_TIMEOUT_HEARTBEATS), False
        while self._clock.now < deadline:
            status = yield from self._retry_replicas(job, AbortJob(job, user.uid, alone))
            alone = bool(status and not status.summary.progress.master)
            if status and status.summary.progress.is_final:
                return describe_job(status.summary)
        raise Failure(f"job {job} hasn't stopped yet; see `rackbank jobs {job}`, and try again")

    def _find_one(self, job: str) -> Coroutine[messages.JobSummary]:
        find = messages.FindJobs(job)
        found = yield from call_root(self._clock, self._member, find, messages.JobsFound)
        if not found.summaries:
            raise BadInput(
                f"there is no job {job}; `rackbank jobs` lists those that there are, and each "
                f"member keeps the last {FINISHED_JOBS_MAX:,} that it held"
            )
        return found.summaries[0]

    def _store(self, user: User, spec: messages.JobSpec) -> Coroutine[messages.Job]:
        """Stores a job on all its replicas. Nothing runs yet, so a failed round starts afresh."""
        clock, avoid = self._clock, tuple[str, ...]()
        is_extended = isinstance(spec, ExtendedJobSpec)
        for _ in range(ROUNDS_MAX):
            admit = messages.AdmissionRequest(user, spec.resources, spec.task_count, True, avoid)
            admit = replace(admit, is_extended=is_extended)
            admitted = yield from call_root(clock, self._member, admit, messages.AdmissionReply)
            filled, replicas = replace(spec, resources=admitted.resources), admitted.replicas
            job = messages.Job(new_id(self._rng, 10), filled, user, replicas, clock.wall_s)
            store = messages.StoreJob(messages.JobRecord(job))
            replies = yield [Call(to, store, STORE_TIMEOUT_HEARTBEATS) for to in replicas.values()]
            failing = [n for n, reply in zip(replicas, replies, strict=True) if reply != Done()]
            if not failing:
                return job
            for name in sorted(replicas.keys() - failing):  # The copies hold the environment.
                self._outbox.send(replicas[name], DropJob(job.id, serial=1))
            avoid += tuple(failing)
        remedy = "see their logs and disks" + ", and upgrade any of release 0.5" * is_extended
        raise Failure(f"{', '.join(avoid)} couldn't store the job; {remedy}")

    def _retry_replicas(self, job: str, request: _ReplicaRequest) -> Coroutine[JobStatus | None]:
        deadline = self._clock.after(ROOT_TIMEOUT_HEARTBEATS)
        while self._clock.now < deadline:
            if status := (yield from self._call_replicas(job, request)):
                return status
            yield Wait(0.5)
        return None

    def _call_replicas(self, job: str, request: _ReplicaRequest) -> Coroutine[JobStatus | None]:
        if job in self._replicas:
            status = yield from self._call_each(job, request)
            if status and _is_informed(status, request):
                return status
            # The replicas may have been replaced since this member last heard of them.
            found = yield Call(self._member.root, messages.FindJobs(job), 1.0)
            if not (isinstance(found, messages.JobsFound) and found.summaries):
                return status
            if (known := found.summaries[0]).replicas == self._replicas.get(job):
                return _with_reason_of(known, status)
        else:
            known = yield from self._find_one(job)
        self._remember(job, known.replicas, known.progress.master)
        return _with_reason_of(known, (yield from self._call_each(job, request)))

    def _call_each(self, job: str, request: _ReplicaRequest) -> Coroutine[JobStatus | None]:
        best = None
        for name, address in list(self._replicas[job].items()):
            raise_if_error(reply := (yield Call(address, request, 2.5)))
            if isinstance(reply, JobStatus):
                if best is None and job in self._replicas and not reply.summary.progress.master:
                    self._remember(job, self._replicas[job], name)
                progress, best = reply.summary.progress, best or reply
                if not _is_informed(reply, request):
                    continue  # This replica may be the only one that is cut off from the master.
                # A replica may still name a master for a while after that master has died.
                order = list(self._replicas.get(job, ()))
                is_tried = name in order and progress.master in order[: order.index(name)]
                first = name if progress.is_final or is_tried else progress.master or name
                self._remember(job, reply.summary.replicas, first)
                return reply
        return best

    def _remember(self, job: str, replicas: dict[str, str], first: str = "") -> None:
        self._replicas.pop(job, None)
        self._replicas[job] = dict(sorted(replicas.items(), key=lambda each: each[0] != first))
        if len(self._replicas) > _REMEMBERED_MAX:
            del self._replicas[next(iter(self._replicas))]


def _is_informed(status: JobStatus, request: _ReplicaRequest) -> bool:
    """Whether a replica's answer is as good as any other's would be."""
    progress, copy = status.summary.progress, status.summary.copy
    if copy and copy.is_provisional:
        return progress.state == "cancelled"
    return bool(progress.master) or progress.is_final or isinstance(request, ConfirmJob)


def _with_reason_of(known: messages.JobSummary, status: JobStatus | None) -> JobStatus | None:
    """The root sees all the copies, so it knows best why a job has no master."""
    if not status or any(e.progress.master or e.progress.is_final for e in (known, status.summary)):
        return status
    progress = status.summary.progress
    progress = replace(progress, reason=known.progress.reason or progress.reason)
    return replace(status, summary=replace(status.summary, progress=progress))


def describe_job(summary: messages.JobSummary) -> Json:
    """A job as `rackbank jobs --json` shows it."""
    progress = summary.progress
    left = summary.tasks - progress.succeeded - progress.failed
    return {
        "id": summary.id,
        "name": summary.name,
        "user": summary.user or str(summary.uid),
        "class": summary.service_class,
        "tasks": summary.tasks,
        "waiting": 0 if progress.is_final else max(0, left - progress.running),
        **as_dict(progress),
        "speculate": summary.speculates,
        "retry_of": summary.retry_of,
        "holders": list(summary.replicas),
        "submitted_at": summary.submitted_at,
    }
