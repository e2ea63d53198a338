"""`events`: what has happened in the cluster, the oldest first."""

from rackbank.common.serialization import as_dict
from rackbank.hierarchy.chronicle import KEPT_MAX, in_order
from rackbank.hierarchy.context import Context
from rackbank.hierarchy.errands import SILENCE_PERIODS, Call, Errand
from rackbank.hierarchy.signed.describing import signings_on
from rackbank.hierarchy.wire.local import GetEvents, Result
from rackbank.hierarchy.wire.requests import Tell, Told


def events(context: Context, request: GetEvents) -> Errand[Result]:
    """The root's, or in its absence a successor's, with this member's own."""
    limit = min(request.limit, 2 * KEPT_MAX)
    known, is_whole = set(context.chronicle.entries), False
    for address in context.posts.addresses(0):
        (reply,) = yield [Call(address, Tell(latest=limit), SILENCE_PERIODS * context.period_s)]
        if isinstance(reply, Told):
            known, is_whole = known.union(reply.happenings), True
            break
    # The documents themselves say who signed them, even if no chronicle does.
    noted = {(each.kind, each.subject, each.time) for each in known}
    signed = signings_on(context.shelf)
    known.update(each for each in signed if (each.kind, each.subject, each.time) not in noted)
    ordered = in_order(sorted(known, key=lambda each: (len(each.subject), each.subject, each.kind)))
    recent = [as_dict(each) for each in ordered if each.time >= request.since]
    return Result({"events": recent[max(0, len(recent) - limit) :], "whole": is_whole})
