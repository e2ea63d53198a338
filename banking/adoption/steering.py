"""A node's controls, by class, become the few writes that bring its cgroups into line."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from rackbank.banking.adoption.cgroups import holds
from rackbank.banking.adoption.dead_band import (
    TOLERANCE,
    Adjustment,
    Allowance,
    Dial,
    adjustment_for,
    weight_rate,
)
from rackbank.banking.adoption.nesting import Sibling, Work, divide_quota, solve, wanted_weights
from rackbank.banking.levels import clip, fill
from rackbank.banking.node.rule import LEAST_QUOTA_CPUS, Controls

SCALE_BAND = 1.15
"""How far siblings' weights may together stray from their scale, which moves only bystanders."""
QUOTA_TOLERANCE = 0.03
"""Of a class's quota, where that is less than the usual tolerance."""
_QUOTA_STEPS = 1, 10**7


@dataclass(slots=True)
class Setting:
    """What rackbank knows of one cgroup's controls. Weights are the kernel's numbers."""

    original_weight: int
    original_quota: float | None = None
    weight: int | None = None
    quota: int | None = None
    """In steps of the least quota. Like the weight, it is None while rackbank hasn't set it."""


@dataclass(slots=True)
class Orders:
    weights: dict[str, int] = field(default_factory=dict)
    quotas: dict[str, int] = field(default_factory=dict)
    governed: set[str] = field(default_factory=set)
    capped: set[str] = field(default_factory=set)
    """Any other cgroup is to have its own quota back, and one that isn't governed, its weight."""
    own: Controls = field(default_factory=lambda: Controls({}, {}))
    """By class, for rackbank's own cgroups, whose writes cost nothing."""
    expected: dict[str, float] = field(default_factory=dict)
    """The CPUs that each class will get by these weights."""
    skew: dict[str, float] = field(default_factory=dict)
    """What the dead band makes of each class's due, which the trim must not fight."""


class Steering:
    def __init__(
        self, root: str, own: str | None, cpus: float, ordinary: int, bounds: tuple[int, int]
    ) -> None:
        """`own` is the parent of rackbank's own cgroups, if that lies beneath the root."""
        self._root, self._own, self._cpus = root, own, cpus
        self._ordinary, self._bounds = ordinary, bounds
        self._allowance = Allowance()

    def orders(
        self,
        now: float,
        controls: Controls,
        capacity: float,
        work: Sequence[Work],
        settings: Mapping[str, Setting],
        *,
        exactly: bool = False,
    ) -> Orders:
        originals: defaultdict[str, float] = defaultdict(lambda: 1.0)
        originals |= {
            path: each.original_weight / self._ordinary for path, each in settings.items()
        }
        self._allowance.begin_round(now)
        orders = Orders()
        held: dict[str, float] = {}
        for name, cpus in controls.quotas.items():
            units = [each for each in work if each.service_class == name]
            if units and cpus < self._cpus:
                quotas = divide_quota(cpus, units, originals)
                held |= {each.path: quota for each, quota in zip(units, quotas, strict=True)}
                adjustment = self._cap(units, quotas, settings, orders, exactly=exactly)
                orders.quotas |= self._allowance.allow(name, adjustment)
        # What a quota denies to one unit is there for the others.
        work = [
            replace(w, demand=min(w.demand, held[w.path])) if w.path in held else w for w in work
        ]
        families = solve(controls.weights, capacity, work, originals, self._root)
        for path, family in families.items():
            if path == self._own:
                largest = max(each.claim for each in family)
                orders.own.weights = {each.cohort: each.claim / largest for each in family}
                continue
            family = [each for each in family if each.path in settings]
            if len(family) > 1:  # A lone one keeps the sum, and so its own weight.
                orders.governed.update(each.path for each in family)
                adjustment = self._weigh(family, settings, capacity, exactly=exactly)
                orders.weights |= self._allowance.allow(path, adjustment)
        due, orders.expected = self._foresee(families, settings, orders)
        orders.skew = {
            name: clip(orders.expected[name] / cpus, 0.25, 4.0)
            for name, cpus in due.items()
            if cpus
        }
        return orders

    def _weigh(
        self,
        family: list[Sibling],
        settings: Mapping[str, Setting],
        capacity: float,
        *,
        exactly: bool,
    ) -> Adjustment:
        dials = [
            Dial(
                each.path,
                each.cohort,
                each.demand,
                wanted * self._ordinary,
                settings[each.path].weight,
            )
            for each, wanted in zip(family, wanted_weights(family), strict=True)
        ]
        hungry = [d for d, each in zip(dials, family, strict=True) if each.is_hungry and d.value]
        if hungry and not exactly:
            scale = sum(dial.value or 0 for dial in hungry) / sum(dial.wanted for dial in hungry)
            for dial in dials:
                dial.wanted *= clip(scale, 1 / SCALE_BAND, SCALE_BAND)
        rate = weight_rate(dials, sum(each.due for each in family))
        return adjustment_for(dials, rate, self._bounds, TOLERANCE * capacity, exactly=exactly)

    def _cap(
        self,
        units: list[Work],
        quotas: list[float],
        settings: Mapping[str, Setting],
        orders: Orders,
        *,
        exactly: bool,
    ) -> Adjustment:
        dials = []
        for unit, quota in zip(units, quotas, strict=True):
            if self._own and holds(self._own, unit.path):
                orders.own.quotas[str(unit.service_class)] = quota
            elif quota < ((setting := settings[unit.path]).original_quota or self._cpus):
                dials.append(
                    Dial(unit.path, "", unit.demand, quota / LEAST_QUOTA_CPUS, setting.quota)
                )
        orders.capped.update(dial.path for dial in dials)
        tolerance = min(TOLERANCE * self._cpus, QUOTA_TOLERANCE * sum(quotas))
        tolerance = max(tolerance, 0.75 * LEAST_QUOTA_CPUS)
        return adjustment_for(
            dials, lambda _: LEAST_QUOTA_CPUS, _QUOTA_STEPS, tolerance, exactly=exactly
        )

    def _foresee(
        self, families: Mapping[str, list[Sibling]], settings: Mapping[str, Setting], orders: Orders
    ) -> tuple[dict[str, float], dict[str, float]]:
        """The CPUs that each class is due, and those that it will be given."""
        due: defaultdict[str, float] = defaultdict(float)
        given: defaultdict[str, float] = defaultdict(float)

        def weight(each: Sibling) -> float:
            if each.path not in orders.governed:
                return each.claim
            return orders.weights.get(each.path) or settings[each.path].weight or self._ordinary

        def descend(path: str, surplus: float) -> None:
            family = families[path]
            cpus = max(0.0, sum(each.due for each in family) + surplus)
            parts = fill(cpus, [(weight(each), 0.0, each.demand) for each in family])
            for each, part in zip(family, parts, strict=True):
                if each.path in families:
                    descend(each.path, part - each.due)
                else:
                    due[each.cohort] += each.due
                    given[each.cohort] += part

        if families:
            descend(self._root, 0.0)
        return dict(due), dict(given)
