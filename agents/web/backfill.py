"""Fills the gaps in the page's charts of a day and a week from the nodes' own hourly history.

An agent samples only while it serves HTTP, but the nodes have recorded all along. They don't record
a class's due, so these hours have only its usage.
"""

import json
from collections import defaultdict
from functools import partial

from rackbank.agents.computing import compute_in_thread
from rackbank.agents.history import queries, records
from rackbank.agents.history.hours import HourRow
from rackbank.agents.history.records import USAGE, UsageRecord
from rackbank.agents.web.class_history import SPANS, ClassHistory
from rackbank.agents.web.routes import LocalCaller
from rackbank.policy.classes import ancestry

NODES_MAX = 100
"""Each node is asked for a week of every class's hours, so a larger cluster keeps its gaps."""
HOUR_S = 3600


async def backfill(call: LocalCaller, history: ClassHistory, now: float) -> None:
    """Fills each whole hour that has no sample, if every node that hasn't left answers."""
    until = int(now) // HOUR_S * HOUR_S
    missing = await history.missing_hours(until - (SPANS["week"].steps - 1) * HOUR_S, until)
    members = (await call("GetStatus"))["members"] if missing else []
    nodes = [each for each in members if not each["manager_only"] and each["state"] != "left"]
    if len(nodes) > NODES_MAX:
        return
    hours = {hour: UsageRecord() for hour in missing}
    for node in nodes:
        since: int | None = min(missing)
        while since is not None:
            query = queries.GetHours(node=node["name"], since=since, until=max(missing) + HOUR_S)
            fields = {"inquiry": queries.encode_query(query), "addresses": [node["address"]]}
            (reply,) = (await call("Canvass", **fields))["replies"]
            if "json" not in reply:
                return  # The sums would be too low, and would never be put right.
            since = await compute_in_thread(partial(_add_page, hours, reply["json"]))
    for hour, record in hours.items():
        if record.seconds:
            await history.add_hour(hour, await compute_in_thread(partial(_means, record)))


def _add_page(hours: dict[int, UsageRecord], text: str) -> int | None:
    """Adds a node's records to the cluster's, and returns where its next page starts."""
    page = json.loads(text)
    for row in map(HourRow.from_json, page["rows"]):
        try:
            record = UsageRecord.decode(row.data)
        except records.DamagedRecord:
            continue
        if record.summed_in or record.summed_since:  # The node keeps this hour only in a sum.
            hours.pop(row.time, None)
        elif total := hours.get(row.time):
            total.add(record)
    following: int | None = page.get("next")
    return following


def _means(hour: UsageRecord) -> dict[str, float]:
    """Each class's usage in CPUs, with each parent's as the sum of its leaves'."""
    means = defaultdict[str, float](float)
    for leaf, amounts in hour.classes.items():
        for name in ancestry(leaf) if amounts[USAGE] else ():
            means[name] += amounts[USAGE] / HOUR_S
    return means
