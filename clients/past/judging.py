"""What held a class back in one recorded minute of one node."""

from rackbank.agents.history import records
from rackbank.banking.node.measuring import NEEDY_WAITING
from rackbank.banking.policy.tree import ancestry
from rackbank.common.aliases import Json

_SIGNIFICANT_PART = 0.1
"""Unmanaged work is named above this part of a node; usage this near a `node_min` is at it."""
_NAMED_MAX = 3
"""How many other classes, or unmanaged cgroups, an explanation names."""


def judge(name: str, minute: Json) -> tuple[str, str]:
    """Finds what held a class back in one minute on one node.

    Returns the `limit`, and the rest of a sentence that begins with the node and the time.
    """
    leaves = leaves_within(name, minute)
    others = [each for each in minute["classes"] if each not in leaves]
    own, seconds = sum_of(leaves), minute["seconds"]
    unmanaged = minute["cpus"] - minute["capacity"]
    meanwhile = _describe_others(others, minute, unmanaged)
    if not leaves:
        folded = any(each["name"] == records.OTHER for each in others)
        state = f"was idle, or is among {records.OTHER}" if folded else "was idle"
        return "demand", f"{name} {state}.{meanwhile}"
    summary = (
        f"{name} used {own['usage']:.3g} of {minute['cpus']:.3g} CPUs, wanted {own['demand']:.3g}, "
        f"and waited for {own['waited']:.1f} of {round(seconds, 1):g} s.{meanwhile}"
    )
    fraction = sum(each["fraction"] for each in leaves)
    competitors = [each for each in others if each["usage"] > NEEDY_WAITING * minute["cpus"]]
    if own["throttled"] > NEEDY_WAITING:
        return "max", f"{summary} A max held it back."
    if own["waited"] <= NEEDY_WAITING * seconds:
        return "demand", f"{summary} It got all that it wanted."
    if unmanaged > _SIGNIFICANT_PART * minute["cpus"] and (
        not competitors or own["usage"] < fraction * minute["cpus"]
    ):
        return "unmanaged", f"{summary} Unmanaged work took CPU that it could have used."
    if not competitors:
        return "placement", f"{summary} It waited only for itself; more needs more nodes or CPUs."
    if minute["mode"] in ("observe", "released"):
        return "none", f"{summary} No weights were in force ({minute['mode']})."
    if minute["mode"] == "banking" and all(_is_at_floor(each, minute) for each in competitors):
        return "node_min", f"{summary} It had all but what node_min keeps for the others."
    weight = sum(each["weight"] or 0.0 for each in leaves)
    return "none", f"{summary} It shared the node by weight, and had {min(weight, 1):.0%} of that."


def leaves_within(name: str, minute: Json) -> list[Json]:
    return [each for each in minute["classes"] if name in ancestry(each["name"])]


def sum_of(leaves: list[Json]) -> dict[str, float]:
    """Sums leaves' figures. Leaves may wait at the same time, so `waited` is their longest wait."""
    keys = ("usage", "demand", "throttled")
    sums = {key: round(sum(each[key] for each in leaves), 6) for key in keys}
    return {**sums, "waited": max((each["waited"] for each in leaves), default=0.0)}


def _is_at_floor(competitor: Json, minute: Json) -> bool:
    """Whether a class used about its `node_min`, although it wanted more."""
    floor = competitor["node_min"] * minute["capacity"]
    return bool(
        abs(competitor["usage"] - floor) < _SIGNIFICANT_PART * floor < competitor["demand"] - floor
    )


def _describe_others(others: list[Json], minute: Json, unmanaged: float) -> str:
    """A sentence about the other users of the node, or nothing."""
    parts = [f"{each['name']} had {each['usage']:.3g}" for each in others[:_NAMED_MAX]]
    if rest := others[_NAMED_MAX:]:
        parts.append(f"{len(rest)} more had {sum(each['usage'] for each in rest):.3g}")
    if unmanaged > _SIGNIFICANT_PART * minute["cpus"]:
        names = ", ".join(each["name"] for each in minute["unmanaged"][:_NAMED_MAX])
        parts.append(f"unmanaged work had {unmanaged:.3g}" + (f" ({names})" if names else ""))
    return f" Meanwhile {', '.join(parts)}." if parts else ""
