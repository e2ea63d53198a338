"""Chooses the scale of the weights among instances, such as the logins in `user.slice`.

Only ratios matter among the busy users. The scale decides how fine their weights are, and how a
cgroup of the default weight fares beside them: a new login, an idle user who starts a command, or
root. A thread of such a cgroup always gets most of a CPU, or else as much as before adoption.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from rackbank.banking.adoption.units import CgroupClaim
from rackbank.banking.water_filling import clamp

WEIGHT_PER_CPU = 0.25
"""What the busy siblings may weigh on each CPU, as a part of the default weight, if they are scaled
up. A thread of the default weight then gets 80% of a CPU."""
STEPS_MIN = 40
"""A smaller weight is rounded by over 1%."""
CPUS_PER_DEFAULT_WEIGHT = 32
"""Kernels that divide a weight among CPUs round each part. This leaves 32 steps on each."""


class KernelWeights(NamedTuple):
    """A node's CPUs, and its kernel's default weight, highest weight and `kernel_rule`."""

    cpus: float
    default_weight: int
    highest_weight: int
    per_thread: bool


def among_instances(
    siblings: Sequence[CgroupClaim],
    relative: Sequence[float],
    unmanaged: float,
    kernel: KernelWeights,
) -> float:
    """The kernel's weight that stands for 1 in `relative`, which has the siblings' weights.

    `unmanaged` is the demand of the siblings that are in no class.
    """
    pairs = list(zip(siblings, relative, strict=True))
    busy = [weight * min(1.0, each.demand) for each, weight in pairs]
    # The kernel's rule can't be learned from a hog that is alone, so the worse rule is assumed.
    threads = [max(1.0, e.runnable) if len(siblings) == 1 else e.multiplier for e in siblings]
    if not (load := sum(weight * count for weight, count in zip(busy, threads, strict=True))):
        return kernel.default_weight
    room = WEIGHT_PER_CPU * kernel.cpus / load
    # Where threads multiply weights, they are scaled down, but not below those of single threads.
    least, most = min(1.0, max(room, sum(busy) / load)), max(1.0, room / max(1.0, unmanaged))
    if not (competing := [(each, weight) for each, weight in pairs if each.wants_more]):
        return least * kernel.default_weight
    smallest = min(weight for _, weight in competing)
    needed = STEPS_MIN / kernel.default_weight / smallest
    if not kernel.per_thread:
        needed = max(needed, *(e.runnable / CPUS_PER_DEFAULT_WEIGHT / w for e, w in competing))
    largest = max(weight for _, weight in competing)
    unit = min(clamp(needed, least, most) * kernel.default_weight, kernel.highest_weight / largest)
    if 1 <= smallest * unit < STEPS_MIN:  # The smallest suffer most from rounding, so spare them.
        return math.floor(smallest * unit + 1e-6) / smallest
    return unit
