"""What an adopted cgroup's weight, quota or memory limit would be without rackbank.

Rackbank records each value before it writes it. Any other value that turns up is therefore somebody
else's, and becomes the new original.
"""

import contextlib
import math
import mmap
from dataclasses import dataclass, replace
from pathlib import Path

from rackbank.agents.adoption.systemd import UNSET, SettingKind, Systemd, SystemdRefused
from rackbank.agents.cgroups.cgroup import Cgroup
from rackbank.agents.cgroups.memory import has_limit_file, read_limit
from rackbank.common.serialization import serialized_as

_ROUNDING = 0.001
"""Quotas that differ by fewer CPUs are the same quota, in different periods."""


@serialized_as("Original", kind="knob")
@dataclass(frozen=True)
class OriginalSetting:
    """One cgroup's weight, quota or limit on memory or swap, as it would be without rackbank."""

    path: str
    kind: SettingKind
    version: int
    folder: str
    inode: int
    """Distinguishes the cgroup from a later cgroup of the same name."""
    value: float | None
    """What the cgroup's file held, if anything: the kernel's weight, CPUs, or bytes."""
    unit: str | None = None
    """The systemd unit, if the cgroup is set through systemd. The next fields describe the unit."""
    unit_value: int = 0
    had_drop_in: bool = False
    configured: int | None = None
    """What the unit's files said when they were last read."""
    written: tuple[float, ...] = ()
    """Rackbank's latest value and the one before, in case that write failed. Empty if unknown."""
    period_usec: int | None = None
    """The kernel's period for the original quota. None if rackbank hasn't changed the period."""
    written_period_usec: int | None = None

    def is_ours(self, value: float | None) -> bool:
        ours = self.written
        if self.unit and self.kind == "quota":
            ours += tuple(whole_percent(each) / 100 for each in ours)
        return any(_is_same(value, each) for each in ours)

    def in_kernel(self, unit_value: int) -> float | None:
        """What systemd writes to the cgroup's file for this value of the unit's property."""
        if self.kind == "weight":
            return self.cgroup.default_weight if unit_value in (0, UNSET) else unit_value
        if unit_value == UNSET:
            return None
        return unit_value / 1e6 if self.kind == "quota" else unit_value - unit_value % mmap.PAGESIZE

    @property
    def cgroup(self) -> Cgroup:
        return Cgroup(self.version, self.folder, self.folder, None)

    def cgroup_exists(self) -> bool:
        with contextlib.suppress(OSError):
            return Path(self.folder).stat().st_ino == self.inode
        return False


class ChangeDetector:
    """Finds what others have changed since rackbank last wrote a setting. It only reads."""

    def __init__(self, systemd: Systemd) -> None:
        self._systemd = systemd
        self._unchanged: set[tuple[str, SettingKind]] = set()
        """The units' settings that systemd has been asked about since its last reload."""
        self._reloaded_at = 0

    def with_changes(self, saved: OriginalSetting) -> OriginalSetting:
        """The original after what others have changed. Asks systemd only if there is a reason."""
        if not saved.unit:
            return with_direct_write(saved)
        if self._reloaded_at != (reloaded_at := self._systemd.reloaded_at()):
            self._reloaded_at, self._unchanged = reloaded_at, set()
        key = saved.path, saved.kind
        if key in self._unchanged and saved.is_ours(read_setting(saved.cgroup, saved.kind)):
            return saved
        original = self.with_units_changes(saved, saved.unit)
        (self._unchanged.add if original == saved else self._unchanged.discard)(key)
        return original

    def with_units_changes(self, saved: OriginalSetting, unit: str) -> OriginalSetting:
        """Like `with_changes`, from the unit's property, its files and its cgroup."""
        if not saved.written:
            return saved

        def is_ours(unit_value: int) -> bool:
            return unit_value != UNSET and saved.is_ours(saved.in_kernel(unit_value))

        original, drop_in = saved, self._systemd.drop_in_value(unit, saved.kind)
        if drop_in is None or not is_ours(drop_in):
            original = replace(saved, had_drop_in=drop_in is not None)
        try:
            in_force = self._systemd.get(unit, saved.kind)
            original = replace(original, configured=self._systemd.configured(unit, saved.kind))
        except SystemdRefused:  # It has stopped.
            in_force = saved.unit_value if drop_in is None else drop_in
        theirs = saved.unit_value
        if not is_ours(in_force):
            theirs = in_force
        elif saved.configured not in (None, original.configured) and not original.had_drop_in:
            is_zero_limit = saved.kind == "swap" and original.configured == 0
            theirs = 0 if is_zero_limit else original.configured or UNSET
        if theirs != saved.unit_value:
            original = replace(original, unit_value=theirs, value=saved.in_kernel(theirs))
        # What systemd has written, as at a reload, is nobody's direct write.
        return with_direct_write(original, saved.in_kernel(in_force))


def with_direct_write(saved: OriginalSetting, *expected: float | None) -> OriginalSetting:
    """The original, or else an unexpected value that somebody has written to the cgroup's file."""
    cgroup = saved.cgroup
    with contextlib.suppress(OSError):
        if saved.written and _is_settable(cgroup, saved.kind):
            now = read_setting(cgroup, saved.kind)
            is_known = any(_is_same(now, each) for each in (saved.value, *expected))
            if not (is_known or saved.is_ours(now)) and saved.cgroup_exists():
                is_quota = saved.kind == "quota"
                return _with_quota(saved, now) if is_quota and now else replace(saved, value=now)
    return saved


def whole_percent(cpus: float) -> int:
    """The quota that systemd is given. Many versions keep only whole percents over a reload."""
    return max(1, math.floor(round(100 * cpus, 6)))


def _with_quota(saved: OriginalSetting, cpus: float) -> OriginalSetting:
    period_usec = saved.cgroup.quota_period_usec()
    if saved.version == 1 and saved.period_usec and period_usec == saved.written_period_usec:
        # v1 has a file for each, and whoever wrote only the quota's meant it for their own period.
        return replace(saved, value=cpus * period_usec / saved.period_usec)
    return replace(saved, value=cpus, period_usec=period_usec)


def _is_same(one: float | None, other: float | None) -> bool:
    if one is None or other is None:
        return one is other
    return math.isclose(one, other, abs_tol=_ROUNDING)


def _is_settable(cgroup: Cgroup, kind: SettingKind) -> bool:
    if kind in ("memory", "swap"):
        return has_limit_file(cgroup.version, cgroup.cpu, kind)
    return cgroup.has_weight() and not cgroup.is_idle_class()


def read_setting(cgroup: Cgroup, kind: SettingKind) -> float | None:
    if kind == "quota":
        return cgroup.quota()
    if kind == "weight":
        return cgroup.weight() if cgroup.has_weight() else None
    return read_limit(cgroup.version, cgroup.cpu, kind)
