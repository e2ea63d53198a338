"""Why a class gets what it gets, from the cluster's sums alone.

Start from what the policy would give the class if it wanted everything and nothing unmanaged ran.
Each cause then takes its part, and the one that takes most is the limit.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from rackbank.banking.budgets import entitlements, node_shares
from rackbank.banking.manager import OTHER_WORK, Squeeze
from rackbank.banking.policy.tree import Policy, ancestry, parent_of
from rackbank.topology.text.inputs import listed

Limit = Literal["none", "demand", "placement", "max", "node_min", "unmanaged"]
Cause = Limit | Literal["mode"]

NOTICED = 0.08
"""Of what a class is due. One period's figures waver by less."""
NOTICED_UNMANAGED = 0.15
"""Some unmanaged work is always there, such as the kernel's own."""
AT_CAP = 0.85
STARVED = 0.25
"""Of what a class wants. Light work that waits its turn seems to lack less, or is denied none."""


@dataclass(frozen=True)
class Sums:
    """By leaf, in CPUs."""

    capacity: float
    usage: Mapping[str, float]
    demand: Mapping[str, float]
    squeezed: Mapping[str, Squeeze]
    unmanaged: Mapping[str, float]


@dataclass(frozen=True)
class Explanation:
    limit: Limit
    text: str
    losses: dict[Cause, float]
    """The CPUs that each cause costs the class."""


def explain(policy: Policy, name: str, sums: Sums, mode: str) -> Explanation:
    return _Case(policy, name, sums, mode).explanation()


class _Case:
    def __init__(self, policy: Policy, name: str, sums: Sums, mode: str) -> None:
        self.policy, self.name, self.sums, self.mode = policy, name, sums, mode
        self.leaves = leaves = policy.leaves_of(name)
        self.capacity = capacity = max(sums.capacity, 1e-9)
        self.usage = sum(sums.usage.get(leaf, 0.0) for leaf in leaves)
        self.demand = min(capacity, sum(sums.demand.get(leaf, 0.0) for leaf in leaves))
        rows = [sums.squeezed.get(leaf, (0.0, 0.0, 0.0, 0.0)) for leaf in leaves]
        self.nodes, self.lost = round(max(row[0] for row in rows)), max(row[2] for row in rows)
        self.is_counted = sum(row[0] > 0 for row in rows) == 1
        """Whether `nodes` is exact. The sums don't say which nodes several leaves share."""
        self.filled, self.denied = sum(row[1] for row in rows), sum(row[3] for row in rows)
        busy = [leaf for leaf in leaves if sums.demand.get(leaf)] or leaves
        greedy = {**sums.demand, **dict.fromkeys(busy, math.inf)}
        self.due = entitlements(policy, capacity, greedy)[name].target
        self.entitled = entitlements(policy, capacity, sums.demand)

    def explanation(self) -> Explanation:
        if capped := self._binding_cap():
            lifted = self._target_without_caps({*ancestry(self.name), *self._beneath()})
            return Explanation("max", self._at_cap(capped), {"max": max(0.0, lifted - self.usage)})
        losses = self._losses()
        noticed = {
            limit: cpus
            for limit, cpus in losses.items()
            if cpus > self.due * (NOTICED_UNMANAGED if limit == "unmanaged" else NOTICED) + 1e-9
        }
        if not self.demand:
            noticed = {"demand": self.due}
        ranked = sorted(noticed, key=lambda cause: -noticed[cause]) or ["none"]
        if ranked[0] == "demand" and self._is_held_by_floors(losses["node_min"]):
            # However little it wants beside its due, more work there would get it nothing.
            noticed["node_min"] = losses["node_min"]
            ranked = list(dict.fromkeys(["node_min", *ranked]))
        first, *others = ranked
        text = self._because(first)
        if others:
            also = (f"{_cpus(noticed[cause])} to {_CAUSES[cause]}" for cause in others)
            text += f" It also loses {' and '.join(also)}."
        return Explanation("none" if first == "mode" else first, text, noticed)

    def _is_held_by_floors(self, loss: float) -> bool:
        left_to_it = self.demand - self.denied
        return min(loss, self.denied) > STARVED * self.demand and self.usage >= AT_CAP * left_to_it

    def _losses(self) -> dict[Cause, float]:
        due_at_best = self.due * (1 + self.lost / self.capacity)
        wanted_at_best = min(due_at_best, self.demand + self.lost)
        wanted = min(self.due, self.demand)
        short = max(0.0, wanted - self.usage)
        floors = min(short, max(0.0, wanted - (self.demand - self.denied)))
        losses: dict[Cause, float] = {"demand": 0.0, "placement": 0.0, "node_min": floors}
        losses["unmanaged"] = wanted_at_best - wanted
        losses["placement" if self.filled > self.demand / 2 else "demand"] += (
            due_at_best - wanted_at_best
        )
        if self.mode == "observe":  # No floor holds, and nothing makes up for placement.
            losses |= {"node_min": 0.0, "mode": short}
        elif self.mode == "static":
            losses |= {"node_min": 0.0, "placement": losses["placement"] + short}
        else:  # It shares its nodes with classes that have nowhere else to go, or have floors.
            taken = min(short - floors, self._taken_by_floors())
            losses["node_min"] += taken
            losses["placement"] += short - floors - taken
        return losses

    def _binding_cap(self) -> str | None:
        usage, demand = self.policy.roll_up(self.sums.usage), self.policy.roll_up(self.sums.demand)
        if self.mode == "observe" or self.demand <= self.usage * (1 + NOTICED / 2):
            return None

        def is_at_cap(each: str) -> bool:
            cap, target = self.policy.classes[each].cap(self.capacity), self.entitled[each].target
            # Where its share gives it a little less than the cap, the nearer one holds it.
            near = AT_CAP * cap if target >= cap else max(AT_CAP * cap, (target + cap) / 2)
            return demand[each] > cap and usage[each] >= near

        if own := next(filter(is_at_cap, ancestry(self.name)), None):
            return own
        # A cap on one child limits the parent only while no other child takes up the slack.
        held = [each for each in self._beneath() if is_at_cap(each)]
        target = self.entitled[self.name].target
        gain = self._target_without_caps(held) - target if held else 0.0
        if gain > max(NOTICED * target, target - self.usage):
            return max(held, key=lambda each: demand[each] - usage[each])
        return None

    def _beneath(self) -> list[str]:
        return [each for each in self.policy.classes if each.startswith(f"{self.name}/")]

    def _target_without_caps(self, names: Collection[str]) -> float:
        classes = self.policy.classes.values()
        lifted = Policy(replace(each, max=None) if each.name in names else each for each in classes)
        return entitlements(lifted, self.capacity, self.sums.demand)[self.name].target

    def _taken_by_floors(self) -> float:
        """What other classes get beyond their targets, where their `node_min` could be why."""
        return sum(
            max(0.0, self.sums.usage.get(leaf, 0.0) - self.entitled[leaf].target)
            for leaf, share in node_shares(self.policy, self.capacity).items()
            if leaf not in self.leaves and share.node_min > share.fraction
        )

    def _others_node_mins(self) -> list[str]:
        """The other busy classes that have a `node_min`, the largest first."""
        shares = node_shares(self.policy, self.capacity)
        others = [
            leaf
            for leaf, share in shares.items()
            if leaf not in self.leaves and self.sums.usage.get(leaf) and share.node_min
        ]
        others.sort(key=lambda leaf: -shares[leaf].node_min)
        return [f"{leaf} {shares[leaf].node_min:.0%}" for leaf in others]

    def _for_more(self) -> str:
        """A share counts only against siblings that use something."""
        usage = self.policy.roll_up(self.sums.usage)
        for each in ancestry(self.name):
            if any(
                usage[other] for other in self.policy.children[parent_of(each)] if other != each
            ):
                whose = "its" if each == self.name else f"{each}'s"
                return f"For more, raise {whose} share."
        return "No other class uses any, so for more, add nodes."

    def _gets(self) -> str:
        return f"{self.name} gets {_cpus(self.usage)} ({self.usage / self.capacity:.1%})"

    def _at_cap(self, capped: str) -> str:
        whose = "its" if capped == self.name else f"{capped}'s"
        return (
            f"{self._gets()} and wants about {_cpus(self.demand)}, but {whose} max of "
            f"{self.policy.classes[capped].max} holds it there. To give it more, raise that: "
            f"rackbank policy set {capped} --max …"
        )

    def _because(self, cause: Cause) -> str:
        gets, due = self._gets(), f"{_cpus(self.due)} ({self.due / self.capacity:.1%})"
        nodes = "one node" if self.nodes == 1 else f"{self.nodes:,} nodes"
        few = f"only {nodes}"
        if not self.is_counted:
            nodes, few = "nodes", "too few nodes"
        match cause:
            case "demand" if not self.demand:
                return f"{self.name} is idle. It could have {due}, which others may use meanwhile."
            case "demand" if self.usage < (1 - STARVED) * self.demand:
                return (
                    f"{gets}, and wants only about {_cpus(self.demand)}. With more work it could "
                    f"have {due}."
                )
            case "demand":
                return f"{gets}, and wants little or no more. With more work it could have {due}."
            case "unmanaged":
                named = sorted(
                    self.sums.unmanaged.keys() - {OTHER_WORK}, key=lambda n: -self.sums.unmanaged[n]
                )
                return (
                    f"{gets}, because unmanaged work takes {_cpus(self.lost)} of the {nodes} where "
                    f"it is busy{f' (most of all {listed(named[:3])})' if named else ''}. Match "
                    "that work to a class, or stop it; `rackbank adopt plan` lists it."
                )
            case "node_min":
                return (
                    f"{gets} of the {due} that it is due, because on the {nodes} where it is busy, "
                    f"other classes keep their node_min ({listed(self._others_node_mins())}). "
                    "Lower those, or run it on more nodes."
                )
            case "placement" if self.mode == "static" and self.usage < 0.9 * min(
                self.due, self.demand
            ):
                return (
                    f"{gets} of the {due} that it is due, because it is busy on {few} and "
                    "plain weights don't make up for that. Use `rackbank mode banking`, or run it "
                    "on more nodes."
                )
            case "placement":
                is_full = self.usage >= 0.9 * self.demand
                where = "which it fills" if is_full else "which other classes need too"
                return (
                    f"{gets} and could have {due}, but it is busy on {few}, {where}. Run it "
                    "on more nodes; `rackbank shares --by node` shows where it is."
                )
            case "mode":
                return (
                    f"{gets} of the {due} that it is due, because the mode is observe, and nothing "
                    "is enforced. Use `rackbank mode banking`."
                )
        if self.mode == "observe":
            return f"{gets}, and is due {due}; the mode is observe, and nothing is enforced."
        return f"{gets}, all that the policy gives it just now. {self._for_more()}"


_CAUSES = {
    "demand": "its own lack of work",
    "placement": "placement",
    "node_min": "others' node_min",
    "unmanaged": "unmanaged work",
    "mode": "the observe mode",
}


def _cpus(amount: float) -> str:
    return f"{amount:,.2f} CPUs"
