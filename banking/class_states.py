"""Decides which classes are short of their due, held by a cap, or hogging.

A class's *due* is its target, averaged over the last few seconds, so it never exceeds what the
class wants. The root decides, so the page, `top`, `explain` and the metrics agree on every member.
A class leaves a state at a milder threshold than it enters it, so that noise can't make it flicker.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from rackbank.banking.budgets import Entitlement
from rackbank.banking.reports import UsageReport
from rackbank.common.amounts import format_cpus, format_part
from rackbank.policy.classes import Policy, ancestry, parent_of

State = Literal["short", "hogging", "capped", "waiting", "ok", "idle"]
"""The worst comes first. A class is `waiting` if it uses nothing while its jobs wait to start."""

# Each pair is the threshold for entering a state, and the one for staying in it.
SHORT_PART = 0.75, 0.87
"""A class is short below this part of its due. Light work that only queues seems to get more."""
HOG_RATIO = 1.5, 1.25
"""A class is hogging above this multiple of its due, if another class is short."""
MAJORITY_PART, MAJORITY_RATIO = (0.55, 0.5), (2.0, 1.7)
"""An instance is also hogging if it uses over this part of the cluster, and over this multiple of
its part by share among the busy classes. A class that the policy names may borrow all it can."""
FULL_PART = 0.9, 0.8
"""That applies only while this part of the cluster is in use. Below it, nobody is crowded."""
HELD_PART = 0.6, 0.3
"""A class is capped if a `max` has held it for this part of the time."""

AT_LIMIT_PART = 0.85
"""A class that uses this part of a limit is taken to be held by that limit."""
WANTING_RATIO = 1.04
"""A class wants more if its demand exceeds this multiple of its usage."""
SLIGHT_CPUS = 0.02
"""A class that lacks less of its demand is only a shell or a daemon that waited its turn."""
IDLE_CPUS = 0.005
AVERAGE_S, WEIGHT_MAX = 6.0, 0.35
"""The time constant of the averages, and the most that one period counts in them."""
LINGER_S = 5.0
"""A pause in a class's work that is shorter than this changes nothing."""
WATCHED_S = 600.0
"""The root stops judging this long after it was last asked."""
CLASSES_PER_S = 1000
"""Judging takes time in proportion to the classes, so with many it skips periods."""


class RecentUse(NamedTuple):
    """A class's state, with the averages in CPUs that the state follows from."""

    state: str = "idle"
    usage: float = 0.0
    due: float = 0.0


@dataclass(slots=True)
class _Averages:
    """The moving averages and the state of one class that has work."""

    usage: float
    due: float
    held: float
    state: State = "ok"
    busy_at: float = -math.inf
    wanting_at: float = -math.inf


def is_at_cap(cap: float, target: float, usage: float, demand: float, throttled: float) -> bool:
    """Whether a class's own `max` holds it in one period."""
    # If the target is a little below the cap, blame whichever is nearer to the usage.
    near = AT_LIMIT_PART * cap if target >= cap else max(AT_LIMIT_PART * cap, (target + cap) / 2)
    # A class that pays back an overrun is throttled well below its cap.
    return demand > cap and (usage >= near or throttled > cap - usage)


class ClassStates:
    """The state of every class that has work. It costs nothing while nobody asks."""

    def __init__(self) -> None:
        self._averages: dict[str, _Averages] = {}
        self._judged_at = self._asked_at = -math.inf

    def watch(self, now: float) -> bool:
        """Notes that someone has asked. Returns whether `judge` must first be called."""
        was_watched, self._asked_at = now - self._asked_at < WATCHED_S, now
        if not was_watched:
            self._averages = {}
        return not was_watched

    def is_due(self, now: float) -> bool:
        pause_s = len(self._averages) / CLASSES_PER_S
        return now - self._asked_at < WATCHED_S and now - self._judged_at >= pause_s

    def recent(self) -> dict[str, tuple[str, float, float]]:
        """Each `RecentUse`, as a plain tuple."""
        return {name: (e.state, e.usage, e.due) for name, e in self._averages.items()}

    def judge(
        self,
        now: float,
        tree: Policy,
        report: UsageReport,
        entitled: Mapping[str, Entitlement],
        *,
        observing: bool,
    ) -> None:
        """Takes in one period. `tree` has past use applied, and `entitled` follows from it."""
        weight = min(WEIGHT_MAX, -math.expm1(min(0.0, self._judged_at - now) / AVERAGE_S))
        self._judged_at = now
        usage = tree.roll_up({name: load[0] for name, load in report.loads.items()})
        demand = tree.roll_up({name: load[1] for name, load in report.loads.items()})
        held = set() if observing else _beneath_caps(tree, report, entitled, usage, demand)
        for name in dict.fromkeys([*self._averages, *filter(demand.__getitem__, demand)]):
            used, wanted = usage.get(name, 0.0), demand.get(name, 0.0)
            target = entitled[name].target if wanted else 0.0
            is_held = name in held and wanted > WANTING_RATIO * used
            each = self._averages.get(name)
            if each is None or _is_woken(each, wanted):
                each = self._averages[name] = _Averages(used, target, is_held)
            each.usage += weight * (used - each.usage)
            each.due += weight * (target - each.due)
            if wanted:
                each.held += weight * (is_held - each.held)
                each.busy_at = now
            if wanted - used > SLIGHT_CPUS:
                each.wanting_at = now
            if now - each.busy_at > LINGER_S:
                del self._averages[name]
        self._decide(now, tree, report.capacity, demand)

    def _decide(
        self, now: float, tree: Policy, capacity: float, demand: Mapping[str, float]
    ) -> None:
        others, is_any_short = [], False
        for name, each in self._averages.items():
            is_wanting = now - each.wanting_at <= LINGER_S
            if is_wanting and each.held > HELD_PART[each.state == "capped"]:
                each.state = "capped"
            elif is_wanting and each.usage < SHORT_PART[each.state == "short"] * each.due:
                each.state, is_any_short = "short", True
            else:
                others.append((name, each))
        in_use = sum(each.usage for name, each in self._averages.items() if not parent_of(name))
        for name, each in others:
            stays, used = each.state == "hogging", each.usage
            is_over = used > max(HOG_RATIO[stays] * each.due, each.due + SLIGHT_CPUS)
            has_most = (
                used > MAJORITY_PART[stays] * capacity
                and in_use > FULL_PART[stays] * capacity
                and name in tree.classes
                and tree.classes[name].template
                and used > MAJORITY_RATIO[stays] * _part_by_share(tree, name, capacity, demand)
            )
            each.state = "hogging" if has_most or (is_over and is_any_short) else "ok"


def _is_woken(before: _Averages, demand: float) -> bool:
    """Whether a class that only had a shell has started work, and so needs fresh averages."""
    is_shell = before.wanting_at == -math.inf and max(before.usage, before.due) < IDLE_CPUS
    return is_shell and demand > SLIGHT_CPUS


def _beneath_caps(
    tree: Policy,
    report: UsageReport,
    entitled: Mapping[str, Entitlement],
    usage: Mapping[str, float],
    demand: Mapping[str, float],
) -> set[str]:
    """The classes that are at their `max`, and all those beneath them."""
    held = set[str]()
    if tree.capped:
        throttled = tree.roll_up({name: claim[1] for name, claim in report.quota_claims.items()})
        for name, each in tree.classes.items():
            figures = entitled[name].target, usage[name], demand[name], throttled[name]
            if parent_of(name) in held or is_at_cap(each.cap(report.capacity), *figures):
                held.add(name)
    return held


def _part_by_share(tree: Policy, name: str, capacity: float, demand: Mapping[str, float]) -> float:
    """The CPUs that a class would get if every class that has work wanted more."""
    shares, cpus = tree.relative_share, capacity
    for each in reversed([*ancestry(name)]):
        siblings = tree.children[parent_of(each)]
        busy = math.fsum([shares[n] for n in siblings if n == each or demand[n] >= IDLE_CPUS])
        cpus = max(cpus * shares[each] / busy, tree.classes[each].floor(capacity))
    return cpus


def state_without_demand(running: int, waiting: int) -> State:
    """The state of a class that wants no CPU. It is never idle while its tasks run or wait."""
    return "ok" if running else "waiting" if waiting else "idle"


def summarize(subject: str, recent: RecentUse, capacity: float) -> str:
    """One sentence about a class's state, which begins with `subject`."""
    state, usage, due_cpus = recent
    gets, due = f"{format_cpus(usage)} CPUs", format_cpus(due_cpus)
    match state:
        case "short":
            return f"{subject} is short: it gets {gets} of the {due} that it is due."
        case "capped":
            return f"{subject} is held by a max: it gets {gets}, and wants more."
        case "hogging" if usage > HOG_RATIO[True] * due_cpus:
            return f"{subject} is hogging: it takes {gets} where it is due {due}."
        case "hogging":
            part = format_part(min(1.0, usage / capacity) if capacity else 1.0)
            return (
                f"{subject} is hogging: it takes {part} of the cluster, far more than its share "
                "among the classes that have work."
            )
        case "waiting":
            return f"{subject} has work that waits to start."
        case "idle":
            return f"{subject} is idle."
    return f"{subject} gets {gets}." if usage else f"{subject} has work that uses no CPU just now."
