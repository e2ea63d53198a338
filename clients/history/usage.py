"""The implementation of `rackbank usage`: CPU-hours by class, owner or place, and any gaps.

Every member is asked for the hourly records that it stores, since any member may have the only copy
of a lost node's hours.
"""

import math
import time
from datetime import UTC, datetime
from pathlib import Path

from rackbank.agents.history import queries
from rackbank.agents.history.coarsening import SHARDS_MAX
from rackbank.agents.history.hours import HOURS_KEPT, HourRow
from rackbank.agents.network.local_client import ask, await_tree
from rackbank.clients.history.recordings import query_pages
from rackbank.clients.history.totals import GROUPINGS, UsageTotals
from rackbank.common.aliases import Json
from rackbank.common.errors import BadInput, quoted
from rackbank.common.times import TimeLike, describe_zone, to_datetime
from rackbank.topology.hostlist import compress_hostlist
from rackbank.topology.location import natural_sort_key

NODE_HOURS_AT_ONCE = 100_000
HOURS_AT_ONCE = 32 * 24
"""A longer span is fetched in parts, which bounds this process's memory."""
_LAG_S = 90.0
"""A healthy node's latest record may seem this old, because of its period and its clock."""
_JUST_NOW_S = 10.0


def usage(folder: Path, since: TimeLike, until: TimeLike, by: str) -> Json:
    """Returns what `rackbank usage --json` prints."""
    if by not in GROUPINGS:
        choices = f"{', '.join(GROUPINGS[:-1])} or {GROUPINGS[-1]}"
        raise BadInput(f"usage can't be summed by {quoted(by)}; use {choices}")
    now = time.time()
    began, ended = to_datetime(since, now), to_datetime(until, now)
    first, end = whole_hours(began, ended, now)
    await_tree(folder)
    status = ask(folder, "GetStatus")
    members = status["members"]
    totals, unreached, faults = _fetch(folder, members, by, first, end)
    if totals.has_overlap:  # A node sums at most once an hour, so a second reading is whole.
        totals, unreached, faults = _fetch(folder, members, by, first, end)
    early: dict[str, str] = {}
    nodes = {each["name"] for each in members if not each["manager_only"]}
    healthy = nodes - unreached.keys() - faults.keys()
    lifetimes = {name: totals.retired[name] for name in totals.retired.keys() - nodes}
    gaps = [
        gap
        for node in sorted(nodes | totals.nodes | lifetimes.keys(), key=natural_sort_key)
        for began_at, retired_at in [lifetimes.get(node, [first, end])]
        for gap in totals.gaps(node, max(first, began_at), min(end, now, retired_at))
        if not (node in healthy and _is_lag(gap, now))
    ]
    warnings = _warnings(unreached | faults, status["unlisted"])
    for node, moment in totals.summed_since.items():
        if moment < first:
            early[node] = (
                "its old hours are kept only as sums, so the figures include its usage from "
                f"{datetime.fromtimestamp(moment, began.tzinfo):%Y-%m-%d %H:%M %Z} on"
            )
    warnings += _warnings(early, 0)
    if ended.timestamp() < end <= now:
        warnings.append("the span lies within one hour, so the figures are for all of that hour")
    return {
        "since": first,
        "until": end,
        "zone": describe_zone(began),
        "by": by,
        "rows": totals.rows(),
        "subtotals": totals.subtotals(),
        "total": totals.total(),
        "gaps": gaps,
        "unreached": sorted(unreached, key=natural_sort_key),
        "warnings": warnings,
    }


def _fetch(
    folder: Path, members: list[Json], by: str, first: int, end: int
) -> tuple[UsageTotals, dict[str, str], dict[str, str]]:
    """The totals of a span; why some members weren't reached; and the faults that others have."""
    totals, unreached, faults = UsageTotals(by, first), dict[str, str](), dict[str, str]()
    step_s = 3600 * min(max(1, NODE_HOURS_AT_ONCE // len(members)), HOURS_AT_ONCE)
    for start in range(first - 3600 * SHARDS_MAX, end, step_s):
        rows: list[HourRow] = []
        asked = [each for each in members if each["name"] not in unreached]
        query = queries.GetHours(since=start, until=min(start + step_s, end))
        for name, page in query_pages(folder, asked, query):
            if "problem" in page:
                unreached[name] = page["problem"]
            else:
                queries.widen_spans(totals.retired, page.get("retired", {}))
                rows += map(HourRow.from_json, page["rows"])
                faults |= {name: "; ".join(page["faults"])} if page["faults"] else {}
        totals.add(rows)
    return totals, unreached, faults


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
