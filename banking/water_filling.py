"""Water-filling: weighted max-min fair division of an amount among bidders with floors and limits.

A common level rises until the bidders together take the whole amount. Budgets, quotas, weights and
the ideal allocation are all computed this way.
"""

import math
from bisect import bisect_left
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


def water_fill(total: float, bids: Sequence[Bid]) -> list[float]:
    """Divides `total` among the bidders. If there is enough for all, each gets its whole demand."""
    level = water_level(total, bids)
    if level is None:
        return [demand if weight else min(floor, demand) for weight, floor, demand in bids]
    return [min(demand, max(weight * level, floor)) for weight, floor, demand in bids]
