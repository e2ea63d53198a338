"""Serves `drain` and `members forget`, which wait until the members' records are safe."""

from rackbank.common.aliases import Json
from rackbank.common.errors import Failure
from rackbank.common.rpc import Coroutine
from rackbank.common.serialization import as_dict
from rackbank.scheduling.access import AccessControl
from rackbank.scheduling.environment import MemberView, SchedulerClock
from rackbank.scheduling.jobs.messages import ReplicaReview, ReviewReplicas
from rackbank.scheduling.leases.messages import User
from rackbank.scheduling.local_requests import ReviewMembers
from rackbank.scheduling.rpc import call_root


def review_members(
    clock: SchedulerClock,
    member: MemberView,
    permissions: AccessControl,
    user: User,
    request: ReviewMembers,
) -> Coroutine[Json]:
    if request.forget and not permissions.is_operator(user):
        raise Failure("only root may have the replicas of forgotten members replaced at once")
    review = ReviewReplicas(request.names, request.forget, request.stopped)
    return as_dict((yield from call_root(clock, member, review, ReplicaReview)))
