"""Fetches recorded history from the members that store it, through an agent on this machine."""

import json
import math
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from rackbank.agents.history import queries
from rackbank.agents.network.local_client import ask, is_gone
from rackbank.common.aliases import Json
from rackbank.common.errors import BadInput, listed, suggestion
from rackbank.sims.replay.recording import NodeMinutes, Recording

MINUTES_MAX = 31 * 24 * 60
CLASS_MINUTES_MAX = 200_000_000
"""Each minute of each class on each node takes 8 bytes of this process's memory."""


def fetch_minutes(
    folder: Path,
    since: float,
    until: float,
    nodes: Sequence[str] | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Recording:
    """Fetches every minute that the span touches. `progress` gets the nodes done and the total."""
    first = int(since // 60) * 60
    minutes = max(0, math.ceil((until - first) / 60))
    if minutes > MINUTES_MAX:
        raise BadInput("nodes keep a week by the minute, and over 31 days can't be asked for")
    members = select_nodes(ask(folder, "GetStatus")["members"], nodes)
    blank = array("f", [math.nan]) * minutes
    found = {m["name"]: NodeMinutes(m["name"], m["location"], m["cpus"], blank[:]) for m in members}
    unreached, done, series = set(), 0, set[tuple[str, str]]()
    for name, page in query_pages(folder, members, queries.GetSeries(first, first + 60 * minutes)):
        if "problem" in page:
            unreached.add(name)
        else:
            series.update((name, each) for each in page["usage"])
            if len(series) * minutes > CLASS_MINUTES_MAX:
                raise BadInput(
                    f"classes × nodes × minutes pass the limit of {CLASS_MINUTES_MAX:,}; "
                    "ask for a shorter span or fewer nodes"
                )
            _fill(found[name], (page["since"] - first) // 60, page)
        if progress and "next" not in page:
            progress(done := done + 1, len(members))
    reached = [each for name, each in found.items() if name not in unreached]
    return Recording(first, minutes, reached, [name for name in found if name in unreached])


def select_nodes(members: list[Json], names: Sequence[str] | None) -> list[Json]:
    """Picks the named nodes, or all nodes, from the members that `status` lists."""
    nodes = {each["name"]: each for each in members if not each["manager_only"]}
    if unknown := [name for name in names or () if name not in nodes]:
        raise BadInput(f"no node is called {listed(unknown)}; {suggestion(unknown[0], nodes)}")
    return [nodes[name] for name in dict.fromkeys(nodes if names is None else names)]


def query_pages(
    folder: Path, members: list[Json], query: queries.HistoryRead
) -> Iterator[tuple[str, Json]]:
    """Sends a history query to members, and yields (member's name, page) for each page of a reply.

    For a member that can't answer, the page is `{"problem": reason}`.
    """
    for member in filter(is_gone, members):
        gone = "it has left" if member["state"] == "left" else "it is dead"
        yield member["name"], {"problem": gone}
    alive = [member for member in members if not is_gone(member)]
    for first in range(0, len(alive), queries.MEMBERS_PER_QUERY_MAX):
        pending = {query: alive[first : first + queries.MEMBERS_PER_QUERY_MAX]}
        while pending:
            asked, batch = pending.popitem()
            encoded, addresses = queries.encode_query(asked), [m["address"] for m in batch]
            # "Canvass" is the wire tag of the request that sends one query to several members.
            replies = ask(folder, "Canvass", inquiry=encoded, addresses=addresses)["replies"]
            for member, reply in zip(batch, replies, strict=True):
                page = json.loads(reply["json"]) if "json" in reply else reply
                if "next" in page and not isinstance(query, queries.GetMinute):
                    following = replace(query, since=page["next"])
                    pending.setdefault(following, []).append(member)
                yield member["name"], page


def _fill(node: NodeMinutes, start: int, page: Json) -> None:
    """Copies one page of series into a node's arrays, from the index `start`."""
    capacity = queries.unpack_series(page["capacity"])
    span = slice(start, start + len(capacity))
    node.capacity[span] = capacity
    for series, packed in ((node.usage, page["usage"]), (node.demand, page["demand"])):
        for name, text in packed.items():
            if name not in series:
                series[name] = array("f", [0.0]) * len(node.capacity)
            series[name][span] = queries.unpack_series(text)
