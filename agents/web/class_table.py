"""The page's table of classes: a row for each, to count, filter and sort for any viewer."""

import math
from collections import Counter
from functools import cached_property
from operator import itemgetter
from typing import get_args

from rackbank.agents.web.listing import SortKey, by_text, sorted_by
from rackbank.banking.class_states import SHORT_PART, SLIGHT_CPUS, RecentUse, State, summarize
from rackbank.common.aliases import Json
from rackbank.policy.classes import Policy
from rackbank.policy.owners import decode_part
from rackbank.topology.location import natural_sort_key

STATES: tuple[str, ...] = get_args(State)
TROUBLED_STATES = "short", "capped", "hogging"
WORST_MAX = 5
ASCENDING_SORTS = "worst", "tree", "name", "owner", "state", "of_due", "allowance_s"
SORTS = *ASCENDING_SORTS, "usage", "due", "demand", "past_use_factor", "running", "waiting"
_COPIED_KEYS = "name", "state", "due", "past_use_factor", "past_use_s", "allowance_s"


def class_row(policy: Policy, figures: Json, capacity: float) -> Json:
    """A class's row, from its figures in `shares` or `explain`. Its usage is the recent average."""
    name, found = figures["name"], policy.find(figures["name"])
    recent = RecentUse(figures["state"], figures["recent_usage"], figures["due"])
    variable, owner = [(None, None), *(found.owners.items() if found else ())][-1]
    return {key: figures[key] for key in (*_COPIED_KEYS, "running", "waiting")} | {
        "leaf": policy.is_leaf(name),
        "template": found.template if found else None,
        "owner": owner,
        "owner_kind": variable and variable.strip("{}"),
        "summary": summarize("It", recent, capacity),
        "usage": recent.usage,
        "demand": _demand(figures),
        "of_due": _part_of_due(figures),
        "max": round(found.cap(capacity), 6) if found and found.max else None,
    }


def _demand(figures: Json) -> float:
    """The demand to show: the last period's, but at least the averaged due and usage."""
    return float(max(figures["demand"], figures["due"], figures["recent_usage"]))


def _part_of_due(figures: Json) -> float | None:
    """Usage divided by due. None for a class that wants too little to judge, such as a shell."""
    usage, due = figures["recent_usage"], figures["due"]
    is_slight = figures["state"] == "ok" and usage < SHORT_PART[True] * due
    if not due or (is_slight and figures["demand"] - usage <= SLIGHT_CPUS):
        return None
    part: float = round(usage / due, 4)
    return part


def badness(figures: Json) -> tuple[int, float, str]:
    """The sort key for worst first: a short class by the part that it gets, others by size.

    Only one digit of that counts, so that noise doesn't make rows change places.
    """
    state, usage = figures["state"], figures["recent_usage"]
    measures = {
        "short": usage / (figures["due"] or math.inf),
        "capped": usage - figures["demand"],
        "waiting": -figures["waiting"],
    }
    measure = float(f"{measures.get(state, -usage):.1g}")
    return STATES.index(state) if state in STATES else len(STATES), measure, figures["name"]


_SORT_KEYS: dict[str, SortKey] = {
    "worst": badness,
    "state": badness,
    "name": by_text("name"),
    "owner": lambda figures: natural_sort_key(figures["name"].rpartition("/")[2].casefold()),
    "usage": lambda figures: figures["recent_usage"],
    "demand": _demand,
    "of_due": _part_of_due,
}


class ClassListing:
    """One reply of `shares`, as a table to sort and filter. Rows are built only when shown."""

    def __init__(self, at: float, policy: Policy, shares: Json) -> None:
        self.at, self.shares, self._policy = at, shares, policy
        self._orders: dict[tuple[str, bool], list[Json]] = {}

    def row(self, figures: Json) -> Json:
        return class_row(self._policy, figures, self.shares["capacity"])

    @cached_property
    def overview(self) -> Json:
        """The cluster's totals, its leaves counted by state, and the worst of them."""
        leaves = [each for each in self._in_order("worst", False) if each["leaf"]]
        counts = Counter(each["state"] for each in leaves)
        worst = {s: [e for e in leaves if e["state"] == s][:WORST_MAX] for s in TROUBLED_STATES}
        copied = "capacity", "mode", "nodes_by_mode", "has_half_life", "templates"
        return {key: self.shares[key] for key in copied} | {
            "at": round(self.at, 1),
            "usage": round(sum(each["recent_usage"] for each in leaves), 6),
            "counts": {state: counts[state] for state in STATES},
            "worst": {state: [*map(self.row, found)] for state, found in worst.items()},
        }

    def select(
        self, sort: str, is_descending: bool, text: str, state: str, under: str, kind: str
    ) -> list[Json]:
        """The figures of the classes that pass the filters, in order. `kind` is an owner's."""
        found = self._in_order(sort, is_descending)
        if state or (sort == "worst" and not text):
            found = [each for each in found if each["leaf"] and state in ("", each["state"])]
        if under:
            found = [each for each in found if each["name"].startswith(f"{under}/")]
        if kind:
            found = [each for each in found if (each["template"] or "").endswith(f"{{{kind}}}")]
        if text:
            found = [each for each in found if text.casefold() in self._texts[each["name"]]]
        return found

    @cached_property
    def _texts(self) -> dict[str, str]:
        """Each name, both as it is spelt and with its owners' names as people write them."""
        names = (each["name"] for each in self.shares["classes"])
        return {name: f"{name}\n{decode_part(name)}".casefold() for name in names}

    def _in_order(self, sort: str, is_descending: bool) -> list[Json]:
        if (found := self._orders.get((sort, is_descending))) is None:
            classes = self.shares["classes"]
            if sort == "tree":
                found = classes[:: -1 if is_descending else 1]
            else:
                found = sorted_by(classes, _SORT_KEYS.get(sort, itemgetter(sort)), is_descending)
            self._orders[sort, is_descending] = found
        return found
