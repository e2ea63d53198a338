"""Amounts of resources, in each of YARN's spellings."""

import re
from typing import NamedTuple

from rackbank.banking.policy.importing.draft import ImportRemarks
from rackbank.banking.policy.importing.numbers import NUMBER, number
from rackbank.banking.policy.tree import Amount
from rackbank.topology.text.inputs import BadInput, quoted
from rackbank.topology.text.remarks import Place

PERCENT, WEIGHT, ABSOLUTE = "%", "w", ""
AMOUNT_CHARS_MAX = 1000

_NAME_FIRST = re.compile(rf"\s*+([\w./-]++)\s*+=\s*+({NUMBER})\s*+(%|[a-z]*+)\s*+(?:,|$)")
_NAME_LAST = re.compile(rf"\s*+({NUMBER})\s*+(%?)\s*+([a-z]*+)\s*+,?")
_CPU = "vcores", "vcore", "cpu"
_MEMORY = "memory", "memory-mb", "mb"
_MEGABYTES = {"": 1.0} | {
    prefix + ending: 1024.0 ** (power - 1) * (1.0 if ending else (1000 / 1024) ** (power + 1))
    for power, prefix in enumerate("kmgtp")
    for ending in ("", "i", "b")
}


class Quantity(NamedTuple):
    """An amount of one resource. Its `unit` is `PERCENT`, `WEIGHT` or `ABSOLUTE`."""

    value: float
    unit: str


class Resources(NamedTuple):
    """The CPU and the memory in one YARN setting, such as a capacity or a maximum."""

    cpu: Quantity | None = None
    memory: Quantity | None = None
    """An absolute amount is in megabytes."""


CLUSTER = Amount(1.0, relative=True)


def parse_resources(text: str, setting: str, diagnostics: ImportRemarks) -> Resources:
    """Parses `1024 mb, 2 vcores`, `vcores=2, memory-mb=1024`, `50% cpu, 20% memory` or `50%`."""
    example = "[memory=4096,vcores=4]" if "[" in text else "4096 mb, 4 vcores"
    invalid = BadInput(f'{setting} {quoted(text.strip())} won\'t do; write it as "{example}"')
    rest, offset = text.strip().lower().removeprefix("[").removesuffix("]").strip(), 0
    if len(rest) > AMOUNT_CHARS_MAX:
        raise BadInput(f"{setting} is longer than the limit of {AMOUNT_CHARS_MAX:,}; shorten it")
    pattern, quantities = _NAME_FIRST if "=" in rest else _NAME_LAST, {}
    while offset < len(rest) or not offset:
        if not (term := pattern.match(rest, offset)):
            raise invalid
        name, digits, unit = term.groups() if pattern is _NAME_FIRST else term.group(3, 1, 2)
        offset, value = term.end(), number(digits, setting)
        if unit == PERCENT and value > 100:
            raise BadInput(f"{setting} {quoted(text.strip())} is above 100%; lower it")
        if name in _CPU and unit in (PERCENT, WEIGHT, ABSOLUTE):
            quantities["cpu"] = Quantity(value, unit)
        elif name in _MEMORY and unit in (PERCENT, WEIGHT):
            quantities["memory"] = Quantity(value, unit)
        elif name in _MEMORY and unit in _MEGABYTES:
            quantities["memory"] = Quantity(value * _MEGABYTES[unit], ABSOLUTE)
        elif not name and unit == PERCENT and term[0] == rest:
            quantities["cpu"] = Quantity(value, unit)
        elif name not in _CPU + _MEMORY and (pattern is _NAME_FIRST or name == "disks"):
            diagnostics.leave_out(f"{name} in {setting}")
        else:
            raise invalid
    if "memory" in quantities:
        diagnostics.leave_out(f"memory in {setting}")
    return Resources(**quantities)


def parse_bound(
    text: str, setting: str, position: Place, whole: Amount, diagnostics: ImportRemarks
) -> Amount | None:
    """The CPUs in a minimum or a maximum, if it gives any. A percentage is relative to `whole`."""
    with diagnostics.at(position):
        cpu, memory = parse_resources(text, setting, diagnostics)
    if cpu is None or cpu.unit == WEIGHT:
        return None
    if not cpu.value and memory and memory.value:
        if "max" in setting.lower():
            diagnostics.warn(
                "maxima of 0 vcores",
                position,
                f"{setting} {quoted(text.strip())} sets no max, since 0 vcores beside some memory "
                "usually means that only memory counts",
            )
        return None
    if cpu.unit == PERCENT:
        return Amount(whole.value * cpu.value / 100, whole.relative)
    return Amount(cpu.value)
