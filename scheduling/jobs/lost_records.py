"""A replica's search for its job's spec, once its own record has turned out missing or damaged.

The replica still has its vote and its set of replicas in memory, and lacks only the spec, which
never changes. So it writes the record again and stays a voter. To erase the copy instead would
cost the job its majority, if another replica were being replaced just then.
"""

from collections.abc import Collection, Iterable
from typing import Literal

from rackbank.common.rpc import Coroutine, ErrorReply, Until
from rackbank.scheduling.jobs.messages import JobRecord, RetryLater
from rackbank.scheduling.jobs.orders import FetchRecord, JobChunk
from rackbank.scheduling.rpc import Call

TIMEOUT_HEARTBEATS = 3.0

RecordLoss = Literal["", "unsaved", "restorable", "unanswered", "replaceable", "permanent"]
"""What the last search for a lost record found, or "" if the record isn't lost.

unsaved        The disk failed to store the job's end. The spec isn't lost.
restorable     Another replica gave the spec, or none has been asked yet.
unanswered     A replica that may have the spec didn't answer.
replaceable    Only a whole new copy will do: the job has ended, or a replica is of release 0.5.
permanent      No replica can give the spec.
"""


def find_record(ours: JobRecord, addresses: Iterable[str]) -> Coroutine[JobRecord | RecordLoss]:
    """Another replica's record, whose spec can complete `ours`, or else why there is none."""

    def usable(replies: Collection[object]) -> list[JobRecord]:
        """A finished job's spec lacks the environment, which an unfinished one needs."""
        return [each for each in _records_in(replies) if ours.final or not each.final]

    calls = [Call(address, FetchRecord(ours.job.id), TIMEOUT_HEARTBEATS) for address in addresses]
    replies = yield Until(calls, lambda replies: bool(usable(replies)))
    if found := usable(replies):
        return found[0]
    has_ended = any(not each.is_provisional for each in _records_in(replies))
    if not ours.final and (has_ended or any(isinstance(each, ErrorReply) for each in replies)):
        return "replaceable"
    return "unanswered" if any(isinstance(e, RetryLater | None) for e in replies) else "permanent"


def _records_in(replies: Collection[object]) -> list[JobRecord]:
    return [each.record for each in replies if isinstance(each, JobChunk) and each.record]
