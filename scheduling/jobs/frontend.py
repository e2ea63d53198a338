"""Submits, lists, follows and cancels jobs, for a local user."""

import random
from dataclasses import replace

from rackbank.common.aliases import Json
from rackbank.common.errors import BadInput, Failure
from rackbank.common.rpc import Coroutine, raise_if_error
from rackbank.common.serialization import as_dict
from rackbank.hierarchy.wire.requests import Done
from rackbank.scheduling import local_requests
from rackbank.scheduling.access import AccessControl
from rackbank.scheduling.environment import MemberView, SchedulerClock
from rackbank.scheduling.jobs import messages
from rackbank.scheduling.leases.messages import User
from rackbank.scheduling.limits import FINISHED_JOBS_MAX
from rackbank.scheduling.rpc import ROOT_TIMEOUT_HEARTBEATS, Call, Wait, call_root, new_id

ROUNDS_MAX = 4
STORE_TIMEOUT_HEARTBEATS = 3.0
_REMEMBERED_MAX = 256


class JobFrontend:
    def __init__(
        self,
        clock: SchedulerClock,
        member: MemberView,
        permissions: AccessControl,
        rng: random.Random,
    ) -> None:
        self._clock, self._member, self._permissions, self._rng = clock, member, permissions, rng
        self._holders: dict[str, dict[str, str]] = {}
        """Of the jobs last asked about, the one to try first at the front."""

    def submit(self, user: User, plan: messages.JobSpec) -> Coroutine[Json]:
        self._permissions.check(user, plan.resources.service_class)
        if plan.resources.together and plan.parallel < plan.tasks:
            raise BadInput("tasks that run together can't be held to fewer at once; drop one")
        if plan.resources.together and (plan.inputs or plan.output or plan.command.is_watched):
            raise BadInput("--together doesn't go with --input, --output or --speculate; drop one")
        if plan.inputs and plan.tasks % len(plan.inputs):
            raise BadInput("each input must have as many tasks as the others")
        job = yield from self._store(user, plan)
        self._remember(job.id, job.replicas)
        seen = yield from self._ask_until(job.id, messages.ConfirmJob(job.id))
        if seen is None:
            raise Failure(
                f"the members that hold job {job.id} stopped answering; it may yet run, so see "
                "`rackbank jobs` before you submit it again"
            )
        size = job.spec.resources.size
        return describe_job(seen.summary) | {"cpus": size.millicores / 1000, "memory": size.memory}

    def latest(self, limit: int) -> Coroutine[Json]:
        found = yield from call_root(
            self._clock, self._member, messages.FindJobs(None, limit), messages.JobsFound
        )
        summaries = sorted(found.summaries, key=lambda each: (each.submitted_at, each.id))
        return {"jobs": [describe_job(each) for each in summaries]}

    def follow(self, user: User, follow: local_requests.FollowJob) -> Coroutine[Json]:
        """Without a `job` in it, the answer says that none of the holders could be reached."""
        watch = messages.WatchJob(follow.job, user.uid, follow.offset, follow.wait)
        if (seen := (yield from self._ask_any(follow.job, watch))) is None:
            holders = list(self._holders.pop(follow.job, ()))
            yield Wait(1.0 if follow.wait else 0.0)
            return {"holders": holders}
        return {"job": describe_job(seen.summary), "committed": seen.committed, "data": seen.data}

    def cancel(self, user: User, job: str) -> Coroutine[Json]:
        deadline = self._clock.now + 2 * ROOT_TIMEOUT_HEARTBEATS * self._clock.heartbeat_s
        while self._clock.now < deadline:
            seen = yield from self._ask_until(job, messages.AbortJob(job, user.uid))
            if seen and seen.summary.progress.is_final:
                return describe_job(seen.summary)
        raise Failure(f"job {job} hasn't stopped yet; see `rackbank jobs {job}`, and try again")

    def _store(self, user: User, plan: messages.JobSpec) -> Coroutine[messages.Job]:
        """Until all its holders have it, nothing runs, so each round can start afresh."""
        avoid = list[str]()
        for _ in range(ROUNDS_MAX):
            admit = messages.AdmissionRequest(
                user, plan.resources, plan.tasks, is_job=True, avoid=tuple(avoid)
            )
            admitted = yield from call_root(
                self._clock, self._member, admit, messages.AdmissionReply
            )
            filled, holders = replace(plan, resources=admitted.resources), admitted.replicas
            job = messages.Job(new_id(self._rng, 10), filled, user, holders, self._clock.wall_s)
            hold = messages.StoreJob(messages.JobRecord(job))
            replies = yield [
                Call(address, hold, STORE_TIMEOUT_HEARTBEATS) for address in holders.values()
            ]
            failing = [
                name for name, reply in zip(holders, replies, strict=True) if reply != Done()
            ]
            if not failing:
                return job
            avoid += failing
        raise Failure(f"{', '.join(avoid)} couldn't store the job; see their logs and disks")

    def _ask_until(
        self, job: str, question: messages.ConfirmJob | messages.AbortJob
    ) -> Coroutine[messages.JobStatus | None]:
        deadline = self._clock.now + ROOT_TIMEOUT_HEARTBEATS * self._clock.heartbeat_s
        while self._clock.now < deadline:
            if seen := (yield from self._ask_any(job, question)):
                return seen
            yield Wait(0.5)
        return None

    def _ask_any(
        self, job: str, question: messages.ConfirmJob | messages.AbortJob | messages.WatchJob
    ) -> Coroutine[messages.JobStatus | None]:
        if job not in self._holders:
            found = yield from call_root(
                self._clock, self._member, messages.FindJobs(job), messages.JobsFound
            )
            if not found.summaries:
                raise BadInput(
                    f"there is no job {job}; `rackbank jobs` lists those that there are, and each "
                    f"member keeps the last {FINISHED_JOBS_MAX:,} that it held"
                )
            self._remember(job, found.summaries[0].replicas, found.summaries[0].progress.master)
        best = None
        for name, address in list(self._holders[job].items()):
            raise_if_error(reply := (yield Call(address, question, 2.5)))
            if isinstance(reply, messages.JobStatus):
                progress, best = reply.summary.progress, best or reply
                if not (
                    progress.master
                    or progress.is_final
                    or isinstance(question, messages.ConfirmJob)
                ):
                    continue  # It may be the only one that is cut off.
                # A holder may go on naming a master for a while after that has died.
                is_tried = progress.master in _before(name, self._holders.get(job, {}))
                first = name if progress.is_final or is_tried else progress.master or name
                self._remember(job, reply.summary.replicas, first)
                return reply
        return best

    def _remember(self, job: str, holders: dict[str, str], first: str = "") -> None:
        self._holders.pop(job, None)
        self._holders[job] = dict(sorted(holders.items(), key=lambda each: each[0] != first))
        if len(self._holders) > _REMEMBERED_MAX:
            del self._holders[next(iter(self._holders))]


def _before(name: str, holders: dict[str, str]) -> list[str]:
    names = list(holders)
    return names[: names.index(name)] if name in names else []


def describe_job(summary: messages.JobSummary) -> Json:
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
        "holders": list(summary.replicas),
        "submitted_at": summary.submitted_at,
    }
