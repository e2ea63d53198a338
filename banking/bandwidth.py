"""How a quota or a ceiling is given to the kernel, and when it is worth rewriting.

The kernel's *bandwidth control* lets a cgroup run for so long in each of the kernel's periods (see
`scheduler/sched-bwc`). It notices only at a tick that the time is spent, and carries the excess as
a debt, so a quota that is left alone is exact however small it is. But every write refills the
quota and cancels that debt. A small quota that was written each second would be overrun several
times over.
"""

import math
from dataclasses import dataclass
from typing import Self

from rackbank.banking.weights import QUOTA_CPUS_MIN

RUNTIME_USEC_MIN, PERIOD_USEC_MAX = 1000, 1_000_000
"""The kernel's limits."""
DEFAULT_PERIOD_USEC = 100_000
SHORT_PERIOD_USEC = 50_000
"""A shorter period stalls work for less long, and gives less away at a write. It also loses more
of the quota, in periods that the cgroup spends waiting behind others."""
TICK_S = 0.004
"""The tick of most kernels."""
CEILING_BAND = 0.98, 1.1
"""A ceiling stays while it is within these multiples of the `max`, which may move with capacity."""
LOWERING_REFILLS = 2.0
"""A quota is lowered once it has allowed this many times what the write will give away."""
LOOK_AHEAD_S = 1.0
"""A wanted quota is expected to last this long, so a large change is written at once."""


@dataclass(frozen=True, slots=True)
class Bandwidth:
    """A cgroup's limit: so many CPUs, averaged over each of the kernel's periods."""

    cpus: float
    period_usec: int = DEFAULT_PERIOD_USEC

    @classmethod
    def of_quota(cls, cpus: float, period_usec: int = SHORT_PERIOD_USEC) -> Self:
        """The period is lengthened if the quota is too small for it."""
        cpus = max(cpus, QUOTA_CPUS_MIN)
        while cpus * period_usec < RUNTIME_USEC_MIN:
            period_usec = min(2 * period_usec, PERIOD_USEC_MAX)
        # Rounded down to whole microseconds, so that it fits beneath an equal quota on v1.
        return cls(math.floor(cpus * period_usec + 1e-6) / period_usec, period_usec)

    @classmethod
    def of_ceiling(cls, cpus: float) -> Self:
        """In the longest period, a command that needs under a second's worth is never stopped."""
        return cls(max(cpus, QUOTA_CPUS_MIN), PERIOD_USEC_MAX)

    def beneath(self, above: float) -> Self:
        """What to write beneath a quota of `above` CPUs, which is infinite if there is none.

        cgroup v1 refuses any more than that, and short periods would pass unused whenever it is
        spent.
        """
        if above == math.inf:
            return self
        return self.of_quota(min(self.cpus, above), max(self.period_usec, DEFAULT_PERIOD_USEC))

    def refill_s(self, running: float) -> float:
        """About how much CPU time a write gives away, to a cgroup that is on `running` CPUs."""
        return self.cpus * self.period_usec / 2e6 + TICK_S * max(1.0, running)


def keeps_ceiling(written: Bandwidth | None, cpus: float, band: tuple[float, float]) -> bool:
    """Whether what is written can stand for a ceiling of `cpus`."""
    if written is None or written.period_usec != PERIOD_USEC_MAX:
        return False
    return band[0] <= written.cpus / max(cpus, QUOTA_CPUS_MIN) <= band[1]


def replaces_ceiling(written: Bandwidth | None, wanted: Bandwidth) -> bool:
    """Whether a quota must be written at once: there is none, or busy work would stall for most of
    each second."""
    is_short = wanted.period_usec <= DEFAULT_PERIOD_USEC
    return written is None or (written.period_usec == PERIOD_USEC_MAX and is_short)


class QuotaDrift:
    """Adds up the CPU time by which a written quota has missed the wanted one.

    A wobble cancels out, and causes no write. A quota is raised when the write's refill is what
    the class is owed.
    """

    __slots__ = ("_at", "_owed_s", "_short_cpus")

    def __init__(self) -> None:
        self._owed_s = self._short_cpus = self._at = 0.0

    def is_worth_writing(self, now: float, short_cpus: float, refill_s: float) -> bool:
        """`short_cpus` is the wanted quota less the written one, from now on."""
        self._owed_s += self._short_cpus * (now - self._at)
        self._at, self._short_cpus = now, short_cpus
        # What is owed the other way must not hold up a change for long.
        limit_s = LOWERING_REFILLS * refill_s
        self._owed_s = math.copysign(min(abs(self._owed_s), limit_s), self._owed_s)
        owed_s = self._owed_s + short_cpus * LOOK_AHEAD_S
        return owed_s > refill_s if short_cpus > 0 else owed_s < -limit_s

    def reset(self) -> None:
        """Records that the wanted quota has been written."""
        self._owed_s = self._short_cpus = 0.0
