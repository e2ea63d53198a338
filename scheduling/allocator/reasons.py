"""Why a request is waiting, in words for its user."""

from collections.abc import Collection, Sequence

from rackbank.common.errors import listed, quoted
from rackbank.scheduling.allocator import drf
from rackbank.scheduling.allocator.holders import LeaseHolders
from rackbank.scheduling.allocator.requests import LeaseRequest, spec_matches


def pending_reason(
    request: LeaseRequest,
    holders: LeaseHolders,
    full: Sequence[str],
    spent: Collection[str],
    *,
    is_short: bool,
) -> str:
    """`full` has the classes whose `max` holds the request back, and `spent` have no allowance."""
    pool, resources, count = request.pool, request.resources, request.next_grant_count
    if not request.outstanding:
        inputs = "1 input" if request.staging == 1 else f"{request.staging:,} inputs"
        return f"{inputs} must first be staged" if request.staging else ""
    if full:
        why = ", and has used up its allowance" if full[0] in spent else ""
        how = ", so leases are being preempted" if request.is_preempting else ""
        whose = holders.in_class(request, full[0])
        return f"class {quoted(full[0])} is at its max{why}{how}{whose}"
    size, slots = resources.size, drf.slots_for(pool, request)
    wanted = f"{count:,} leases of {size} at once" if count > 1 else str(size)
    refusing = [name for name in request.declined_until if request.refusals[name]]
    if slots < count and refusing:
        return f"its leases are refused by {listed(refusing)}; see `rackbank status` and the log"
    if slots < count and request.declined_until:
        return "it has declined every node that suits it"
    if slots < count:
        return f"no open node can hold {wanted}{_closed_nodes(request)}"
    whose = holders.on_nodes(request)
    if request.bad_nodes:
        whose += f"; it avoids {listed(request.bad_nodes)}, where other jobs keep failing"
    if slots <= len(request.leases):
        return "it has every node that suits it"
    if request.reserved:
        how = "leases are being preempted" if request.is_preempting else "work has to end"
        names = listed([node.name for node in request.reserved])
        return f"it needs {wanted}, for which {how} on {names}{whose}"
    if request.latest.backlog_serial and pool.has_room_for(size):
        return "it is holding out for nodes that have its inputs"
    if is_short:
        return f"it needs {wanted}, for which other work has to end{whose}"
    if request.leases:
        return f"the cluster is full, and it has its fair share{whose}"
    return f"the cluster is full, and others are ahead of it{whose}"


def _closed_nodes(request: LeaseRequest) -> str:
    """Lists the nodes that could hold the request's lease if they were open."""
    resources = request.resources
    reasons = [
        f"{node.name}: {'it is silent' if node.is_silent else node.heartbeat.closed_reason}"
        for node in request.pool.allowed_nodes(resources)
        if not node.is_open
        and resources.size.fits(node.spec.capacity)
        and spec_matches(node.spec, resources.labels, request.latest.user.uid)
    ]
    return f" ({listed(reasons)[:1000]})" if reasons else ""
