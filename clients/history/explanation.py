"""The implementation of `explain --at`: what held a class back in one past minute on one node."""

import time
from datetime import datetime
from pathlib import Path

from rackbank.agents.history import queries, records
from rackbank.agents.network.local_client import ask
from rackbank.banking.measure import NEEDY_WAITING
from rackbank.clients.history.recordings import query_pages, select_nodes
from rackbank.common.aliases import Json
from rackbank.common.errors import BadInput, Failure
from rackbank.common.times import TimeLike, describe_zone, to_datetime
from rackbank.policy.classes import Policy, ancestry, parent_of
from rackbank.policy.file import parse_policy
from rackbank.policy.owners import decode_part
from rackbank.policy.templates import has_variable

_FUTURE_S_MAX = 60
"""How far in the future `--at` may be."""
_RECORDED_S_MIN = 5.0
"""A shorter record has only a few periods, which say little about who had the CPU."""

_SIGNIFICANT_PART = 0.1
"""Unmanaged work is named above this part of a node; usage this near a `node_min` is at it."""
_WHOLE_PART = 0.95
"""A class that was active for this part of a record was so throughout."""
_BEHIND_PART = 0.8
"""Past use is named if it left a class less than this part of a sibling's share."""
_NAMED_MAX = 3
"""How many other classes, or unmanaged cgroups, an explanation names."""


def explain_at(folder: Path, service_class: str, node: str | None, at: TimeLike) -> Json:
    """Returns what `rackbank explain --at --json` prints."""
    now = time.time()
    moment = to_datetime(at, now)
    if moment.timestamp() > now + _FUTURE_S_MAX:
        raise BadInput(f"{moment:%Y-%m-%d %H:%M %Z} is yet to come; give a time in the last week")
    nodes = select_nodes(ask(folder, "GetStatus")["members"], None if node is None else [node])
    if len(nodes) != 1:
        raise BadInput("each node has its own history; name one with --node")
    node, page = next(query_pages(folder, nodes, queries.GetMinute(int(moment.timestamp()))))
    if "problem" in page:
        raise Failure(f'only "{node}" has its minutes, and {page["problem"]}; try again later')
    if _has_just_begun(page, now, asks_now=abs(moment.timestamp() - now) < 1):
        node, page = next(query_pages(folder, nodes, queries.GetMinute(page["before"])))
    if not page.get("record"):
        raise Failure(_no_record_message(node, moment, page))
    minute = describe_minute(page["record"])
    service_class = _recorded_name(folder, service_class, minute)
    minutes = page["record"].get("summed_minutes", 1)
    began, ended = (
        datetime.fromtimestamp(page["minute"] + 60 * each, moment.tzinfo) for each in (0, minutes)
    )
    when = f"{began:%Y-%m-%d %H:%M}"
    when = f"at {when}" if minutes == 1 else f"from {when} to {ended:%H:%M}"
    limit, text = find_limit(service_class, minute)
    if limit in ("none", "node_min") and minute["mode"] in ("banking", "static"):
        policy = _policy_at(folder, page["minute"], page["minute"] + 60 * minutes)
        if policy and (sentence := describe_past_use(policy, service_class, page["record"])):
            limit, text = "past_use", f"{text} {sentence}"
    return {
        "class": service_class,
        "node": node,
        "at": page["minute"],
        "minutes": minutes,
        "zone": describe_zone(began),
        "limit": limit,
        "text": f"On {node} {when} ({describe_zone(began)}), {text}",
        **_sum_leaves(_leaves_within(service_class, minute)),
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


def _recorded_name(folder: Path, typed: str, minute: Json) -> str:
    """The name, with any owner in it encoded, of a class that ran then or is in the policy now."""
    if _leaves_within(typed, minute):
        return typed
    for name in (each for leaf in minute["classes"] for each in ancestry(leaf["name"])):
        if "/".join(map(decode_part, name.split("/"))) == typed:
            return name
    policy = parse_policy(ask(folder, "GetDocuments")["policy"]["text"], "the policy in force")
    name = policy.canonical_name(typed)
    policy.require_class(name)
    if has_variable(name):
        policy.require_leaf(name)
    return name


def _no_record_message(node: str, moment: datetime, page: Json) -> str:
    minutes = filter(None, (page.get("before"), page.get("after")))
    nearest = [f"{datetime.fromtimestamp(each, moment.tzinfo):%Y-%m-%d %H:%M}" for each in minutes]
    remedy = f"try {' or '.join(nearest)}" if nearest else "it has no minutes yet"
    when = f"{moment:%Y-%m-%d %H:%M} ({describe_zone(moment)})"
    return f'"{node}" recorded nothing at {when}; {remedy}'


def find_limit(name: str, minute: Json) -> tuple[str, str]:
    """Finds what held a class back in one minute on one node.

    Returns the `limit`, and the rest of a sentence that begins with the node and the time.
    """
    leaves = _leaves_within(name, minute)
    others = [each for each in minute["classes"] if each not in leaves]
    own, seconds = _sum_leaves(leaves), minute["seconds"]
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
    is_below_share = own["usage"] < fraction * minute["cpus"]
    if unmanaged > _SIGNIFICANT_PART * minute["cpus"] and (is_below_share or not competitors):
        return "unmanaged", f"{summary} Unmanaged work took CPU that it could have used."
    if not competitors:
        return "placement", f"{summary} It waited only for itself; more needs more nodes or CPUs."
    if minute["mode"] in ("observe", "released"):
        return "none", f"{summary} No weights were in force ({minute['mode']})."
    if minute["mode"] == "banking" and all(_is_at_floor(each, minute) for each in competitors):
        return "node_min", f"{summary} It had all but what node_min keeps for the others."
    weight = sum(each["weight"] or 0.0 for each in leaves)
    return "none", f"{summary} It shared the node by weight, and had {min(weight, 1):.0%} of that."


def _policy_at(folder: Path, since: float, until: float) -> Policy | None:
    """The policy that was in force for all of a span, if there was one and it is still kept."""
    signed = [
        (datetime.fromisoformat(each["signed_at"]).timestamp(), each["text"])
        for each in ask(folder, "GetHistory")["policies"]
        if not each["conflict"]
    ]
    signed_at, text = max((each for each in signed if each[0] < until), default=(until, ""))
    return parse_policy(text, "an earlier policy") if signed_at <= since else None


def describe_past_use(policy: Policy, name: str, record: Json) -> str:
    """A sentence, if past use put a leaf well behind a sibling on its node, or else nothing.

    A record has each leaf's fraction, but not the factor in it. Between siblings with the same
    keys that were busy at the same time, only past use makes fractions differ.
    """
    own, parent = policy.find(name), parent_of(name)
    fractions = {
        leaf: amounts[records.FRACTION] / amounts[records.ACTIVE]
        for leaf, amounts in record["classes"].items()
        if parent_of(leaf) == parent and amounts[records.ACTIVE] > _WHOLE_PART * record["seconds"]
    }
    if not (own and name in fractions and policy.half_life(parent)):
        return ""
    alike = [
        each.name
        for each in filter(None, map(policy.find, fractions))
        if (each.share, each.min, each.max) == (own.share, own.min, own.max)
    ]
    ahead = max(alike, key=fractions.__getitem__)
    if fractions[name] >= _BEHIND_PART * fractions[ahead]:
        return ""
    part = fractions[name] / fractions[ahead]
    return f"Past use left it {part:.0%} of the share of {ahead}, which had used less."


def _leaves_within(name: str, minute: Json) -> list[Json]:
    return [each for each in minute["classes"] if name in ancestry(each["name"])]


def _sum_leaves(leaves: list[Json]) -> dict[str, float]:
    """Sums leaves' figures. Leaves may wait at the same time, so `waited` is their longest wait."""
    keys = ("usage", "demand", "throttled")
    sums = {key: round(sum(each[key] for each in leaves), 6) for key in keys}
    return {**sums, "waited": max((each["waited"] for each in leaves), default=0.0)}


def _is_at_floor(entry: Json, minute: Json) -> bool:
    """Whether a class used about its `node_min`, although it wanted more."""
    floor = entry["node_min"] * minute["capacity"]
    return bool(abs(entry["usage"] - floor) < _SIGNIFICANT_PART * floor < entry["demand"] - floor)


def _describe_others(others: list[Json], minute: Json, unmanaged: float) -> str:
    """A sentence about the other users of the node, or nothing."""
    parts = [f"{each['name']} had {each['usage']:.3g}" for each in others[:_NAMED_MAX]]
    if rest := others[_NAMED_MAX:]:
        parts.append(f"{len(rest)} more had {sum(each['usage'] for each in rest):.3g}")
    if unmanaged > _SIGNIFICANT_PART * minute["cpus"]:
        names = ", ".join(each["name"] for each in minute["unmanaged"][:_NAMED_MAX])
        parts.append(f"unmanaged work had {unmanaged:.3g}" + (f" ({names})" if names else ""))
    return f" Meanwhile {', '.join(parts)}." if parts else ""
