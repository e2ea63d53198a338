"""`explain --at`: who had one node's CPU in one minute, and what held a class back there."""

import time
from datetime import datetime
from pathlib import Path
from typing import Any

from rackbank.agents.history import records, topics
from rackbank.agents.local.client import ask
from rackbank.banking.node.measuring import NEEDY_WAITING
from rackbank.banking.policy.file import parse_policy
from rackbank.banking.policy.tree import ancestry
from rackbank.clients.recorded import gather, nodes_among
from rackbank.clients.times import When, describe_zone, moment_of
from rackbank.topology.text.inputs import BadInput, Failure, quoted, suggestion

Json = dict[str, Any]
NOTICED_PART = 0.1
"""Of a node, for unmanaged work; of a `node_min`, for a class that is held at it."""
NAMED_MAX = 3
_AHEAD_S = 60
_TELLING_S = 5.0
"""Less of a minute is a few periods, which say little about who had the CPU."""


def explain_at(folder: Path, service_class: str, node: str | None, at: When) -> Json:
    now = time.time()
    moment = moment_of(at, now)
    if moment.timestamp() > now + _AHEAD_S:
        raise BadInput(f"{moment:%Y-%m-%d %H:%M %Z} is yet to come; give a time in the last week")
    nodes = nodes_among(ask(folder, "GetStatus")["members"], None if node is None else [node])
    if len(nodes) != 1:
        raise BadInput("each node has its own history; name one with --node")
    node, page = next(gather(folder, nodes, topics.MINUTE, {"at": int(moment.timestamp())}))
    if "problem" in page:
        raise Failure(f'only "{node}" has its minutes, and {page["problem"]}; try again later')
    if _has_just_begun(page, now, asks_now=abs(moment.timestamp() - now) < 1):
        node, page = next(gather(folder, nodes, topics.MINUTE, {"at": page["before"]}))
    if not page.get("record"):
        raise Failure(_nothing_recorded(node, moment, page))
    minute = describe_minute(page["record"])
    _require_class(folder, service_class, minute)
    began = datetime.fromtimestamp(page["minute"], moment.tzinfo)
    limit, text = judge(service_class, minute)
    return {
        "class": service_class,
        "node": node,
        "at": page["minute"],
        "zone": describe_zone(began),
        "limit": limit,
        "text": f"On {node} at {began:%Y-%m-%d %H:%M} ({describe_zone(began)}), {text}",
        **_sum_of(_within(service_class, minute)),
        **minute,
    }


def describe_minute(record: Json) -> Json:
    """Amounts are means, in CPUs; `waited` is in seconds. There is no weight in observe mode."""
    seconds, modes = record["seconds"], record["modes"]
    governed = sum(s for mode, s in modes.items() if mode not in ("observe", "released")) / seconds
    classes = []
    for name, amounts in sorted(record["classes"].items(), key=lambda e: -e[1][records.USAGE]):
        active_s = amounts[records.ACTIVE] or seconds
        weight = amounts[records.WEIGHT] / (active_s * governed) if governed else 0.0
        described = {
            "usage": amounts[records.USAGE] / seconds,
            "demand": amounts[records.DEMAND] / seconds,
            "throttled": amounts[records.THROTTLED] / seconds,
            "waited": min(amounts[records.WAITING], seconds),
            "fraction": amounts[records.FRACTION] / active_s,
            "node_min": amounts[records.NODE_MIN] / active_s,
        }
        rounded = {key: round(value, 6) for key, value in described.items()}
        classes.append({"name": name, **rounded, "weight": round(min(weight, 1.0), 6) or None})
    unmanaged = sorted(record["unmanaged"].items(), key=lambda each: -each[1])
    return {
        "seconds": round(seconds, 3),
        "mode": max(modes, key=modes.__getitem__),
        "cpus": round(record["cpus"] / seconds, 6),
        "capacity": round(record["capacity"] / seconds, 6),
        "classes": classes,
        "unmanaged": [{"name": name, "usage": round(s / seconds, 6)} for name, s in unmanaged],
    }


def judge(name: str, minute: Json) -> tuple[str, str]:
    """The `limit`, and the rest of a sentence that begins with where and when."""
    inside = _within(name, minute)
    others = [each for each in minute["classes"] if each not in inside]
    own, seconds = _sum_of(inside), minute["seconds"]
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


def _has_just_begun(page: Json, now: float, *, asks_now: bool) -> bool:
    """Whether the minute before answers better. Asking makes a node save, however little it has."""
    if not (page["before"] and now - page["before"] < 120):
        return False
    return not page["record"] or (asks_now and page["record"]["seconds"] < _TELLING_S)


def _within(name: str, minute: Json) -> list[Json]:
    return [each for each in minute["classes"] if name in ancestry(each["name"])]


def _sum_of(leaves: list[Json]) -> dict[str, float]:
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


def _require_class(folder: Path, name: str, minute: Json) -> None:
    """One that ran then need not be in the policy now."""
    if not _within(name, minute):
        text = ask(folder, "GetDocuments")["policy"]["text"]
        if name not in (classes := parse_policy(text, "the policy in force").classes):
            raise BadInput(f"the policy has no class {quoted(name)}; {suggestion(name, classes)}")


def _nothing_recorded(node: str, moment: datetime, page: Json) -> str:
    nearest = [
        f"{datetime.fromtimestamp(page[side], moment.tzinfo):%Y-%m-%d %H:%M}"
        for side in ("before", "after")
        if page.get(side)
    ]
    remedy = f"try {' or '.join(nearest)}" if nearest else "it has no minutes yet"
    return (
        f'"{node}" recorded nothing at {moment:%Y-%m-%d %H:%M} ({describe_zone(moment)}); {remedy}'
    )
