"""A replica's campaign to become its job's master. `JobReplica.vote` is the other side."""

from rackbank.common.rpc import Coroutine
from rackbank.scheduling.environment import MemberView, SchedulerOutbox
from rackbank.scheduling.jobs import messages
from rackbank.scheduling.jobs.replica import JobReplica
from rackbank.scheduling.rpc import Call


def campaign(member: MemberView, outbox: SchedulerOutbox, replica: JobReplica) -> Coroutine[int]:
    """Returns the epoch that the replica has won, or 0."""
    job = replica.job
    election = messages.RequestElection(job.id, member.name, tuple(job.replicas))
    if not isinstance(permit := (yield Call(member.root, election)), messages.ElectionPermit):
        return 0
    job, ours = replica.job, replica.replica_set
    replica.note_addresses(permit.addresses)
    others = replica.peer_addresses
    for address in others:  # Announce this member's address, in case a live master has lost it.
        outbox.send(address, messages.AppendEntriesReply(job.id, member.name, 0, None))
    # Nobody grants epoch 0, so a damaged replica at first only learns what the others have.
    epoch, is_furthest = replica.record.promised + 1 if replica.is_sound else 0, False
    for _ in range(2 if permit.granted else 0):
        position = replica.position
        request = messages.RequestVote(job.id, member.name, epoch, position, ours, is_furthest)
        replies = yield [Call(address, request, 1.0) for address in others]
        votes = [each for each in replies if isinstance(each, messages.VoteReply)]
        # The candidate votes last, so that a replica that is cut off never raises its epoch.
        if epoch and sum(vote.granted for vote in votes) + 1 >= job.quorum:
            return epoch if (yield from replica.vote(request)).granted else 0
        if others and all(isinstance(each, messages.NotFound) for each in replies):
            failure = "its other replicas no longer have it, so what became of it isn't known"
            yield from replica.abandon("failed", failure)
        for theirs in filter(None, (vote.replica_set for vote in votes)):
            yield from replica.adopt(theirs)
        # If every copy has been seen, then whatever the furthest lacks is lost for good.
        behind = [vote for vote in votes if vote.position and vote.position <= position]
        is_furthest = len(behind) == len(others) and position == replica.position
        highest = max([replica.record.promised, *(vote.promised for vote in votes)])
        if not (is_furthest or 0 < epoch <= highest):
            return 0
        epoch = highest + 1
    return 0
