"""`Policy`: the tree of service classes, with their shares and limits, and the rules for jobs.

`file.py` builds a policy from TOML. Banking and the scheduler only read it. A class is named by its
path, such as `batch/etl`, and work runs only in the leaves.

A policy with templates (see `templates.py`) can have classes that it doesn't list. `with_instances`
returns the tree with those that have work, and whatever computes shares reads that tree.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Literal

from rackbank.common.errors import BadInput, quoted, suggestion
from rackbank.policy.owners import NO_OWNER, VARIABLES, Owner, decode_part, encode_part
from rackbank.policy.templates import (
    INSTANCES_MAX,
    Templates,
    child_name,
    has_variable,
    is_oversized,
)
from rackbank.policy.workloads import Workload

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
class MemoryAmount:
    """A number of bytes or, if `relative`, a fraction of a node's memory."""

    value: float
    relative: bool = False

    def size(self, node_bytes: int) -> int:
        return int(self.value * node_bytes if self.relative else self.value)

    def __str__(self) -> str:
        if self.relative:
            return f"{self.value * 100:.12g}%"
        power = max(power for power in range(5) if self.value % 1024**power == 0)
        return f"{self.value / 1024**power:.0f}{' KMGT'[power]}".strip()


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
    half_life: float | None = None
    """Seconds after which CPU time counts half against the shares of the class's children."""
    max_over: float | None = None
    """Seconds over which `max` is an average. Without it, `max` holds at all times."""
    node_memory_max: MemoryAmount | None = None
    template: str | None = None
    """Not a key. For an instance, its name with a variable in place of each owner."""

    @property
    def owners(self) -> dict[str, str]:
        """The names that an instance's variables stand for, as in `{"{user}": "ana"}`."""
        parts = zip((self.template or "").split("/"), self.name.split("/"), strict=False)
        return {variable: decode_part(part) for variable, part in parts if variable in VARIABLES}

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


@dataclass(frozen=True, slots=True)
class NoticeRules:
    """The policy's `[notices]` table: how users are told that they are being held back."""

    terminal: bool = False
    mail: str | None = None
    """An address, in which `{user}` stands for the user's name."""
    command: tuple[str, ...] | None = None
    after: float = 120.0
    """Seconds for which a user is held back before being told."""


@dataclass(frozen=True, slots=True)
class TopLevelKeys:
    """What a policy says outside its classes and its `[jobs]` table."""

    half_life: float | None = None
    """As `ServiceClass.half_life`, for the top-level classes."""
    notices: NoticeRules | None = None


NO_TOP_LEVEL_KEYS = TopLevelKeys()


def parent_of(name: str) -> str:
    return name.rpartition("/")[0]


def ancestry(name: str) -> Iterator[str]:
    """The class, then each class above it."""
    while name:
        yield name
        name = parent_of(name)


class Policy:
    """An immutable tree of service classes, with every parent, and the policy's other rules."""

    def __init__(
        self,
        classes: Iterable[ServiceClass],
        jobs: JobRules = DEFAULT_JOB_RULES,
        top: TopLevelKeys = NO_TOP_LEVEL_KEYS,
        templates: Templates | None = None,
        factors: Mapping[str, float] | None = None,
    ) -> None:
        self.jobs, self.top, self.templates = jobs, top, templates
        self.factors = factors or {}
        """What past use multiplies each class's share by, where that isn't 1."""
        self.written = self
        """The policy as its file has it, without instances or factors."""
        by_name = {each.name: each for each in classes}
        self.children: dict[str, list[str]] = {TOP: []}
        """The children of each parent, `TOP` included. A leaf has no entry. The list is empty for a
        parent whose template has no instance in this tree."""
        for name in by_name:
            self.children.setdefault(parent_of(name), []).append(name)
            if templates and (resolved := templates.resolve(name)) and not resolved.is_leaf:
                self.children.setdefault(name, [])
        self.classes = {name: by_name[name] for name in self._descendants(TOP)}
        """Depth first, so that a parent comes before its children."""
        self.leaves = dict.fromkeys(name for name in self.classes if name not in self.children)
        with_max = {name for name, each in by_name.items() if each.max}
        self.capped = frozenset(
            leaf for leaf in self.leaves if with_max and not with_max.isdisjoint(ancestry(leaf))
        )
        """The leaves that have a `max`, or lie beneath one."""
        self.relative_share: dict[str, float] = {}
        """Each class's share, divided by the total of its own and its siblings' shares."""
        for siblings in filter(None, self.children.values()):
            shares = [by_name[name].share for name in siblings]
            parts = _relative_shares(shares, [self.factors.get(name, 1.0) for name in siblings])
            self.relative_share.update(zip(siblings, parts, strict=True))

    @classmethod
    def from_templates(cls, templates: Templates, jobs: JobRules, top: TopLevelKeys) -> "Policy":
        named = (_class_from(templates, name) for name in templates.named_beneath(TOP))
        return cls([each for each in named if each and not each.template], jobs, top, templates)

    def __eq__(self, other: object) -> bool:
        return type(other) is Policy and self._content() == other._content()

    def __hash__(self) -> int:
        return hash(len(self.classes))

    def _content(self) -> tuple[object, ...]:
        return self.factors, self.classes, self.jobs, self.top, self.templates

    def with_classes(
        self, classes: Iterable[ServiceClass], factors: Mapping[str, float] | None = None
    ) -> "Policy":
        """A tree of other classes, or with other factors, that stems from the same file."""
        factors = self.factors if factors is None else factors
        tree = Policy(classes, self.jobs, self.top, self.templates, factors)
        tree.written = self.written
        return tree

    def with_factors(self, factors: Mapping[str, float]) -> "Policy":
        return (
            self if factors == self.factors else self.with_classes(self.classes.values(), factors)
        )

    def with_instances(self, names: Iterable[str]) -> "Policy":
        """This tree with the named instances and their parents. Other names are ignored."""
        if not self.templates:
            return self
        added: dict[str, ServiceClass] = {}
        for name in sorted(name for name in names if name not in self.classes):
            for each in reversed([*ancestry(name)]) if self.find(name) else ():
                if each not in self.classes and (instance := self.find(each)):
                    added[each] = instance
        return self.with_classes([*self.classes.values(), *added.values()]) if added else self

    @cached_property
    def outline(self) -> "Policy":
        """The tree as the file spells it out: with the exceptions, and templates as classes."""
        if not self.templates:
            return self
        names = self.templates.named_beneath(TOP, with_templates=True)
        return self.with_classes(filter(None, map(self.find, names)))

    @property
    def tables(self) -> dict[str, ServiceClass]:
        """The classes and templates that have a table in the file."""
        if not self.templates:
            return self.classes
        return {n: each for n, each in self.outline.classes.items() if n in self.templates.tables}

    @cached_property
    def has_half_life(self) -> bool:
        return bool(self.top.half_life) or any(each.half_life for each in self.tables.values())

    @cached_property
    def has_max_over(self) -> bool:
        return any(each.max_over for each in self.tables.values())

    @cached_property
    def has_memory_max(self) -> bool:
        return any(each.node_memory_max for each in self.tables.values())

    @property
    def fractions_vary(self) -> bool:
        """Whether a class's fraction depends on who has work, or has had it."""
        return self.templates is not None or self.written.has_half_life or self.written.has_max_over

    def half_life(self, parent: str) -> float | None:
        """The `half_life` among a parent's children. `parent` may be `TOP`."""
        each = self.find(parent) if parent else self.top
        return each.half_life if each else None

    def find(self, name: str) -> ServiceClass | None:
        """A class of this tree, or any instance that the policy can have."""
        if known := self.classes.get(name):
            return known
        may_be_instance = self.templates and name and not is_oversized(name)
        return self.written._instance(name) if may_be_instance else None

    @cached_property
    def _instance(self) -> Callable[[str], ServiceClass | None]:
        assert self.templates
        return lru_cache(maxsize=2 * INSTANCES_MAX)(partial(_class_from, self.templates))

    def lineage(self, name: str) -> list[ServiceClass]:
        """What `find` gives for a class, and then for each class above it."""
        return [] if is_oversized(name) else [*filter(None, map(self.find, ancestry(name)))]

    def is_leaf(self, name: str) -> bool:
        """Whether work can run in the class, which may be an instance that isn't in this tree."""
        if name in self.classes or not self.templates:
            return name in self.leaves
        resolved = self.templates.resolve(name)
        return bool(resolved and resolved.is_leaf) and not has_variable(name)

    def leaf_for(self, name: str, owner: Owner | None = None, work: Workload | None = None) -> str:
        """The leaf for an owner's work in a class or template: their instance, or the first."""
        templates = self.templates
        return templates.leaf_for(name, owner, work) if templates else self.leaves_of(name)[0]

    def leads_to_template(self, name: str) -> bool:
        """Whether the leaf for work in a class depends on whose the work is."""
        resolved = self.templates.resolve(name) if self.templates and name else None
        return bool(resolved and (resolved.variables or has_variable(name)))

    def canonical_name(self, name: str) -> str:
        """The class's name for a name that a user typed, with any owner's name encoded."""
        if not self.templates or self.find(name) or len(name) > _TYPED_CHARS_MAX:
            return name
        encoded = TOP
        for part in name.split("/"):
            as_typed = child_name(encoded, part)
            encoded = as_typed if self.find(as_typed) else child_name(encoded, encode_part(part))
        return encoded if self.find(encoded) else name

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
        if not self.find(name):
            raise _no_such_class(name, self.outline.classes)

    def require_leaf(self, name: str) -> None:
        if self.is_leaf(name):
            return
        if not self.find(name):
            raise _no_such_class(name, self.outline.leaves)
        leaf = self.leaf_for(name)
        pattern = self.lineage(leaf)[0].template or leaf
        parts = zip(leaf.split("/"), pattern.split("/"), strict=True)
        leaf = "/".join(v.strip("{}").upper() if p == NO_OWNER else p for p, v in parts)
        if has_variable(name):
            raise BadInput(f"{quoted(name)} is a template; name an instance, as in {quoted(leaf)}")
        raise BadInput(
            f"class {quoted(name)} has classes beneath it, and work runs only in leaves; "
            f"use one such as {quoted(leaf)}"
        )

    def preempt_after(self, name: str) -> float | None:
        """The class's `preempt_after`, or else that of its nearest ancestor that sets one."""
        values = (each.preempt_after for each in self.lineage(name))
        return next((seconds for seconds in values if seconds is not None), None)

    def node_mins(self, *, shrink_to_fit: bool = True) -> dict[str, float]:
        """The fraction of a node that `node_min` reserves for each class and its descendants.

        There may be any number of instances, so theirs shrink to fit beside the others'.
        """

        def reserve(instance_part: float) -> tuple[dict[str, float], float]:
            reserved: dict[str, float] = {}
            for name, each in reversed(self.classes.items()):
                beneath = sum(reserved[child] for child in self.children.get(name, ()))
                own = (each.node_min or 0.0) * (instance_part if each.template else 1.0)
                reserved[name] = max(own, beneath)
            return reserved, sum(reserved[name] for name in self.children[TOP])

        reserved, total = reserve(1.0)
        if total > 1 and shrink_to_fit and (listed := reserve(0.0)[1]) < total:
            reserved, _ = reserve(max(0.0, 1 - listed) / (total - listed))
        return reserved


_TYPED_CHARS_MAX = 1000
"""A name that is typed may be longer than its class's, since a long owner's name is cut."""


def _class_from(templates: Templates, name: str) -> ServiceClass | None:
    if not (resolved := templates.resolve(name)):
        return None
    template = resolved.pattern if has_variable(resolved.pattern) else None
    return ServiceClass(name, **templates.keys_of(resolved), template=template)


def _no_such_class(name: str, known: Iterable[str]) -> BadInput:
    return BadInput(f"the policy has no class {quoted(name)}; {suggestion(name, known)}")


def _relative_shares(shares: list[float], factors: list[float]) -> list[float]:
    largest = max(shares)
    # Scaled first, since the sum of two huge shares would overflow.
    pairs = zip(shares, factors, strict=True)
    scaled = [factor * (share / largest if largest else 1.0) for share, factor in pairs]
    total = math.fsum(scaled)
    return [max(share / total, ZERO_SHARE) for share in scaled]


def effective_leaf(policy: Policy, name: str) -> str:
    """The leaf that work in a class counts as, even if the class was removed or has children.

    That is the first leaf of the nearest ancestor in the policy, or else the name unchanged.
    """
    if policy.is_leaf(name):
        return name
    survivor = next(filter(policy.find, ancestry(name)), None)
    return policy.leaf_for(survivor) if survivor else name


class ClassTree:
    """A cache of `Policy.with_instances`, for the instances that have work now."""

    __slots__ = ("_names", "_policy", "_tree")

    def __init__(self) -> None:
        self._policy: Policy | None = None
        self._names: frozenset[str] = frozenset()

    def update(self, policy: Policy, names: Set[str]) -> Policy:
        """The tree that has the `effective_leaf` of each name."""
        if not policy.templates:
            return policy
        if policy is not self._policy or names != self._names:
            self._policy, self._names = policy, frozenset(names)
            self._tree = policy.with_instances([effective_leaf(policy, name) for name in names])
        return self._tree
