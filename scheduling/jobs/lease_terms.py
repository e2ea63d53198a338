"""The terms on which a job's master asks for leases, and how many tasks it sends to each."""

from rackbank.scheduling.environment import MemberView, SchedulerClock
from rackbank.scheduling.jobs.messages import Job, JobSpec
from rackbank.scheduling.leases import task_queue
from rackbank.scheduling.leases.messages import AllocateRequest

LIFETIMES_PER_LOSS = 3
"""A lease outlives its master by this many times `lost_after`, so the next master can take it."""
LIFETIME_S_MIN = 30.0
AHEAD_S = 4 * task_queue.BATCH_S
AHEAD_MAX = 256
"""A lease's queue holds about `AHEAD_S` of work, and at most this many tasks."""


def first_request(
    job: Job, epoch: int, clock: SchedulerClock, member: MemberView, backlog_serial: int
) -> AllocateRequest:
    """A master's request before it knows how many leases it wants."""
    lifetime_s = max(LIFETIME_S_MIN, LIFETIMES_PER_LOSS * member.policy.jobs.lost_after)
    age_s = max(0.0, clock.wall_s - job.submitted_at)
    terms = job.id, epoch, job.user, job.spec.resources, 0, lifetime_s, age_s
    return AllocateRequest(*terms, backlog_serial=backlog_serial)


def queue_depth(spec: JobSpec, mean_task_s: float | None, waiting_per_lease: float) -> int:
    """How many tasks a lease should have, the running one included."""
    if mean_task_s is None or spec.max_failures:  # Few must run beyond that limit.
        return 1
    return 1 + int(min(AHEAD_S / max(mean_task_s, 1e-6), AHEAD_MAX, waiting_per_lease))
