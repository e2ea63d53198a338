"""Has a task's output written back from its node, after which its result may count."""

from collections.abc import Callable

from rackbank.common.rpc import Coroutine
from rackbank.hierarchy.wire.requests import Done, Problem
from rackbank.scheduling.environment import (
    MemberView,
    SchedulerClock,
)
from rackbank.scheduling.errands import Call
from rackbank.scheduling.node.task_queue import Ended
from rackbank.scheduling.wire import data
from rackbank.scheduling.wire.jobs import Job
from rackbank.scheduling.wire.leases import Lease


def deliver(
    clock: SchedulerClock,
    member: MemberView,
    job: Job,
    access: dict[str, str],
    lease: Lease,
    ended: Ended,
    urgency: Callable[[], bool | None],
) -> Coroutine[Ended]:
    """How the attempt ended, all told. `urgency` gives None once nobody cares."""
    reader = data.Reader(job.user, lease.service_class, access)
    assert job.plan.output
    digits = len(str(job.plan.tasks - 1))
    target, heard_at = f"{job.plan.output.rstrip('/')}/{ended.task:0{digits}}", clock.now
    while (is_urgent := urgency()) is not None:
        question = data.Deliver(job.id, ended.attempt, reader, target, is_urgent)
        match (yield Call(lease.address, question)):
            case Done():
                return ended
            case Problem(text):
                return ended._replace(outcome="unwritten", detail=text[:500])
            case None if clock.now - heard_at > member.policy.jobs.lost_after:
                detail = f"node {lease.node} stopped answering before its output was written"
                return ended._replace(outcome="lost", detail=detail)
            case None:
                pass
            case _:
                heard_at = clock.now
    return ended._replace(outcome="killed")
