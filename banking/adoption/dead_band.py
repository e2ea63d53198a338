"""Which of the wanted weights and quotas are worth a write.

A write through systemd costs PID 1 a millisecond or two, and a class may have hundreds of units. So
units may stray from their wanted values, as long as each class gets its due. When one doesn't, a
few of its units are moved past their mark, and not all of them a little.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum

from rackbank.banking.levels import clip, level_reaching

TOLERANCE = 0.0075
"""Of a node: how far a class may be from its due before anything is written."""
PRESSING, URGENT = 2.5, 10.0
"""In tolerances. However much has been written lately, an error of the first size is mended if it
lasts, and one of the second at once."""
LASTING_ROUNDS = 8
NEAR = 1.25
"""How far one unit may be put from its wanted value, as a factor."""
FAR = 2.0
"""How far it may stray while that changes no class's total."""
EXACT = 1.05
"""The same, just after the policy or the mode has changed."""
WRITES_PER_S = 0.5
WRITES_SAVED_MAX, WRITES_OWED_MAX = 6.0, 30.0


class Need(IntEnum):
    """How many of the thresholds an error passes: the tolerance, `PRESSING` and `URGENT`."""

    TIDY = 0
    SOON = 1
    PRESSING = 2
    NOW = 3


@dataclass(slots=True)
class Dial:
    """One cgroup's weight or quota, in the whole numbers that are written."""

    path: str
    cohort: str
    demand: float
    wanted: float
    value: int | None
    """None until rackbank has set it."""


@dataclass(frozen=True, slots=True)
class Adjustment:
    """New values that belong together, by path."""

    need: Need
    values: dict[str, int]


Rate = Callable[[Sequence[float]], float]
"""The CPUs that one step of a dial is worth, were the dials to have these values."""


def weight_rate(dials: Sequence[Dial], cpus: float) -> Rate:
    """For siblings that share so many CPUs."""

    def rate(values: Sequence[float]) -> float:
        bids = [(value, 0.0, dial.demand) for value, dial in zip(values, dials, strict=True)]
        return level_reaching(cpus * (1 - 1e-9), bids) or 0.0

    return rate


def outcome(dials: Sequence[Dial], values: Sequence[float], rate: Rate) -> dict[str, float]:
    """The CPUs that each cohort would get."""
    each_step = rate(values)
    cpus: defaultdict[str, float] = defaultdict(float)
    for dial, value in zip(dials, values, strict=True):
        cpus[dial.cohort] += min(dial.demand, value * each_step)
    return cpus


def adjustment_for(
    dials: Sequence[Dial],
    rate: Rate,
    bounds: tuple[int, int],
    tolerance: float,
    *,
    exactly: bool = False,
) -> Adjustment:
    """`tolerance` is in CPUs."""
    if not dials:
        return Adjustment(Need.TIDY, {})
    wanted = [dial.wanted for dial in dials]
    marks = [round(clip(each, *bounds)) for each in wanted]
    in_force = [m if d.value is None else d.value for d, m in zip(dials, marks, strict=True)]
    values = in_force.copy()
    due = outcome(dials, wanted, rate)

    def errors() -> dict[str, float]:
        return {name: cpus - due[name] for name, cpus in outcome(dials, values, rate).items()}

    def bring_within(band: float, chosen: Callable[[Dial], bool] = lambda _: True) -> None:
        for index, (dial, mark) in enumerate(zip(dials, marks, strict=True)):
            slack = band != EXACT  # Small whole numbers must be free to differ by one.
            if chosen(dial) and not mark / band - slack <= values[index] <= mark * band + slack:
                values[index] = mark

    is_owed = exactly or any(dial.value is None for dial in dials)
    if exactly:
        bring_within(EXACT)
    error = max(map(abs, errors().values()))
    if error > tolerance:
        worth, worth_now = rate(wanted), rate(values)
        bring_within(
            NEAR * 1.1, lambda d: d.demand > min(d.wanted * worth, (d.value or 0) * worth_now)
        )
        worth = rate(values)
        for cohort, cpus in errors().items():
            if abs(cpus) > tolerance / 3 and worth:
                _nudge(dials, values, cohort, -cpus / worth, worth, bounds)
        if max(map(abs, errors().values())) > 0.8 * error:  # No whole numbers do much better.
            values[:] = in_force
            error = 0.0
            bring_within(EXACT if exactly else float("inf"))
    elif not is_owed:
        bring_within(FAR)
    need = Need(sum(error > times * tolerance for times in (1.0, PRESSING, URGENT)))
    changed = {d.path: value for d, value in zip(dials, values, strict=True) if value != d.value}
    return Adjustment(Need.NOW if is_owed else need, changed)


def _nudge(
    dials: Sequence[Dial],
    values: list[int],
    cohort: str,
    steps: float,
    worth: float,
    bounds: tuple[int, int],
) -> None:
    """Moves as few of a cohort's hungry dials as can take up so many steps."""
    room = {}
    for index, dial in enumerate(dials):
        if dial.cohort == cohort and dial.demand > values[index] * worth:
            if steps > 0:
                limit = min(max(dial.wanted * NEAR, dial.wanted + 1), dial.demand / worth)
            else:
                limit = min(dial.wanted / NEAR, dial.wanted - 1)
            room[index] = int(clip(limit, *bounds) - values[index])
    for index in sorted(room, key=lambda index: -room[index] * steps):
        move = round(clip(steps, min(0, room[index]), max(0, room[index])))
        values[index] += move
        steps -= move


class Allowance:
    """Keeps the writes that could wait to a steady trickle, however noisy the load is."""

    def __init__(self) -> None:
        self._writes = WRITES_SAVED_MAX
        self._at: float | None = None
        self._needs: dict[str, list[Need]] = {}
        """Each group's, in the latest rounds since it was last put right."""
        self._earlier: dict[str, list[Need]] = {}

    def begin_round(self, now: float) -> None:
        earned = WRITES_PER_S * (now - self._at) if self._at is not None else 0.0
        self._at, self._writes = now, min(WRITES_SAVED_MAX, self._writes + earned)
        self._earlier, self._needs = self._needs, {}

    def allow(self, group: str, adjustment: Adjustment) -> dict[str, int]:
        """The part of an adjustment to write now."""
        values = adjustment.values
        if adjustment.need == Need.TIDY:  # It never takes what a later, greater need would.
            values = dict([*values.items()][: max(0, int(self._writes - WRITES_SAVED_MAX / 2))])
        elif adjustment.need != Need.NOW:
            needs = [*self._earlier.get(group, ()), adjustment.need][-LASTING_ROUNDS:]
            has_lasted = needs.count(Need.PRESSING) == LASTING_ROUNDS
            # What lasts for one round is mostly noise.
            if len(needs) == 1 or not (has_lasted or self._writes > 0):
                self._needs[group], values = needs, {}
        if adjustment.need != Need.NOW:
            self._writes = max(self._writes - len(values), -WRITES_OWED_MAX)
        return values
