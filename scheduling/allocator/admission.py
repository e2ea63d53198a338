"""Refuses a request that can never be met, and fills in the size of one that can."""

from collections import Counter
from dataclasses import replace

from rackbank.banking.policy.tree import Policy
from rackbank.scheduling.allocator.fair.fairness import headroom
from rackbank.scheduling.allocator.placing import named_nodes
from rackbank.scheduling.allocator.pool import Pool
from rackbank.scheduling.allocator.requests import suits
from rackbank.scheduling.limits import LEASES_PER_NODE_MAX
from rackbank.scheduling.resources import MEMORY_MIN, NOTHING, Size, bytes_in_words, cpus_in_words
from rackbank.scheduling.wire.jobs import Admit
from rackbank.scheduling.wire.leases import Need
from rackbank.topology.text.inputs import BadInput, listed, quoted, suggestion


def admitted(pool: Pool, policy: Policy, admit: Admit) -> Need:
    """Nodes that are down or drained count, since they may come back."""
    need, count = admit.need, admit.count
    sizes = _sizes_of_nodes(pool, need, admit.user.uid)
    whole = NOTHING
    for supply, nodes in pool.all_supplies.items():
        whole = whole.plus(supply.capacity.times(nodes))
    allowed = headroom(policy, need.service_class, whole, {})
    size = _filled_in(need.size, sizes, min(admit.usual_millicores, allowed))
    slots = sum(n * min(size.times_in(each), LEASES_PER_NODE_MAX) for each, n in sizes.items())
    if not slots:
        largest = min(sizes, key=size.share_of)
        raise BadInput(f"no node can ever hold {size}; the nearest has {largest}, so ask for less")
    at_once = count if need.together else 1
    if slots < at_once:
        raise BadInput(
            f"{count:,} leases of {size} can never run together, as the nodes hold {slots:,}; "
            "ask for fewer, or for smaller ones"
        )
    if at_once * size.millicores > allowed:
        raise BadInput(
            f"a max holds class {quoted(need.service_class)} to {cpus_in_words(int(allowed))}, so "
            f"it can never have {cpus_in_words(at_once * size.millicores)} at once; ask for less"
        )
    return replace(need, size=size)


def _sizes_of_nodes(pool: Pool, need: Need, uid: int) -> dict[Size, int]:
    """How many nodes of each size could serve it."""
    for place in need.places:
        if not pool.in_place(place):
            racks = [each for each in pool.by_domain if each.endswith(f"/{place}")]
            known = pool.by_domain if place.startswith("/") else racks or pool.nodes
            raise BadInput(f"the cluster has no {quoted(place)}; {suggestion(place, known)}")
    counts = pool.all_supplies
    if need.strict:
        counts = Counter(node.stock.supply for node in named_nodes(pool, need))
    supplies = [each for each in counts if min(each.capacity) > 0]
    where = f" in {listed(need.places)}" if need.strict else ""
    if not supplies:
        raise BadInput(f"no member{where} has CPUs to lease; name others, or start a node")
    if not any(suits(each, (), uid) for each in supplies):
        raise BadInput(f"no agent{where} runs as root or as you, so none can start your tasks")
    sizes: dict[Size, int] = {}
    for each in supplies:
        if suits(each, need.labels, uid):
            sizes[each.capacity] = sizes.get(each.capacity, 0) + counts[each]
    if not sizes:
        known_labels = sorted({label for each in supplies for label in each.labels})
        remedy = f"there are {listed(known_labels)}" if known_labels else "no node has any"
        raise BadInput(f"no node{where} is labelled {' and '.join(need.labels)}; {remedy}")
    return sizes


def _filled_in(asked: Size, sizes: dict[Size, int], usual: float) -> Size:
    """The usual CPUs, and as great a part of the memory on the node that has the least."""
    if min(asked) < 0 or 0 < asked.memory < MEMORY_MIN:
        raise BadInput(f"a lease needs {bytes_in_words(MEMORY_MIN)} of memory or more")
    largest = max(each.millicores for each in sizes)
    millicores = asked.millicores or max(1, int(min(usual, largest)))
    parts = [e.memory * millicores // e.millicores for e in sizes if e.millicores >= millicores]
    return Size(millicores, asked.memory or max(MEMORY_MIN, min(parts, default=0) >> 20 << 20))
