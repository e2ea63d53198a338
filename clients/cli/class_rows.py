"""Chooses the rows that `shares` and `top` print, so that a thousand classes fit a screen or two.

The busiest classes keep their rows. The others are *folded*: summed into one row for the busy and
one for the idle, so that every column still adds up.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence

from rackbank.clients.cli.output import counted
from rackbank.common.aliases import Json
from rackbank.common.errors import listed

UNFOLDED_MAX = 20
"""Up to this many classes are all shown, even if they are idle."""
BUSY_SHOWN_MAX = 50
IDLE_CPUS = 0.005
"""A class that wants less is idle, as a login with only a shell is. It would print as 0.00."""
AMOUNTS = "target", "usage", "demand", "throttled"


def is_idle(entry: Json) -> bool:
    return bool(max(entry["usage"], entry["demand"]) < IDLE_CPUS)


def busiest_first(entries: Sequence[Json]) -> list[Json]:
    return sorted(entries, key=lambda each: (-each["usage"], -each["demand"]))


def flat_rows(leaves: Sequence[Json], rows_max: int, *, show_all: bool) -> list[Json]:
    """At most `rows_max` rows for these leaves, in their order, counting the folded ones."""
    if len(leaves) <= (rows_max if show_all else min(rows_max, UNFOLDED_MAX)):
        return [*leaves]
    wanted = leaves if show_all else [each for each in leaves if not is_idle(each)]
    shown = wanted[: max(0, rows_max - 2)]
    names = {each["name"] for each in shown}
    return [*shown, *_folded([each for each in leaves if each["name"] not in names])]


def tree_rows(classes: Sequence[Json], *, show_all: bool) -> Iterator[tuple[int, Json]]:
    """The rows of the share tree, depth first, each with its depth.

    A small tree of named classes keeps the policy's order. In any other, the busy come first.
    """
    is_small = len(classes) <= UNFOLDED_MAX
    is_sorted = not is_small or any(each.get("template") for each in classes)
    children = defaultdict(list)
    for each in busiest_first(classes) if is_sorted else classes:
        children[each["name"].rpartition("/")[0]].append(each)
    shown = None if show_all or is_small else _busiest_with_parents(classes)

    def beneath(parent: str, depth: int) -> Iterator[tuple[int, Json]]:
        rest = []
        for each in children[parent]:
            if shown is None or each["name"] in shown:
                yield depth, each
                yield from beneath(each["name"], depth + 1)
            else:
                rest.append(each)
        yield from ((depth, each) for each in _folded(rest))

    return beneath("", 0)


def _busiest_with_parents(classes: Sequence[Json]) -> set[str]:
    """The busiest leaves, by the greater of usage and target, and their ancestors."""
    busy = (each for each in classes if each["leaf"] and not is_idle(each))
    busiest = heapq.nlargest(BUSY_SHOWN_MAX, busy, key=lambda e: max(e["usage"], e["target"]))
    paths = [each["name"].split("/") for each in busiest]
    return {"/".join(parts[: depth + 1]) for parts in paths for depth in range(len(parts))}


def _folded(entries: Sequence[Json]) -> Iterator[Json]:
    for word, wanted in (("more busy", False), ("idle", True)):
        if group := [each for each in entries if is_idle(each) == wanted]:
            sums = {key: sum(each[key] for each in group) for key in AMOUNTS}
            yield {"name": f"({len(group):,} {word})", "folded": len(group), **sums}


def past_use_columns(shares: Json) -> list[str]:
    """The titles of the columns for `half_life` and `max_over`, if the policy has those."""
    has_allowance = any(each.get("allowance_s") is not None for each in shares["classes"])
    return ["PAST USE"] * shares.get("has_half_life", False) + ["LEFT"] * has_allowance


def past_use_cells(entry: Json, titles: Sequence[str]) -> list[str]:
    factor, left_s = entry.get("past_use_factor", 1.0), entry.get("allowance_s")
    cells = {
        "PAST USE": "-" if round(factor, 2) == 1 else f"x{factor:.2f}",
        "LEFT": "-" if left_s is None else _format_cpu_time(left_s),
    }
    return [cells[title] for title in titles]


def _format_cpu_time(seconds: float) -> str:
    if seconds >= 3600:
        return f"{seconds / 3600:,.1f} CPU-h"
    return f"{seconds / 60:.1f} CPU-min" if seconds >= 60 else f"{seconds:.0f} CPU-s"


def describe_templates(templates: Sequence[Json], *, show_all: bool = False) -> list[str]:
    """Lines on how many instances there are, and on the templates that have none."""
    shown_max = len(templates) if show_all else 5
    used = sorted((each for each in templates if each["instances"]), key=lambda e: -e["instances"])
    counts = [f"{counted(each['instances'], 'instance')} of {each['name']}" for each in used]
    unused = [each["name"] for each in templates if not each["instances"]]
    lines = [listed(counts, shown_max)] if counts else []
    return lines + ([f"no instance now: {listed(unused, shown_max)}"] if unused else [])
