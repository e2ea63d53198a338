"""`Policy`: the tree of service classes, with their shares and limits, and the rules for jobs.

`file.py` builds a policy from TOML. Banking and the scheduler only read it. A class is named by its
path, such as `batch/etl`, and work runs only in the leaves.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from rackbank.common.errors import BadInput, Failure, quoted, suggestion

TOP = ""
"""The name that stands for the parent of the top-level classes."""

ZERO_SHARE = 1e-9
"""The relative share of a class whose share is 0, so that it gets only what its siblings leave."""

PlacementStrategy = Literal["Q", "QF", "QP", "QFP", "greedy", "random"]
"""How tasks are placed: by a variant of Quincy (F for fair, P for preemptive), or by a baseline."""


@dataclass(frozen=True, slots=True)
class CpuAmount:
    """A number of CPUs or, if `relative`, a fraction of the cluster's capacity."""

    value: float
    relative: bool = False

    def cpus(self, capacity: float) -> float:
        return self.value * capacity if self.relative else self.value

    def __str__(self) -> str:
        return f"{self.value * 100:g}%" if self.relative else f"{self.value:g}"


@dataclass(frozen=True, slots=True)
class ServiceClass:
    """One class of work in the policy, with the keys of its table. An unset key is None."""

    name: str
    share: float = 1.0
    """The class's weight relative to its siblings."""
    min: CpuAmount | None = None
    max: CpuAmount | None = None
    """`min` and `max` are the floor and the hard cap on the class's CPUs across the cluster."""
    node_min: float | None = None
    """The fraction of every node that the class gets whenever it wants it."""
    users: tuple[str, ...] | None = None
    groups: tuple[str, ...] | None = None
    """`users` and `groups` say who may run work in the class."""
    match: tuple[tuple[str, tuple[str, ...]], ...] = ()
    """The existing cgroups to adopt, as pairs such as `("units", ("nginx",))`."""
    preempt_after: float | None = None
    """Seconds that the class's jobs wait for their share before other jobs are preempted."""

    def floor(self, capacity: float) -> float:
        return min(self.min.cpus(capacity), self.cap(capacity)) if self.min else 0.0

    def cap(self, capacity: float) -> float:
        return self.max.cpus(capacity) if self.max else math.inf


@dataclass(frozen=True, slots=True)
class JobRules:
    """The policy's `[jobs]` table: who may run jobs, and the scheduler's settings.

    Times are in seconds. docs/scheduling.md describes each key.
    """

    enabled: bool | None = None
    """If this isn't set, jobs are on only in a dev cluster."""
    users: tuple[str, ...] | None = None
    groups: tuple[str, ...] | None = None
    root: bool = False
    grace: float = 10.0
    """Seconds from SIGTERM to SIGKILL, for a task that is preempted."""
    lost_after: float = 10.0
    """How long a silent node keeps its tasks. A longer time lets an agent restart more slowly, but
    delays rerunning a dead node's tasks."""
    offer_timeout: float = 5.0
    placement: PlacementStrategy = "QF"
    rack_rate: float = 1e9
    core_rate: float = 1e8
    """Bits per second that one task can expect within a rack, and across each higher switch."""
    locality_wait: float = 1.0
    archive_reads: int = 4
    archive_timeout: float = 30.0
    cache_lifetime: float = 86400.0
    prices: bool = True


DEFAULT_JOB_RULES = JobRules()


def lists_user(
    table: ServiceClass | JobRules, user: Iterable[str], groups: Iterable[str]
) -> bool | None:
    """Whether the table's `users` or `groups` include a user, or None if it sets neither key."""
    if table.users is None and table.groups is None:
        return None
    return bool({*user} & {*(table.users or ())} or {*groups} & {*(table.groups or ())})


def parent_of(name: str) -> str:
    return name.rpartition("/")[0]


def ancestry(name: str) -> Iterator[str]:
    """The class, then each class above it."""
    while name:
        yield name
        name = parent_of(name)


class Policy:
    """An immutable tree of service classes, which must include every parent, and the job rules."""

    def __init__(self, classes: Iterable[ServiceClass], jobs: JobRules = DEFAULT_JOB_RULES) -> None:
        self.jobs = jobs
        by_name = {each.name: each for each in classes}
        self.children: dict[str, list[str]] = {}
        """The children of each parent, `TOP` included. A leaf has no entry."""
        for name in by_name:
            self.children.setdefault(parent_of(name), []).append(name)
        self.classes = {name: by_name[name] for name in self._descendants(TOP)}
        """Depth first, so that a parent comes before its children."""
        self.leaves = dict.fromkeys(name for name in self.classes if name not in self.children)
        with_max = {name for name, each in by_name.items() if each.max}
        self.capped = frozenset(leaf for leaf in self.leaves if with_max & {*ancestry(leaf)})
        """The leaves that have a `max`, or lie beneath one."""
        self.relative_share: dict[str, float] = {}
        """Each class's share, divided by the total of its own and its siblings' shares."""
        for siblings in self.children.values():
            parts = _relative_shares([by_name[name].share for name in siblings])
            self.relative_share.update(zip(siblings, parts, strict=True))

    def __eq__(self, other: object) -> bool:
        return type(other) is Policy and (self.classes, self.jobs) == (other.classes, other.jobs)

    def __hash__(self) -> int:
        return hash(len(self.classes))

    def _descendants(self, parent: str) -> Iterator[str]:
        for name in self.children.get(parent, ()):
            yield name
            yield from self._descendants(name)

    def leaves_of(self, name: str) -> list[str]:
        return [each for each in (name, *self._descendants(name)) if each in self.leaves]

    def roll_up(self, by_leaf: Mapping[str, float]) -> dict[str, float]:
        """An amount for every class, each parent's being the sum of its leaves'."""
        totals = dict.fromkeys(self.classes, 0.0)
        for leaf, amount in by_leaf.items():
            if leaf in self.leaves:
                for name in ancestry(leaf):
                    totals[name] += amount
        return totals

    def require_class(self, name: str) -> None:
        if name not in self.classes:
            raise _no_such_class(name, self.classes)

    def require_leaf(self, name: str) -> None:
        if name in self.children and name != TOP:
            raise BadInput(
                f"class {quoted(name)} has classes beneath it, and work runs only in leaves; "
                f"use one such as {quoted(self.leaves_of(name)[0])}"
            )
        if name not in self.leaves:
            raise _no_such_class(name, self.leaves)

    def admits(self, name: str, user: Iterable[str], groups: Iterable[str]) -> bool:
        """Whether a user may run work in the class. `user` and `groups` hold both names and ids.

        The nearest class that sets `users` or `groups` decides. If none does, anyone may.
        """
        verdicts = (lists_user(self.classes[each], user, groups) for each in ancestry(name))
        return next((is_listed for is_listed in verdicts if is_listed is not None), True)

    def require_access(self, name: str, user: Iterable[str], groups: Iterable[str]) -> None:
        if not self.admits(name, user, groups):
            remedy = "ask the operator to add you to its users or groups"
            raise Failure(f"class {quoted(name)} isn't open to you; {remedy}")

    def preempt_after(self, name: str) -> float | None:
        """The class's `preempt_after`, or else that of its nearest ancestor that sets one."""
        values = (self.classes[each].preempt_after for each in ancestry(name))
        return next((seconds for seconds in values if seconds is not None), None)

    def node_mins(self) -> dict[str, float]:
        """The fraction of a node that `node_min` reserves for each class and its descendants."""
        reserved: dict[str, float] = {}
        for name, each in reversed(self.classes.items()):
            beneath = sum(reserved[child] for child in self.children.get(name, ()))
            reserved[name] = max(each.node_min or 0.0, beneath)
        return reserved


def _no_such_class(name: str, known: Iterable[str]) -> BadInput:
    return BadInput(f"the policy has no class {quoted(name)}; {suggestion(name, known)}")


def _relative_shares(shares: list[float]) -> list[float]:
    largest = max(shares)
    # Scaled first, since the sum of two huge shares would overflow.
    scaled = [share / largest if largest else 1.0 for share in shares]
    total = math.fsum(scaled)
    return [max(share / total, ZERO_SHARE) for share in scaled]


def effective_leaf(policy: Policy, name: str) -> str:
    """The leaf that work in a class counts as, even if the class was removed or has children.

    That is the first leaf of the nearest ancestor in the policy, or else the name unchanged.
    """
    if name in policy.leaves:
        return name
    survivor = next((each for each in ancestry(name) if each in policy.classes), None)
    return policy.leaves_of(survivor)[0] if survivor else name
