"""Water-filling: weighted max-min fair division of an amount among bidders with floors and limits.

A common level rises until the bidders together take the whole amount. Budgets, quotas, weights and
the ideal allocation are all computed this way.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence

Bid = tuple[float, float, float]
"""(weight, floor, demand). At a level, a bidder takes `min(demand, max(weight × level, floor))`."""


def clamp(value: float, low: float, high: float) -> float:
    return low if value < low else high if value > high else value


def water_level(total: float, bids: Sequence[Bid]) -> float | None:
    """The lowest level at which the bidders take `total`, or None if they want less than that."""
    fixed = 0.0
    rising = []
    for weight, floor, demand in bids:
        if weight > 0 and demand > floor:
            rising.append((weight, floor, demand))
        else:
            fixed += min(floor, demand)

    def taken(level: float) -> float:
        # Summed afresh for each level: weights span so many magnitudes that a running slope
        # would lose the small ones.
        amount = fixed
        for weight, floor, demand in rising:
            part = weight * level
            amount += floor if part < floor else demand if part > demand else part
        return amount

    if taken(0.0) >= total:
        return 0.0
    corners = sorted([bound / bid[0] for bid in rising for bound in bid[1:]])
    index = bisect_left(corners, total, key=taken)
    if index == len(corners):
        return None
    low, high = corners[index - 1] if index else 0.0, corners[index]
    slope = math.fsum([w for w, floor, demand in rising if floor / w <= low < demand / w])
    return min(high, low + (total - taken(low)) / slope) if slope else high


def greedy_parts(total: float, bids: Sequence[Bid]) -> list[float]:
    """What each bidder would get if it alone wanted everything. Every weight must be positive."""
    steps = sorted(
        step
        for weight, floor, demand in bids
        if demand > floor
        for step in ((floor / weight, weight), (demand / weight, -weight))
    )
    levels, taken, slopes = [0.0], [math.fsum([min(bid[1:]) for bid in bids])], [0.0]
    for level, change in steps:
        taken.append(taken[-1] + slopes[-1] * (level - levels[-1]))
        levels.append(level)
        slopes.append(max(0.0, slopes[-1] + change))

    def part(weight: float, floor: float, demand: float) -> float:
        def with_greed(corner: int) -> float:
            own = weight * levels[corner]
            return taken[corner] + own - min(demand, max(own, floor))

        corner = max(0, bisect_right(range(len(levels)), total, key=with_greed) - 1)
        level = levels[corner]
        is_counted = floor / weight <= level < demand / weight
        slope = max(weight, slopes[corner] + (0.0 if is_counted else weight))
        return min(total, max(floor, weight * (level + (total - with_greed(corner)) / slope)))

    return [part(*bid) for bid in bids]


def water_fill(total: float, bids: Sequence[Bid]) -> list[float]:
    """Divides `total` among the bidders. If there is enough for all, each gets its whole demand."""
    level = water_level(total, bids)
    if level is None:
        return [demand if weight else min(floor, demand) for weight, floor, demand in bids]
    return [min(demand, max(weight * level, floor)) for weight, floor, demand in bids]
