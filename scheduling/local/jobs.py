"""Submits, lists, follows and cancels jobs, for a local user."""

import random
from dataclasses import replace

from rackbank.common.aliases import Json
from rackbank.common.rpc import Coroutine
from rackbank.common.serialization import as_dict
from rackbank.hierarchy.wire.requests import Done
from rackbank.scheduling.access import AccessControl
from rackbank.scheduling.asking import PATIENCE_BEATS, ask_root, new_id, raise_problem
from rackbank.scheduling.environment import (
    MemberView,
    SchedulerClock,
)
from rackbank.scheduling.errands import Call, Wait
from rackbank.scheduling.limits import FINISHED_JOBS_MAX
from rackbank.scheduling.wire import jobs, local
from rackbank.scheduling.wire.leases import User
from rackbank.topology.text.inputs import BadInput, Failure

ROUNDS_MAX = 4
STORING_BEATS = 3.0
_REMEMBERED_MAX = 256


class LocalJobs:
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

    def submit(self, user: User, plan: jobs.Plan) -> Coroutine[Json]:
        self._permissions.check(user, plan.need.service_class)
        if plan.need.together and plan.parallel < plan.tasks:
            raise BadInput("tasks that run together can't be held to fewer at once; drop one")
        if plan.need.together and (plan.inputs or plan.output or plan.command.is_watched):
            raise BadInput("--together doesn't go with --input, --output or --speculate; drop one")
        if plan.inputs and plan.tasks % len(plan.inputs):
            raise BadInput("each input must have as many tasks as the others")
        job = yield from self._store(user, plan)
        self._remember(job.id, job.holders)
        seen = yield from self._ask_until(job.id, jobs.Confirm(job.id))
        if seen is None:
            raise Failure(
                f"the members that hold job {job.id} stopped answering; it may yet run, so see "
                "`rackbank jobs` before you submit it again"
            )
        size = job.plan.need.size
        return described(seen.summary) | {"cpus": size.millicores / 1000, "memory": size.memory}

    def latest(self, limit: int) -> Coroutine[Json]:
        found = yield from ask_root(self._clock, self._member, jobs.Find(None, limit), jobs.Found)
        summaries = sorted(found.summaries, key=lambda each: (each.submitted_at, each.id))
        return {"jobs": [described(each) for each in summaries]}

    def follow(self, user: User, follow: local.Follow) -> Coroutine[Json]:
        """Without a `job` in it, the answer says that none of the holders could be reached."""
        watch = jobs.Watch(follow.job, user.uid, follow.offset, follow.wait)
        if (seen := (yield from self._ask_any(follow.job, watch))) is None:
            holders = list(self._holders.pop(follow.job, ()))
            yield Wait(1.0 if follow.wait else 0.0)
            return {"holders": holders}
        return {"job": described(seen.summary), "committed": seen.committed, "data": seen.data}

    def cancel(self, user: User, job: str) -> Coroutine[Json]:
        deadline = self._clock.now + 2 * PATIENCE_BEATS * self._clock.heartbeat_s
        while self._clock.now < deadline:
            seen = yield from self._ask_until(job, jobs.Cancel(job, user.uid))
            if seen and seen.summary.progress.is_final:
                return described(seen.summary)
        raise Failure(f"job {job} hasn't stopped yet; see `rackbank jobs {job}`, and try again")

    def _store(self, user: User, plan: jobs.Plan) -> Coroutine[jobs.Job]:
        """Until all its holders have it, nothing runs, so each round can start afresh."""
        avoid = list[str]()
        for _ in range(ROUNDS_MAX):
            admit = jobs.Admit(user, plan.need, plan.tasks, is_job=True, avoid=tuple(avoid))
            admitted = yield from ask_root(self._clock, self._member, admit, jobs.Admitted)
            filled, holders = replace(plan, need=admitted.need), admitted.holders
            job = jobs.Job(new_id(self._rng, 10), filled, user, holders, self._clock.wall_s)
            hold = jobs.Hold(jobs.Record(job))
            replies = yield [Call(address, hold, STORING_BEATS) for address in holders.values()]
            failing = [
                name for name, reply in zip(holders, replies, strict=True) if reply != Done()
            ]
            if not failing:
                return job
            avoid += failing
        raise Failure(f"{', '.join(avoid)} couldn't store the job; see their logs and disks")

    def _ask_until(
        self, job: str, question: jobs.Confirm | jobs.Cancel
    ) -> Coroutine[jobs.Seen | None]:
        deadline = self._clock.now + PATIENCE_BEATS * self._clock.heartbeat_s
        while self._clock.now < deadline:
            if seen := (yield from self._ask_any(job, question)):
                return seen
            yield Wait(0.5)
        return None

    def _ask_any(
        self, job: str, question: jobs.Confirm | jobs.Cancel | jobs.Watch
    ) -> Coroutine[jobs.Seen | None]:
        if job not in self._holders:
            found = yield from ask_root(self._clock, self._member, jobs.Find(job), jobs.Found)
            if not found.summaries:
                raise BadInput(
                    f"there is no job {job}; `rackbank jobs` lists those that there are, and each "
                    f"member keeps the last {FINISHED_JOBS_MAX:,} that it held"
                )
            self._remember(job, found.summaries[0].holders, found.summaries[0].progress.master)
        best = None
        for name, address in list(self._holders[job].items()):
            raise_problem(reply := (yield Call(address, question, 2.5)))
            if isinstance(reply, jobs.Seen):
                progress, best = reply.summary.progress, best or reply
                if not (progress.master or progress.is_final or isinstance(question, jobs.Confirm)):
                    continue  # It may be the only one that is cut off.
                # A holder may go on naming a master for a while after that has died.
                is_tried = progress.master in _before(name, self._holders.get(job, {}))
                first = name if progress.is_final or is_tried else progress.master or name
                self._remember(job, reply.summary.holders, first)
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


def described(summary: jobs.Summary) -> Json:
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
        "holders": list(summary.holders),
        "submitted_at": summary.submitted_at,
    }
