"""Has a task's output written back from its node, after which its result may count."""

from collections.abc import Callable

from rackbank.hierarchy.wire.requests import Done, Problem
from rackbank.scheduling.context import Context
from rackbank.scheduling.errands import Call, Errand
from rackbank.scheduling.node.task_queue import Ended
from rackbank.scheduling.wire import data
from rackbank.scheduling.wire.jobs import Job
from rackbank.scheduling.wire.leases import Lease


def deliver(
    context: Context,
    job: Job,
    access: dict[str, str],
    lease: Lease,
    ended: Ended,
    urgency: Callable[[], bool | None],
) -> Errand[Ended]:
    """How the attempt ended, all told. `urgency` gives None once nobody cares."""
    reader = data.Reader(job.user, lease.service_class, access)
    assert job.plan.output
    digits = len(str(job.plan.tasks - 1))
    target, heard_at = f"{job.plan.output.rstrip('/')}/{ended.task:0{digits}}", context.now
    while (is_urgent := urgency()) is not None:
        question = data.Deliver(job.id, ended.attempt, reader, target, is_urgent)
        match (yield Call(lease.address, question)):
            case Done():
                return ended
            case Problem(text):
                return ended._replace(outcome="unwritten", detail=text[:500])
            case None if context.now - heard_at > context.policy.jobs.lost_after:
                detail = f"node {lease.node} stopped answering before its output was written"
                return ended._replace(outcome="lost", detail=detail)
            case None:
                pass
            case _:
                heard_at = context.now
    return ended._replace(outcome="killed")
