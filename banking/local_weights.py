"""Local plain weights: the classes' shares, taken only among the classes that are busy on one node.

Ordinary plain weights are fractions of the cluster. With templates or past use, those fractions
follow who is busy, and only the root knows them. But a class that the root hasn't heard of must not
wait for a grant. Nor should a user's shell, which wants almost nothing, have a thousandth of the
node when it starts a command. Both get their local plain weight.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping

from rackbank.policy.classes import Policy, ancestry, parent_of

REMEMBERED_RATIO_MAX = 4.0
"""An idle class's remembered weight is at most this multiple of its local plain weight. It may date
from a time when the class had the node to itself."""


def local_plain_weights(policy: Policy, busy: Collection[str]) -> dict[str, float]:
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


def raise_to_local_weights(
    weights: dict[str, float],
    local: Mapping[str, float],
    planned: Collection[str],
    active: Collection[str],
) -> None:
    """Raises `weights` to the `local` ones in place, except for the classes that are `planned`."""
    parts = sum([local[name] for name in planned])
    scale = sum([weights[name] for name in planned]) / parts if parts else 1.0
    for name, weight in weights.items():
        if name in local and name not in planned:
            least = min(scale * local[name], 1.0)
            most = weight if name in active else REMEMBERED_RATIO_MAX * least
            weights[name] = max(least, min(weight, most))
