"""Why a request waits, in words for its user."""

from collections.abc import Callable

from rackbank.scheduling.allocator import placing
from rackbank.scheduling.allocator.fair.dues import slots_for
from rackbank.scheduling.allocator.pool import Pool
from rackbank.scheduling.allocator.requests import Request, suits
from rackbank.topology.text.inputs import listed, quoted


def why_waiting(
    pool: Pool, request: Request, is_at_max: Callable[[Request], bool], *, is_short: bool
) -> str:
    need, held = request.ask.need, pool.count_of(request.owner)
    if not request.outstanding:
        inputs = "1 input" if request.staging == 1 else f"{request.staging:,} inputs"
        return f"{inputs} must first be staged" if request.staging else ""
    count = request.at_once
    wanted = f"{count:,} leases of {need.size} at once" if count > 1 else str(need.size)
    if is_at_max(request):
        return f"class {quoted(need.service_class)} is at its max"
    slots = slots_for(pool, request)
    if slots < count and request.filters:
        return "it has declined every node that suits it"
    if slots < count:
        return f"no open node can hold {wanted}{_closures(pool, request)}"
    if slots <= held:
        return "it has every node that suits it"
    if request.reserved:
        how = "leases are being preempted on" if request.is_preempting else "work has to end on"
        return f"it needs {wanted}, for which {how} {listed([n.name for n in request.reserved])}"
    if request.ask.backlog and placing.fits_anywhere(pool, need.size):
        return "it is holding out for nodes that have its inputs"
    if is_short:
        return f"it needs {wanted}, for which other work has to end"
    if held:
        return "the cluster is full, and it has its fair share"
    return "the cluster is full, and others are ahead of it"


def _closures(pool: Pool, request: Request) -> str:
    need = request.ask.need
    closures = [
        f"{node.name}: {'it is silent' if node.is_silent else node.stock.closed}"
        for node in placing.allowed_nodes(pool, need)
        if not node.is_open
        and need.size.fits(node.stock.supply.capacity)
        and suits(node.stock.supply, need.labels, request.ask.user.uid)
    ]
    return f" ({listed(closures)[:1000]})" if closures else ""
