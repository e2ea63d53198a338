"""What the planners are told about each unit (adopted cgroup)."""

from dataclasses import dataclass

from rackbank.banking.bandwidth import Bandwidth


@dataclass(frozen=True, slots=True)
class UnitDemand:
    """One unit's demand and usage, in CPUs. A unit without a class is unmanaged."""

    path: str
    service_class: str | None
    demand: float
    usage: float
    runnable: float = 0.0
    """The mean number of its threads that run or wait for a CPU."""


@dataclass(slots=True)
class CgroupState:
    """One adopted cgroup's original and current weight and quota. Weights are the kernel's."""

    original_weight: int
    original_quota: float | None = None
    """The tightest quota that others have set on the cgroup, or above it."""
    weight: int | None = None
    quota: Bandwidth | None = None
    """The weight and the quota are None until rackbank sets them."""
