"""Turns the capacities of sibling queues into shares.

Where kinds are mixed, YARN serves absolute amounts first, takes percentages of what is left, and
divides the rest by weight. A class with a `min` and no share is served first in the same way.
"""

import math
import re

from rackbank.banking.policy.importing.draft import Draft, ImportRemarks
from rackbank.banking.policy.importing.numbers import NUMBER, number
from rackbank.banking.policy.importing.yarn.resources import (
    ABSOLUTE,
    PERCENT,
    WEIGHT,
    Quantity,
    Resources,
    parse_resources,
)
from rackbank.banking.policy.tree import Amount
from rackbank.topology.text.inputs import BadInput, quoted

_SLACK_PERCENT = 0.05
"""How far YARN lets the sum of siblings' percentages be from 100."""


def parse_capacity(text: str, diagnostics: ImportRemarks) -> Resources:
    if (text := text.strip()).startswith("["):
        return parse_resources(text, "capacity", diagnostics)
    if plain := re.fullmatch(rf"({NUMBER})\s*([%w]?)", text.lower()):
        quantity = Quantity(number(plain[1], "capacity"), plain[2] or PERCENT)
        if quantity.unit == WEIGHT or quantity.value <= 100:
            return Resources(quantity, quantity)
    raise BadInput(
        f"capacity {quoted(text)} won't do; write a percentage from 0 to 100, a weight such as 2w, "
        'or "[memory=4096,vcores=4]"'
    )


def divide(parent: Draft, capacities: dict[Draft, Resources], diagnostics: ImportRemarks) -> None:
    """Turns sibling queues' capacities into shares, and absolute capacities into a `min` too.

    Where kinds are mixed, YARN serves absolute amounts first, takes percentages of what is left,
    and divides the rest by weight. A class with a `min` and no share is served first in the same
    way.
    """
    by_unit: dict[str, dict[Draft, float]] = {ABSOLUTE: {}, PERCENT: {}, WEIGHT: {}}
    for queue, quantity in _share_quantities(parent, capacities, diagnostics).items():
        queue.share = 0.0
        if quantity and quantity.value:
            by_unit[quantity.unit][queue] = quantity.value
        if (cpu := capacities[queue].cpu) and cpu.unit == ABSOLUTE:
            queue.min = Amount(cpu.value)
    absolute, percent, weight = by_unit.values()
    total = math.fsum(percent.values())
    if percent and weight:
        rest, weights = max(0.0, 100 - total), math.fsum(weight.values())
        weight = {queue: value / weights * rest for queue, value in weight.items()}
    for queue, share in (percent | weight or absolute).items():
        queue.share = share

    def warn(kind: str, text: str) -> None:
        diagnostics.warn(kind, parent.children[0].place, f"in {quoted(parent.origin)}, {text}")

    if percent and (total - 100 if weight else abs(total - 100)) > _SLACK_PERCENT:
        warn("totals are not 100%", f"capacities add up to {total:g}%, and are scaled to 100%")
    if weight and not any(weight.values()):
        warn("weights get nothing", "percentages leave nothing for the queues that have weights")
    if absolute and (percent or weight):
        warn(
            "capacities are of mixed kinds",
            "absolute capacities get a share of 0 and a min of their vcores, if they state any",
        )


def _share_quantities(
    parent: Draft, capacities: dict[Draft, Resources], diagnostics: ImportRemarks
) -> dict[Draft, Quantity | None]:
    """The quantity that decides each queue's share: its CPU, or else its memory.

    By default YARN counts only memory, so a file may give nothing else.
    """
    with_memory = [each for each in capacities.values() if each.memory and each.memory.value]
    if all(each.cpu and each.cpu.value for each in with_memory):
        return {queue: each.cpu for queue, each in capacities.items()}
    diagnostics.warn(
        "shares follow memory",
        parent.children[0].place,
        f"in {quoted(parent.origin)}, shares follow memory, since not every queue states vcores",
    )
    return {queue: each.memory or each.cpu for queue, each in capacities.items()}
