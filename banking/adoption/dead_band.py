"""Decides which of the wanted weights and quotas are worth writing to adopted cgroups.

A write through systemd costs PID 1 a millisecond or two, and a class may have hundreds of units
(adopted cgroups). So units may drift from their wanted values within a *dead band*, as long as each
class gets the CPUs that it is due. When a class doesn't, a few of its units are moved past their
wanted values, instead of all of them a little.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum

from rackbank.banking.water_filling import clamp, water_level

TOLERANCE = 0.0075
"""The part of a node by which a class may miss its due before anything is written."""
OWN_DUE_TOLERANCE = 0.02
"""The tolerance for a template's instance, as a part of the instance's own due. It applies where it
is less than `TOLERANCE`, which with hundreds of classes exceeds a class's whole due."""
PRESSING, URGENT = 2.5, 10.0
"""Multiples of the tolerance. However much has been written lately, a pressing error is corrected
if it lasts for `LASTING_ROUNDS`, and an urgent one at once."""
LASTING_ROUNDS = 8
NUDGE_BAND = 1.25
"""The factor by which a correction may put one unit away from its wanted value."""
DRIFT_BAND = 2.0
"""The factor by which a unit may drift, as long as no class's total changes."""
EXACT_BAND = 1.05
"""The factor by which a unit may drift just after the policy or the mode has changed."""
WRITES_PER_S = 0.5
WRITES_BURST_MAX, WRITES_DEBT_MAX = 6.0, 30.0


class Urgency(IntEnum):
    """How soon to write an adjustment: how many of 1, `PRESSING` and `URGENT` its error exceeds."""

    OPTIONAL = 0
    SOON = 1
    PRESSING = 2
    NOW = 3


@dataclass(slots=True)
class CgroupSetting:
    """One cgroup's weight or quota, wanted and actual, in the integer steps that are written."""

    path: str
    group: str
    """Settings in one group are judged by their total, so their errors may cancel."""
    demand: float
    wanted: float
    value: int | None
    """The value in force. None until rackbank has set it."""
    multiplier: float = 1.0
    """What the kernel multiplies the value by."""

    def cpus(self, value: float, step_cpus: float) -> float:
        """The CPUs that a value would give the cgroup, if its demand had no limit."""
        return value * self.multiplier * step_cpus


@dataclass(frozen=True, slots=True)
class Adjustment:
    """New values for some cgroups, by path, which correct one error together."""

    urgency: Urgency
    values: dict[str, int]


CpusPerStep = Callable[[Sequence[float]], float]
"""Given a value for each setting, returns the CPUs that one step of a value is worth."""


def cpus_per_weight(settings: Sequence[CgroupSetting], cpus: float) -> CpusPerStep:
    """The worth of a step of weight, among siblings that share `cpus`."""

    def cpus_per_step(values: Sequence[float]) -> float:
        pairs = zip(values, settings, strict=True)
        bids = [(value * each.multiplier, 0.0, each.demand) for value, each in pairs]
        return water_level(cpus * (1 - 1e-9), bids) or 0.0

    return cpus_per_step


def predicted_cpus(
    settings: Sequence[CgroupSetting], values: Sequence[float], cpus_per_step: CpusPerStep
) -> dict[str, float]:
    """The CPUs that each group would get with these values."""
    each_step = cpus_per_step(values)
    cpus: defaultdict[str, float] = defaultdict(float)
    for setting, value in zip(settings, values, strict=True):
        cpus[setting.group] += min(setting.demand, setting.cpus(value, each_step))
    return cpus


def adjustment_for(
    settings: Sequence[CgroupSetting],
    cpus_per_step: CpusPerStep,
    bounds: tuple[int, int],
    tolerance: float,
    exactly: bool,
    *,
    by_own_due: bool = False,
) -> Adjustment:
    """The few new values that bring every group within `tolerance` CPUs of its due.

    `bounds` is the range of values that can be written. With `exactly`, every setting is also
    brought close to its wanted value. With `by_own_due`, a small group has a smaller tolerance.
    """
    if not settings:
        return Adjustment(Urgency.OPTIONAL, {})
    wanted = [setting.wanted for setting in settings]
    targets = [round(clamp(each, *bounds)) for each in wanted]
    current = [setting.value for setting in settings]
    in_force = [new if old is None else old for old, new in zip(current, targets, strict=True)]
    values = in_force.copy()
    due = predicted_cpus(settings, wanted, cpus_per_step)
    members: defaultdict[str, list[int]] = defaultdict(list)
    for index, setting in enumerate(settings):
        members[setting.group].append(index)
    allowed, step_wanted = dict.fromkeys(due, max(tolerance, 1e-12)), cpus_per_step(wanted)
    for group, indexes in members.items() if by_own_due else ():
        rounding = 0.6 * min(settings[index].cpus(1, step_wanted) for index in indexes)
        allowed[group] = min(allowed[group], max(OWN_DUE_TOLERANCE * due[group], rounding, 1e-12))

    def errors() -> dict[str, float]:
        """Each group's error, as a multiple of its tolerance."""
        given = predicted_cpus(settings, values, cpus_per_step)
        return {group: (cpus - due[group]) / allowed[group] for group, cpus in given.items()}

    def bring_within(band: float, chosen: Callable[[CgroupSetting], bool] = lambda _: True) -> None:
        for index, (setting, target) in enumerate(zip(settings, targets, strict=True)):
            slack = band != EXACT_BAND  # Small whole numbers must be free to differ by one.
            low, high = target / band - slack, target * band + slack
            if chosen(setting) and not low <= values[index] <= high:
                values[index] = target

    is_forced = exactly or None in current
    if exactly:
        bring_within(EXACT_BAND)
    error = max(map(abs, errors().values()))
    if error > 1:
        step_now = cpus_per_step(values)

        def wants_more(each: CgroupSetting) -> bool:
            now = each.cpus(each.value or 0, step_now)
            return each.demand > min(each.cpus(each.wanted, step_wanted), now)

        bring_within(NUDGE_BAND * 1.1, wants_more)
        step_cpus = cpus_per_step(values)
        for group, times in errors().items():
            if abs(times) > 1 / 3 and step_cpus:
                steps = -times * allowed[group] / step_cpus
                _nudge(settings, values, members[group], steps, step_cpus, bounds)
        if max(map(abs, errors().values())) > 0.8 * error:  # No integers do much better.
            values[:] = in_force
            error = 0.0
            bring_within(EXACT_BAND if exactly else math.inf)
    elif not is_forced:
        bring_within(DRIFT_BAND)
    urgency = Urgency(sum(error > times for times in (1.0, PRESSING, URGENT)))
    pairs = zip(settings, values, strict=True)
    changed = {setting.path: value for setting, value in pairs if value != setting.value}
    return Adjustment(Urgency.NOW if is_forced else urgency, changed)


def _nudge(
    settings: Sequence[CgroupSetting],
    values: list[int],
    group: list[int],
    steps: float,
    step_cpus: float,
    bounds: tuple[int, int],
) -> None:
    """Adds `steps` to a group's total, changing the fewest of its cgroups that want more CPU."""
    room = {}
    for index in group:
        setting = settings[index]
        if setting.demand > setting.cpus(values[index], step_cpus):
            if steps > 0:
                limit = max(setting.wanted * NUDGE_BAND, setting.wanted + 1)
                limit = min(limit, setting.demand / setting.cpus(1, step_cpus))
            else:
                limit = min(setting.wanted / NUDGE_BAND, setting.wanted - 1)
            room[index] = int(clamp(limit, *bounds) - values[index])
    for index in sorted(room, key=lambda index: -room[index] * settings[index].multiplier * steps):
        multiplier = settings[index].multiplier
        move = round(clamp(steps / multiplier, min(0, room[index]), max(0, room[index])))
        values[index] += move
        steps -= move * multiplier


class WriteLimiter:
    """A token bucket that limits the rate of non-urgent writes, however noisy the load is."""

    def __init__(self) -> None:
        self._tokens = WRITES_BURST_MAX
        self._refilled_at = -math.inf
        self._urgencies: dict[str, list[Urgency]] = {}
        """By key: the urgencies in the latest rounds, since its last adjustment was written."""
        self._earlier: dict[str, list[Urgency]] = {}

    def begin_round(self, now: float) -> None:
        earned = WRITES_PER_S * (now - self._refilled_at)
        self._refilled_at, self._tokens = now, min(WRITES_BURST_MAX, self._tokens + earned)
        self._earlier, self._urgencies = self._urgencies, {}

    def holds_pressing(self) -> bool:
        """Whether this round has left a pressing error for a later one."""
        return any(each[-1] == Urgency.PRESSING for each in self._urgencies.values())

    def allow(self, key: str, adjustment: Adjustment) -> dict[str, int]:
        """The part of an adjustment to write now. `key` identifies the error across rounds."""
        values = adjustment.values
        if adjustment.urgency == Urgency.OPTIONAL:  # Leave half of the tokens for real errors.
            values = dict([*values.items()][: max(0, int(self._tokens - WRITES_BURST_MAX / 2))])
        elif adjustment.urgency != Urgency.NOW:
            urgencies = [*self._earlier.get(key, ()), adjustment.urgency][-LASTING_ROUNDS:]
            has_lasted = urgencies.count(Urgency.PRESSING) == LASTING_ROUNDS
            # An error that has lasted only one round is mostly noise.
            if len(urgencies) == 1 or not (has_lasted or self._tokens > 0):
                self._urgencies[key], values = urgencies, {}
        if adjustment.urgency != Urgency.NOW:
            self._tokens = max(self._tokens - len(values), -WRITES_DEBT_MAX)
        return values
