"""Explains why a class gets the CPU that it gets, for `rackbank explain` and `rackbank top`.

The figures and their terms come from `losses`. This module ranks the causes, and words them.
"""

from dataclasses import dataclass, replace

from rackbank.banking.budgets import node_shares
from rackbank.banking.class_states import (
    AT_LIMIT_PART,
    HOG_RATIO,
    MAJORITY_PART,
    SHORT_PART,
    SLIGHT_CPUS,
    RecentUse,
    summarize,
)
from rackbank.banking.losses import (
    SIGNIFICANT_LOSS,
    STARVED_PART,
    Cause,
    ClusterTotals,
    Limit,
    LossAnalysis,
)
from rackbank.banking.past_use_text import describe_allowances, describe_factors
from rackbank.banking.reports import OTHER_WORK
from rackbank.common.amounts import format_cpus, format_part
from rackbank.common.errors import listed
from rackbank.policy.classes import Policy, ancestry, parent_of


@dataclass(frozen=True)
class Explanation:
    """What limits one class's CPU, as a keyword and as sentences for the user."""

    limit: Limit
    text: str
    losses: dict[Cause, float]
    """The CPUs that each cause costs the class."""
    notes: tuple[str, ...] = ()
    """The parts of `text` about past use and allowances, which hold whatever the limit is."""


def explain(
    policy: Policy, name: str, totals: ClusterTotals, mode: str, recent: RecentUse | None = None
) -> Explanation:
    """`policy` is the tree as the root has it, with past use applied (see `with_past_use`).

    Given the class's `recent` use, the text never contradicts the state there.
    """
    explainer = _Explainer(policy, name, totals, mode, recent)
    found, applies = explainer.explanation(), explainer.demand > 0 and mode != "observe"
    usage = policy.roll_up(totals.usage)
    factors = describe_factors(policy, name, totals.past_use, applies=applies)
    allowances = describe_allowances(policy, name, totals.allowances, usage, totals.capacity)
    notes = tuple(filter(None, map(" ".join, (factors, allowances))))
    return replace(found, text=" ".join([found.text, *notes]), notes=notes)


class _Explainer(LossAnalysis):
    """Puts one class's figures into words."""

    def explanation(self) -> Explanation:
        capped = self.binding_cap()
        is_raised = self.moved_by_requests > SIGNIFICANT_LOSS * self.requested > 0
        if is_raised and self.mode != "observe" and not self.is_short():
            found = Explanation("requests", self._own_requests_text(), {})
        else:
            found = self._of_period(capped)
        return replace(found, text=self._with_state(found, capped) + self._work_text())

    def _with_state(self, found: Explanation, capped: str | None) -> str:
        """The text for this period, unless the period is at odds with the last few seconds."""
        if not self.recent or self.recent.state in ("idle", "waiting"):
            return found.text
        state = self.recent.state
        summary = summarize(self.name, self.recent, self.capacity)
        is_held = capped is not None and capped in ancestry(self.name)
        if state == "capped":
            agrees = is_held
        elif state == "short":
            agrees = not is_held and self.is_short()
        elif state == "hogging":
            takes_much = min(HOG_RATIO[True] * self.due, MAJORITY_PART[True] * self.capacity)
            if agrees := self.usage > takes_much and not is_held:
                return f"{summary} {self._hog_advice(found)}"
        else:
            is_wanting = self.demand - self.usage > SLIGHT_CPUS
            is_behind = is_held or self.usage < SHORT_PART[False] * self.due
            agrees = not (is_wanting and is_behind) and bool(self.demand or not self.recent.usage)
        if agrees:
            return found.text
        latest = f"it got {_cpus(self.usage)} and wanted about {_cpus(self.demand)}"
        return f"{summary} That is over the last few seconds. In the last period {latest}."

    def _own_requests_text(self) -> str:
        by_policy = self.due - self.moved_by_requests
        return (
            f"{self._usage_text()}, because pods request {_cpus(self.requested)} of it. The policy "
            f"alone would give it {_cpus(by_policy)}, but a pod always gets its request. For less, "
            "lower the requests."
        )

    def _others_requests(self) -> str:
        """The other classes whose pods request CPU, the largest first."""
        requests = {n: cpus for n, cpus in self.totals.requests.items() if n not in self.leaves}
        names = sorted(requests, key=lambda name: -requests[name])
        return listed([f"{name} {_cpus(requests[name])}" for name in names]) if names else ""

    def _hog_advice(self, found: Explanation) -> str:
        if self.mode == "observe" or (found.limit == "requests" and self.moved_by_requests > 0):
            return found.text  # A max wouldn't help.
        if self.mode == "static":
            return "Plain weights allow that; use `rackbank mode banking`, or give it a max."
        return "It takes what others leave on its nodes, or its node_min. A max would limit it."

    def _work_text(self) -> str:
        if not (self.waiting or (self.running and not self.demand)):
            return ""
        counts = f"{self.running:,} running and {self.waiting:,} waiting to start"
        why = "; `rackbank jobs` says why" if self.waiting else ""
        return f" Of its tasks and leases, it has {counts}{why}."

    def _of_period(self, capped: str | None) -> Explanation:
        if capped:
            uncapped = self.target_without_caps({*ancestry(self.name), *self.descendants()})
            loss = max(0.0, uncapped - self.usage)
            return Explanation("max", self._cap_text(capped), {"max": loss})
        losses, is_enforced = self.losses(), self.mode != "observe"
        significant = {c: cpus for c, cpus in losses.items() if self.is_significant(c, cpus)}
        if self.totals.is_one_machine:
            significant.pop("placement", None)
        if not self.demand:
            significant = {"demand": self.could_have}
        elif is_enforced and self.is_significant("past_use", lost := self.lost_to_past()):
            significant["past_use"] = lost
        if is_enforced and self.is_significant("requests", -self.moved_by_requests):
            significant["requests"] = -self.moved_by_requests
        ranked = sorted(significant, key=lambda cause: -significant[cause]) or ["none"]
        if ranked[0] == "demand" and self.is_held_by_floors(losses["node_min"]):
            # The class wants little, but more work on those nodes would gain it nothing.
            significant["node_min"] = losses["node_min"]
            ranked = list(dict.fromkeys(["node_min", *ranked]))
        if ranked[0] in ("none", "demand") and self.is_short():
            causes = [each for each in losses if each not in ("demand", "unmanaged")]
            cause = max(causes, key=losses.__getitem__)
            significant[cause] = losses[cause]
            ranked = [cause, *(each for each in ranked if each not in (cause, "none"))]
        first, *others = ranked
        text = self._cause_text(first)
        if self.usage < SHORT_PART[True] * self.due:  # More work is no remedy for such a class.
            others = [cause for cause in others if cause != "demand"]
        if others:
            also = (f"{_cpus(significant[cause])} to {_CAUSES[cause]}" for cause in others)
            text += f" It also loses {' and '.join(also)}."
        return Explanation("none" if first == "mode" else first, text, significant)

    def _others_node_mins(self) -> list[str]:
        """The other busy classes that have a `node_min`, the largest first."""
        mins = {n: share.node_min for n, share in node_shares(self.policy, self.capacity).items()}
        others = [n for n in mins if n not in self.leaves and self.totals.usage.get(n) and mins[n]]
        return [f"{n} {100 * mins[n]:.3g}%" for n in sorted(others, key=lambda n: -mins[n])]

    def _advice(self) -> str:
        """Advice on how to get more. A share counts only against siblings that use some CPU."""
        usage = self.policy.roll_up(self.totals.usage)
        for each in ancestry(self.name):
            siblings = self.policy.children[parent_of(each)]
            if any(usage[other] for other in siblings if other != each):
                return f"For more, raise {self._whose(each)} share."
        more = "CPUs" if self.totals.is_one_machine else "nodes"
        return f"No other class uses any, so for more, add {more}."

    def _usage_text(self) -> str:
        return f"{self.name} gets {self._amount(self.usage)}"

    def _amount(self, cpus: float) -> str:
        return f"{_cpus(cpus)} ({format_part(cpus / self.capacity)})"

    def _whose(self, name: str) -> str:
        return "its" if name == self.name else f"{name}'s"

    def _cap_text(self, capped: str) -> str:
        cap = self.policy.classes[capped].cap(self.capacity)
        is_cut = self.policy.roll_up(self.totals.usage)[capped] < AT_LIMIT_PART * cap
        holds = "holds it there, while an overrun is paid back" if is_cut else "holds it there"
        return (
            f"{self._usage_text()} and wants about {_cpus(self.demand)}, but {self._whose(capped)} "
            f"max of {self.policy.classes[capped].max} {holds}. To give it more, raise "
            f"that: rackbank policy set {capped} --max …"
        )

    def _crowded_text(self, gets: str) -> str:
        """For a class that may have no other node to run on."""
        if (self.totals.nodes or self.totals.is_one_machine) == 1:
            where = "the only node"
        elif self.nodes >= self.totals.nodes:
            where = f"all {self.totals.nodes:,} nodes"
        else:
            where = "nodes that its children share"
        if self.usage >= 0.9 * self.demand:
            return f"{gets}. It is busy on {where}, and gets about all that it wants there."
        advice = "If that lasts, `rackbank shares --by node` shows who has the CPUs."
        if self.mode == "static":
            advice = "Plain weights don't make up for that; use `rackbank mode banking`."
        return f"{gets}. It is busy on {where}, where other classes need CPUs too. {advice}"

    def _cause_text(self, cause: Cause) -> str:
        gets, due, most = self._usage_text(), self._amount(self.due), self._amount(self.could_have)
        is_short = self.usage < 0.9 * self.due
        gets_less = f"{gets} of the {due} that it is due"
        gets_less = gets_less if is_short else f"{gets} of the {most} that it could have"
        nodes = "one node" if self.nodes == 1 else f"{self.nodes:,} nodes"
        few = f"only {nodes}"
        if not self.is_node_count_exact:
            nodes, few = "nodes", "too few nodes"
        has_other_nodes = not (self.totals.is_one_machine or self.may_be_everywhere)
        # Reports count only the nodes where it lacks CPU, so it may have light work on all others.
        is_uneven = self.filling_demand < self.demand - SLIGHT_CPUS
        is_busy = "wants more CPU" if is_uneven else "is busy"
        move = "spread its work more evenly" if is_uneven else "run it on more nodes"
        move = move if self.filling_demand else "move some of its work to less busy nodes"
        match cause:
            case "demand" if not self.demand and (self.running or self.waiting):
                return f"{self.name} uses no CPU just now. It could have {most}."
            case "demand" if not self.demand:
                return f"{self.name} is idle. It could have {most}, which others may use meanwhile."
            case "demand" if self.usage < (1 - STARVED_PART) * self.demand:
                wants = f"wants only about {_cpus(self.demand)}"
                return f"{gets}, and {wants}. With more work it could have {most}."
            case "demand":
                return f"{gets}, and wants little or no more. With more work it could have {most}."
            case "unmanaged":
                usage = self.totals.unmanaged
                named = sorted(usage.keys() - {OTHER_WORK}, key=lambda name: -usage[name])
                largest = f" (most of all {listed(named[:3])})" if named else ""
                return (
                    f"{gets}, because unmanaged work takes {_cpus(self.unmanaged)} of the {nodes} "
                    f"where it {is_busy}{largest}. Match that work to a class, or stop it; "
                    "`rackbank adopt plan` lists it."
                )
            case "requests":
                return (
                    f"{gets}, less than its share, because other classes' pods get what they "
                    f"request ({self._others_requests()}). Lower those requests."
                )
            case "node_min" if requests := self._others_requests():
                return (
                    f"{gets_less}, because on the {nodes} where it {is_busy}, other classes keep "
                    f"what their pods request ({requests}), and their node_min. Lower those."
                )
            case "node_min":
                remedy = f", or {move}" if has_other_nodes else ""
                return (
                    f"{gets_less}, because on the {nodes} where it {is_busy}, other classes keep "
                    f"their node_min ({listed(self._others_node_mins())}). Lower those{remedy}."
                )
            case "placement" if not has_other_nodes:
                return self._crowded_text(gets_less)
            case "placement" if self.mode == "static" and is_short:
                return (
                    f"{gets_less}, because it {is_busy} on {few} and plain weights don't make up "
                    f"for that. Use `rackbank mode banking`, or {move}."
                )
            case "placement":
                is_full = self.usage >= 0.9 * self.demand
                where = "which it fills" if is_full else "which other classes need too"
                return (
                    f"{gets_less}, because it {is_busy} on {few}, {where}. "
                    f"{move.capitalize()}; `rackbank shares --by node` shows where it is."
                )
            case "past_use":
                return f"{gets}, and wants more, but classes that have used less go first."
            case "mode":
                advice = "Use `rackbank mode banking`."
                return (
                    f"{gets_less}, because the mode is observe, and nothing is enforced. {advice}"
                )
        if self.mode == "observe":
            return f"{gets}, and is due {due}; the mode is observe, and nothing is enforced."
        return f"{gets}, all that the policy gives it just now. {self._advice()}"


_CAUSES = {
    "demand": "its own lack of work",
    "placement": "placement",
    "node_min": "others' node_min",
    "unmanaged": "unmanaged work",
    "past_use": "past use",
    "requests": "others' requests",
    "mode": "the observe mode",
}


def _cpus(amount: float) -> str:
    return f"{format_cpus(amount)} CPUs"
