"""Formats CPUs and percentages for people, with enough decimals that a tiny one isn't 0."""

import math

_DECIMALS_MAX = 6


def format_cpus(cpus: float) -> str:
    """Two decimals, or more where that would leave under two significant digits."""
    return f"{cpus:,.{_decimals(cpus, 2)}f}"


def format_part(part: float) -> str:
    """A percentage with one decimal, or more where that would leave no significant digit."""
    return f"{part:.{1 if part >= 0.001 else _decimals(100 * part, 1)}%}"


def _decimals(value: float, usual: int) -> int:
    if value < 10**-_DECIMALS_MAX / 2:
        return usual
    return min(max(usual, 1 - math.floor(math.log10(value))), _DECIMALS_MAX)
