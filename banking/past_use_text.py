"""The sentences in which `rackbank explain` says what `half_life` and `max_over` do to a class."""

import math
from collections.abc import Iterator, Mapping

from rackbank.banking.past_use import NEAR_ONE, ShareFactor
from rackbank.common.times import exact_duration
from rackbank.policy.classes import Policy, ancestry, parent_of


def describe_factors(
    policy: Policy, name: str, factors: Mapping[str, ShareFactor], *, applies: bool
) -> Iterator[str]:
    """A sentence for the class, and for each class above it, whose share past use changes.

    Unless it `applies`, the class is idle or nothing is enforced.
    """
    under = [each for each in ancestry(name) if policy.half_life(parent_of(each))]
    changed = [n for n in under if n in factors and abs(math.log2(factors[n].effect)) > NEAR_ONE]
    for each in changed:
        factor, seconds, effect = factors[each]
        multiplies, leaves = ("multiplies", "gets") if applies else ("would multiply", "would get")
        who = "it" if each == name else each
        part = f"{effect:.0%} of" if effect < 1 else f"{effect:.1f} times"
        yield (
            f"Past use {multiplies} {_whose(name, each)} share by {factor:.2f}: beside the busy "
            f"classes, {who} {leaves} {part} what the share alone gives. If all stay busy, that "
            f"evens out in about {rough_duration(seconds)}."
        )
    if under and not changed:
        yield "Past use makes little or no difference to it just now."


def describe_allowances(
    policy: Policy,
    name: str,
    allowances: Mapping[str, float],
    usage: Mapping[str, float],
    capacity: float,
) -> Iterator[str]:
    """A sentence or two for each `max_over` on or above the class. `usage` is by class."""
    for each in policy.written.lineage(name):
        if not (each.max_over and each.name in allowances and (cap := each.cap(capacity))):
            continue
        left, over = allowances[each.name], exact_duration(each.max_over)
        yield f"{each.name}'s max of {each.max} is an average over {over},"
        unit, unit_s = _unit_for(cap * each.max_over)
        whole = f"{cap * each.max_over / unit_s:,.1f} CPU-{unit}s"
        if not left:
            yield f"and all {whole} are used up. They come back while it uses less than that max."
        elif (excess := usage[each.name] - cap) > 0:
            yield f"and {left / unit_s:,.1f} of {whole} are left:"
            yield f"about {rough_duration(left / excess)} at this rate."
        else:
            yield f"and {left / unit_s:,.1f} of {whole} are left."


def _whose(name: str, owner: str) -> str:
    return "its" if owner == name else f"{owner}'s"


def _unit_for(seconds: float) -> tuple[str, int]:
    return next((u for u in (("hour", 3600), ("minute", 60)) if seconds >= 2 * u[1]), ("second", 1))


def rough_duration(seconds: float) -> str:
    unit, unit_s = ("day", 86400) if seconds >= 2 * 86400 else _unit_for(seconds)
    count = max(1, round(seconds / unit_s))
    return f"{count:,} {unit}{'s' * (count > 1)}"
