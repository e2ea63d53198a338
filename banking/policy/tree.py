"""The share tree: service classes, with their shares, floors and caps."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from rackbank.topology.text.inputs import BadInput, Failure, quoted, suggestion

TOP = ""
"""The parent of the classes that have no other."""

ZERO_SHARE = 1e-9
"""What a share of 0 counts as, among its siblings: it gets only what the others leave."""


@dataclass(frozen=True, slots=True)
class Amount:
    """CPUs, or a part of the cluster."""

    value: float
    relative: bool = False

    def cpus(self, capacity: float) -> float:
        return self.value * capacity if self.relative else self.value

    def __str__(self) -> str:
        return f"{self.value * 100:g}%" if self.relative else f"{self.value:g}"


@dataclass(frozen=True, slots=True)
class ServiceClass:
    name: str
    share: float = 1.0
    min: Amount | None = None
    max: Amount | None = None
    node_min: float | None = None
    users: tuple[str, ...] | None = None
    groups: tuple[str, ...] | None = None
    match: tuple[tuple[str, tuple[str, ...]], ...] = ()
    preempt_after: float | None = None

    def floor(self, capacity: float) -> float:
        return min(self.min.cpus(capacity), self.cap(capacity)) if self.min else 0.0

    def cap(self, capacity: float) -> float:
        return self.max.cpus(capacity) if self.max else math.inf


Placement = Literal["Q", "QF", "QP", "QFP", "greedy", "random"]


@dataclass(frozen=True, slots=True)
class JobRules:
    """The `[jobs]` table."""

    enabled: bool | None = None
    """Unstated, it is on only in a dev cluster."""
    users: tuple[str, ...] | None = None
    groups: tuple[str, ...] | None = None
    root: bool = False
    grace: float = 10.0
    """Seconds from SIGTERM to SIGKILL, for a task that is preempted."""
    lost_after: float = 10.0
    """Longer lets an agent restart more slowly, and keeps a dead node's tasks waiting."""
    offer_timeout: float = 5.0
    placement: Placement = "QF"
    rack_rate: float = 1e9
    core_rate: float = 1e8
    """Bits a second that one task can expect within a rack, and across each switch above."""
    locality_wait: float = 1.0
    archive_reads: int = 4
    archive_timeout: float = 30.0
    cache_lifetime: float = 86400.0
    prices: bool = True


NO_JOBS = JobRules()


def admits_by_name(
    rule: ServiceClass | JobRules, user: Iterable[str], groups: Iterable[str]
) -> bool | None:
    """Whether its `users` or `groups` take a user in; None if it states neither."""
    if rule.users is None and rule.groups is None:
        return None
    return bool({*user} & {*(rule.users or ())} or {*groups} & {*(rule.groups or ())})


def parent_of(name: str) -> str:
    return name.rpartition("/")[0]


def ancestry(name: str) -> Iterator[str]:
    """The class, then each class above it."""
    while name:
        yield name
        name = parent_of(name)


class Policy:
    """An immutable share tree. Every parent must be among the classes."""

    def __init__(self, classes: Iterable[ServiceClass], jobs: JobRules = NO_JOBS) -> None:
        self.jobs = jobs
        stated = {each.name: each for each in classes}
        self.children: dict[str, list[str]] = {}
        """The children of each parent, `TOP` included. A leaf has no entry."""
        for name in stated:
            self.children.setdefault(parent_of(name), []).append(name)
        self.classes = {name: stated[name] for name in self._descend(TOP)}
        """Depth first, so that a parent comes before its children."""
        self.leaves = dict.fromkeys(name for name in self.classes if name not in self.children)
        self.capped = frozenset(
            leaf for leaf in self.leaves if any(stated[name].max for name in ancestry(leaf))
        )
        """The leaves that have a `max`, or lie beneath one."""
        self.part: dict[str, float] = {}
        """Each class's share as a part of its siblings' total."""
        for siblings in self.children.values():
            parts = _parts([stated[name].share for name in siblings])
            self.part.update(zip(siblings, parts, strict=True))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Policy):
            return False
        return (self.classes, self.jobs) == (other.classes, other.jobs)

    def __hash__(self) -> int:
        return hash(len(self.classes))

    def _descend(self, parent: str) -> Iterator[str]:
        for name in self.children.get(parent, ()):
            yield name
            yield from self._descend(name)

    def leaves_of(self, name: str) -> list[str]:
        return [each for each in (name, *self._descend(name)) if each in self.leaves]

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
        """Whether a user, given by name and number, may run work in the class.

        The nearest class that states `users` or `groups` decides; if none does, anyone may.
        """
        for each in map(self.classes.__getitem__, ancestry(name)):
            if (is_listed := admits_by_name(each, user, groups)) is not None:
                return is_listed
        return True

    def require_open(self, name: str, user: Iterable[str], groups: Iterable[str]) -> None:
        if not self.admits(name, user, groups):
            raise Failure(
                f"class {quoted(name)} isn't open to you; ask the operator to add you to its "
                "users or groups"
            )

    def preempt_after(self, name: str) -> float | None:
        """The nearest class that states it decides."""
        stated = (self.classes[each].preempt_after for each in ancestry(name))
        return next((seconds for seconds in stated if seconds is not None), None)

    def stated_node_mins(self) -> dict[str, float]:
        """The part of a node that `node_min` keys promise to each class and those beneath it."""
        promised: dict[str, float] = {}
        for name, each in reversed(self.classes.items()):
            beneath = sum(promised[child] for child in self.children.get(name, ()))
            promised[name] = max(each.node_min or 0.0, beneath)
        return promised


def _no_such_class(name: str, known: Iterable[str]) -> BadInput:
    return BadInput(f"the policy has no class {quoted(name)}; {suggestion(name, known)}")


def _parts(shares: list[float]) -> list[float]:
    largest = max(shares)
    # Scaled first, since the sum of two huge shares would overflow.
    scaled = [share / largest if largest else 1.0 for share in shares]
    total = math.fsum(scaled)
    return [max(share / total, ZERO_SHARE) for share in scaled]
