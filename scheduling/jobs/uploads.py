"""The master's side of writing a task's output to the job's output folder."""

from collections.abc import Callable
from dataclasses import dataclass

from rackbank.common.rpc import Coroutine, ErrorReply
from rackbank.hierarchy.wire.requests import Done
from rackbank.scheduling.environment import MemberView, SchedulerClock
from rackbank.scheduling.jobs.messages import Job
from rackbank.scheduling.leases.messages import Lease
from rackbank.scheduling.leases.task_queue import TaskEnded
from rackbank.scheduling.rpc import Call
from rackbank.scheduling.staging.messages import Credentials, UploadOutput


@dataclass(eq=False)
class Uploader:
    """Has nodes upload the outputs of one job's tasks."""

    _clock: SchedulerClock
    _member: MemberView
    _job: Job
    _access: dict[str, str]
    _is_wanted: Callable[[], bool]
    _is_urgent: Callable[[], bool]
    """Whether the job waits for nothing but uploads."""

    def upload(self, lease: Lease, ended: TaskEnded) -> Coroutine[TaskEnded]:
        """Uploads a successful attempt's output, and returns the attempt's outcome."""
        job, clock, heard_at = self._job, self._clock, self._clock.now
        assert job.spec.output
        credentials = Credentials(job.user, lease.service_class, self._access)
        target = f"{job.spec.output.rstrip('/')}/{ended.task:0{len(str(job.spec.tasks - 1))}}"
        while self._is_wanted():
            request = UploadOutput(job.id, ended.attempt, credentials, target, self._is_urgent())
            match (yield Call(lease.address, request)):
                case Done():
                    return ended
                case ErrorReply(text):
                    return ended._replace(outcome="unwritten", detail=text[:500])
                case None if clock.now - heard_at > self._member.policy.jobs.lost_after:
                    detail = f"node {lease.node} stopped answering before its output was written"
                    return ended._replace(outcome="lost", detail=detail)
                case reply if reply is not None:
                    heard_at = clock.now
        return ended._replace(outcome="killed")
