"""A class's *standing*: the weight that puts it level with the busy classes on one node.

With templates or past use, fractions follow who is busy, and only the root knows them. A class that
the root hasn't heard of must not wait for a grant. Nor should a user's shell, which wants almost
nothing, have a thousandth of the node when it starts a command. Both get their standing.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping

from rackbank.policy.classes import Policy, ancestry, parent_of

REMEMBERED_STANDINGS_MAX = 4.0
"""An idle class's remembered weight is at most this multiple of its standing. It may date from a
time when the class had the node to itself."""


def standings(policy: Policy, busy: Collection[str]) -> dict[str, float]:
    """Each leaf's weight, if the `busy` leaves' weights are their shares and add up to 1."""
    shares, competing, largest = policy.relative_share, defaultdict[str, float](float), {}
    for name in sorted({each for leaf in busy for each in ancestry(leaf)}):
        competing[parent_of(name)] += shares[name]
    for parent, children in policy.children.items():
        largest[parent] = max([shares[name] for name in children], default=1.0)
    weights = {"": 1.0}
    for name in policy.classes:
        parent = parent_of(name)
        weights[name] = weights[parent] * shares[name] / (competing[parent] or largest[parent])
    # A weight above the whole node's would only make the others coarser.
    return {leaf: min(weights[leaf], 1.0) for leaf in policy.leaves}


def raise_to_standing(
    weights: dict[str, float],
    standing: Mapping[str, float],
    planned: Collection[str],
    active: Collection[str],
) -> None:
    """Raises all weights to their standing, except those of the busy classes that are `planned`."""
    parts = sum([standing[name] for name in planned])
    scale = sum([weights[name] for name in planned]) / parts if parts else 1.0
    for name, weight in weights.items():
        if name in standing and name not in planned:
            least = min(scale * standing[name], 1.0)
            most = weight if name in active else REMEMBERED_STANDINGS_MAX * least
            weights[name] = max(least, min(weight, most))
