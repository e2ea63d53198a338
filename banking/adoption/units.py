"""What the planners know about each unit (adopted cgroup), and about the cgroups above it."""

from collections.abc import Iterable
from dataclasses import dataclass

from rackbank.banking.bandwidth import Bandwidth
from rackbank.policy.matching import cgroup_parent

REQUEST_MARGIN = 1.05
"""A pod is planned this multiple of its request. Weights and quotas are right only within a few
percent either way, and a request is a promise."""


def pod_floor(request: float | None, demand: float) -> float:
    """The CPUs that a pod gets whatever its class's share and `max` are."""
    return min(REQUEST_MARGIN * (request or 0.0), demand)


@dataclass(frozen=True, slots=True)
class UnitDemand:
    """One unit's demand and usage, in CPUs. A unit without a class is unmanaged."""

    path: str
    service_class: str | None
    demand: float
    usage: float
    runnable: float = 0.0
    """The mean number of its threads that run or wait for a CPU."""
    is_instance: bool = False
    """Whether its class comes from a template."""
    request: float | None = None
    """The CPUs that Kubernetes has promised a pod. None for any other unit."""

    @property
    def may_idle(self) -> bool:
        return self.is_instance or self.request is not None

    @property
    def floor(self) -> float:
        return pod_floor(self.request, self.demand)


def with_ancestors(work: Iterable[UnitDemand]) -> set[str]:
    """The paths of some units, and of the cgroups above them."""
    paths = set[str]()
    for each in work:
        path = each.path
        while path not in paths:
            paths.add(path)
            path = cgroup_parent(path)
    return paths


@dataclass(slots=True)
class CgroupState:
    """One adopted cgroup's original and current weight and quota. Weights are the kernel's."""

    original_weight: int
    original_quota: float | None = None
    """The tightest quota that others have set on the cgroup, or above it."""
    weight: int | None = None
    quota: Bandwidth | None = None
    """The weight and the quota are None until rackbank sets them."""


@dataclass(slots=True)
class CgroupClaim:
    """The claim of one managed cgroup: a unit in a class, or a branch that contains such a unit."""

    path: str
    group: str
    """A unit's class, or a branch's own path. Errors within one group cancel each other."""
    original: float
    """The weight before adoption, as a multiple of the default weight."""
    demand: float
    due: float
    """The CPUs that the cgroup should get, which are at most its demand."""
    claim: float
    runnable: float
    """The runnable threads in and beneath the cgroup, up to the node's CPUs."""
    multiplier: float = 1.0
    """What the kernel multiplies the weight by."""
    divisor: float = 1.0
    """What the claim is divided by for that. It is larger for work that may wake many threads."""
    is_instance: bool = False
    """Whether the cgroup is an instance's unit, or a login that holds such units."""
    request: float = 0.0
    is_unmanaged: bool = False
    """Whether it is a pod in no class. Its weight is never lowered."""
    is_own_group: bool = False
    """Whether the dead band judges it apart from its `group`, as for a pod near its request."""

    @property
    def wants_more(self) -> bool:
        return self.demand > self.due * 1.001
