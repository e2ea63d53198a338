"""`usage`: asks every member for the hours that it has, since any may hold a lost node's."""

import math
import time
from datetime import UTC, datetime
from pathlib import Path

from rackbank.agents.history import topics
from rackbank.agents.history.hours import HOURS_KEPT, Row
from rackbank.agents.local.client import ask, await_tree
from rackbank.clients.past.accounts import Accounts
from rackbank.clients.past.recorded import gather
from rackbank.common.aliases import Json
from rackbank.topology.hostlist import compress_hostlist
from rackbank.topology.location import natural_order
from rackbank.topology.text.inputs import BadInput, quoted
from rackbank.topology.text.times import When, describe_zone, moment_of

NODE_HOURS_AT_ONCE = 100_000
"""A longer span is fetched in parts, which bounds this process's memory."""
_LAG_S = 90.0
"""A healthy node's latest record may seem this old, because of its period and its clock."""
_JUST_NOW_S = 10.0


def usage(folder: Path, since: When, until: When, by: str) -> Json:
    """Returns what `rackbank usage --json` prints."""
    if by not in ("class", "node", "rack"):
        raise BadInput(f"usage can't be summed by {quoted(by)}; use class, node or rack")
    now = time.time()
    began, ended = moment_of(since, now), moment_of(until, now)
    first, end = whole_hours(began, ended, now)
    await_tree(folder)
    status = ask(folder, "GetStatus")
    members, totals = status["members"], Accounts(by)
    unreached: dict[str, str] = {}
    faults: dict[str, str] = {}
    step_s = 3600 * max(1, NODE_HOURS_AT_ONCE // len(members))
    for start in range(first, end, step_s):
        rows: list[Row] = []
        asked = [each for each in members if each["name"] not in unreached]
        query = topics.GetHours(since=start, until=min(start + step_s, end))
        for name, page in gather(folder, asked, query):
            if "problem" in page:
                unreached[name] = page["problem"]
            else:
                rows += map(Row.from_json, page["rows"])
                faults |= dict.fromkeys([name] if page["faults"] else [], "; ".join(page["faults"]))
        totals.enter(rows)
    nodes = {each["name"] for each in members if not each["manager_only"]}
    healthy = nodes - unreached.keys() - faults.keys()
    gaps = [
        gap
        for node in sorted(nodes | totals.nodes, key=natural_order)
        for gap in totals.gaps(node, first, min(end, now))
        if not (node in healthy and _is_lag(gap, now))
    ]
    warnings = _warnings(unreached | faults, status["unlisted"])
    if ended.timestamp() < end <= now:
        warnings.append("the span lies within one hour, so the figures are for all of that hour")
    return {
        "since": first,
        "until": end,
        "zone": describe_zone(began),
        "by": by,
        "rows": totals.rows(),
        "total": totals.total(),
        "gaps": gaps,
        "unreached": sorted(unreached, key=natural_order),
        "warnings": warnings,
    }


def whole_hours(since: datetime, until: datetime, now: float) -> tuple[int, int]:
    """Rounds a span to whole UTC hours, in Unix seconds.

    Both ends are rounded down, so two spans that meet never share an hour. A span that ends now
    includes the current hour, and every span has at least one hour.
    """
    start, stop = since.timestamp(), until.timestamp()
    if start >= stop:
        raise BadInput(
            f"the span would begin at {since:%Y-%m-%d %H:%M:%S %Z} and end at "
            f"{until:%Y-%m-%d %H:%M:%S %Z}; give a --since that is before --until"
        )
    this_hour = int(now // 3600)
    oldest = this_hour - HOURS_KEPT
    if stop < oldest * 3600:
        day = datetime.fromtimestamp(oldest * 3600, UTC)
        raise BadInput(f"hours are kept for 13 months; give an --until after {day:%Y-%m-%d}")
    first = max(int(start // 3600), oldest)
    # A caller's "now" is slightly in the past. But a time on the minute is where a span begins.
    ends_now = abs(now - stop) < _JUST_NOW_S and stop % 60
    end = math.ceil(stop / 3600) if ends_now else int(stop // 3600)
    return first * 3600, max(min(end, this_hour + HOURS_KEPT), first + 1) * 3600


def _is_lag(gap: Json, now: float) -> bool:
    """Whether a gap is only the time since the node last saved a record."""
    return bool(gap["until"] == round(now, 3) and gap["since"] > now - _LAG_S)


def _warnings(problems: dict[str, str], unlisted: int) -> list[str]:
    """One warning for each problem, with the members that have it as a hostlist."""
    names_by_text: dict[str, list[str]] = {}
    for name, text in problems.items():
        names_by_text.setdefault(text, []).append(name)
    warnings = [f"{compress_hostlist(names)}: {text}" for text, names in names_by_text.items()]
    if unlisted:
        warnings.append(f"members that can't be listed, and whose hours may be missing: {unlisted}")
    return warnings
