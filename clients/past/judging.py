"""What held a class back in one recorded minute of one node."""

from rackbank.agents.history import records
from rackbank.banking.node.measuring import NEEDY_WAITING
from rackbank.banking.policy.tree import ancestry
from rackbank.common.aliases import Json

NOTICED_PART = 0.1
"""Of a node, for unmanaged work; of a `node_min`, for a class that is held at it."""
NAMED_MAX = 3


def judge(name: str, minute: Json) -> tuple[str, str]:
    """The `limit`, and the rest of a sentence that begins with where and when."""
    inside = leaves_within(name, minute)
    others = [each for each in minute["classes"] if each not in inside]
    own, seconds = sum_of(inside), minute["seconds"]
    lost = minute["cpus"] - minute["capacity"]
    had = _who_else(others, minute, lost)
    if not inside:
        folded = any(each["name"] == records.OTHER for each in others)
        state = f"was idle, or is among {records.OTHER}" if folded else "was idle"
        return "demand", f"{name} {state}.{had}"
    told = (
        f"{name} used {own['usage']:.3g} of {minute['cpus']:.3g} CPUs, wanted {own['demand']:.3g}, "
        f"and waited for {own['waited']:.1f} of {round(seconds, 1):g} s.{had}"
    )
    fraction = sum(each["fraction"] for each in inside)
    rivals = [each for each in others if each["usage"] > NEEDY_WAITING * minute["cpus"]]
    if own["throttled"] > NEEDY_WAITING:
        return "max", f"{told} A max held it back."
    if own["waited"] <= NEEDY_WAITING * seconds:
        return "demand", f"{told} It got all that it wanted."
    if lost > NOTICED_PART * minute["cpus"] and (
        not rivals or own["usage"] < fraction * minute["cpus"]
    ):
        return "unmanaged", f"{told} Unmanaged work took CPU that it could have used."
    if not rivals:
        return "placement", f"{told} It waited only for itself; more needs more nodes or CPUs."
    if minute["mode"] in ("observe", "released"):
        return "none", f"{told} No weights were in force ({minute['mode']})."
    if minute["mode"] == "banking" and all(_is_at_floor(each, minute) for each in rivals):
        return "node_min", f"{told} It had all but what node_min keeps for the others."
    weight = sum(each["weight"] or 0.0 for each in inside)
    return "none", f"{told} It shared the node by weight, and had {min(weight, 1):.0%} of that."


def leaves_within(name: str, minute: Json) -> list[Json]:
    return [each for each in minute["classes"] if name in ancestry(each["name"])]


def sum_of(leaves: list[Json]) -> dict[str, float]:
    """Leaves may have waited at the same time, so a parent's wait is the longest of theirs."""
    keys = ("usage", "demand", "throttled")
    sums = {key: round(sum(each[key] for each in leaves), 6) for key in keys}
    return {**sums, "waited": max((each["waited"] for each in leaves), default=0.0)}


def _is_at_floor(rival: Json, minute: Json) -> bool:
    floor = rival["node_min"] * minute["capacity"]
    return bool(abs(rival["usage"] - floor) < NOTICED_PART * floor < rival["demand"] - floor)


def _who_else(others: list[Json], minute: Json, lost: float) -> str:
    parts = [f"{each['name']} had {each['usage']:.3g}" for each in others[:NAMED_MAX]]
    if rest := others[NAMED_MAX:]:
        parts.append(f"{len(rest)} more had {sum(each['usage'] for each in rest):.3g}")
    if lost > NOTICED_PART * minute["cpus"]:
        names = ", ".join(each["name"] for each in minute["unmanaged"][:NAMED_MAX])
        parts.append(f"unmanaged work had {lost:.3g}" + (f" ({names})" if names else ""))
    return f" Meanwhile {', '.join(parts)}." if parts else ""
