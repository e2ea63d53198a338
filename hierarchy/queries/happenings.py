"""`events`: what has happened in the cluster, the oldest first."""

from rackbank.common.rpc import Coroutine
from rackbank.common.serialization import as_dict
from rackbank.hierarchy.chronicle import KEPT_MAX, Chronicle, in_order
from rackbank.hierarchy.errands import SILENCE_PERIODS, Call
from rackbank.hierarchy.signed.describing import signings_on
from rackbank.hierarchy.signed.shelf import Shelf
from rackbank.hierarchy.tree.lineage import TreeView
from rackbank.hierarchy.wire.local import GetEvents, Result
from rackbank.hierarchy.wire.requests import Tell, Told


def get_events(
    view: TreeView, documents: Shelf, event_log: Chronicle, request: GetEvents
) -> Coroutine[Result]:
    """The root's events, or in its absence a successor's, merged with this member's own."""
    limit = min(request.limit, 2 * KEPT_MAX)
    known, is_whole = set(event_log.entries), False
    for address in view.ancestors.addresses(0):
        reply = yield Call(address, Tell(latest=limit), SILENCE_PERIODS * view.settings.period_s)
        if isinstance(reply, Told):
            known, is_whole = known.union(reply.happenings), True
            break
    # The documents themselves say who signed them and when, even if no event log does.
    logged = {(each.kind, each.subject, each.time) for each in known}
    signed = signings_on(documents)
    known.update(each for each in signed if (each.kind, each.subject, each.time) not in logged)
    ordered = in_order(sorted(known, key=lambda each: (len(each.subject), each.subject, each.kind)))
    recent = [as_dict(each) for each in ordered if each.time >= request.since]
    return Result({"events": recent[max(0, len(recent) - limit) :], "whole": is_whole})
