"""`explain --at`: fetches one node's minute, and says who had the CPU then."""

import time
from datetime import datetime
from pathlib import Path

from rackbank.agents.history import records, topics
from rackbank.agents.local.client import ask
from rackbank.banking.policy.file import parse_policy
from rackbank.clients.past.judging import judge, leaves_within, sum_of
from rackbank.clients.past.recorded import gather, nodes_among
from rackbank.common.aliases import Json
from rackbank.topology.text.inputs import BadInput, Failure, quoted, suggestion
from rackbank.topology.text.times import When, describe_zone, moment_of

_FUTURE_S_MAX = 60
"""How far in the future `--at` may be."""
_RECORDED_S_MIN = 5.0
"""A shorter record has only a few periods, which say little about who had the CPU."""


def explain_at(folder: Path, service_class: str, node: str | None, at: When) -> Json:
    """Returns what `rackbank explain --at --json` prints."""
    now = time.time()
    moment = moment_of(at, now)
    if moment.timestamp() > now + _FUTURE_S_MAX:
        raise BadInput(f"{moment:%Y-%m-%d %H:%M %Z} is yet to come; give a time in the last week")
    nodes = nodes_among(ask(folder, "GetStatus")["members"], None if node is None else [node])
    if len(nodes) != 1:
        raise BadInput("each node has its own history; name one with --node")
    node, page = next(gather(folder, nodes, topics.GetMinute(int(moment.timestamp()))))
    if "problem" in page:
        raise Failure(f'only "{node}" has its minutes, and {page["problem"]}; try again later')
    if _has_just_begun(page, now, asks_now=abs(moment.timestamp() - now) < 1):
        node, page = next(gather(folder, nodes, topics.GetMinute(page["before"])))
    if not page.get("record"):
        raise Failure(_no_record_message(node, moment, page))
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
        **sum_of(leaves_within(service_class, minute)),
        **minute,
    }


def describe_minute(record: Json) -> Json:
    """Converts a minute's record from sums to means in CPUs. `waited` is in seconds.

    A class's `weight` is None if the node spent the whole minute in observe mode or released.
    """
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


def _has_just_begun(page: Json, now: float, *, asks_now: bool) -> bool:
    """Whether the minute has barely begun, so that the previous minute is a better answer.

    A query makes the node save the current minute, however little of it has passed.
    """
    if not (page["before"] and now - page["before"] < 120):
        return False
    return not page["record"] or (asks_now and page["record"]["seconds"] < _RECORDED_S_MIN)


def _require_class(folder: Path, name: str, minute: Json) -> None:
    """Raises unless the class ran in that minute or is in the policy in force."""
    if not leaves_within(name, minute):
        text = ask(folder, "GetDocuments")["policy"]["text"]
        if name not in (classes := parse_policy(text, "the policy in force").classes):
            raise BadInput(f"the policy has no class {quoted(name)}; {suggestion(name, classes)}")


def _no_record_message(node: str, moment: datetime, page: Json) -> str:
    nearest = [
        f"{datetime.fromtimestamp(page[side], moment.tzinfo):%Y-%m-%d %H:%M}"
        for side in ("before", "after")
        if page.get(side)
    ]
    remedy = f"try {' or '.join(nearest)}" if nearest else "it has no minutes yet"
    return (
        f'"{node}" recorded nothing at {moment:%Y-%m-%d %H:%M} ({describe_zone(moment)}); {remedy}'
    )
