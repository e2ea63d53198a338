"""The mark by which a machine's own root tells rackbank to leave its weights alone.

What each weight and quota was before rackbank first wrote it, kept in the state folder.

Writes the weights and quotas of others' cgroups, and puts them back.

Nothing is written until its original is on disk. systemd's cgroups are set through systemd.
"""

import contextlib
import fcntl
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from rackbank.agents import json_files
from rackbank.agents.adoption.scanner import CgroupHandle
from rackbank.agents.adoption.systemd import NoSuchUnit, SettingKind, Systemd, SystemdRefused
from rackbank.agents.cgroups.cgroup import Cgroup, read, tightest_quota
from rackbank.banking.adoption.planner import CgroupState
from rackbank.banking.weights import QUOTA_CPUS_MIN
from rackbank.common.errors import BadInput, Failure
from rackbank.common.serialization import as_dict

_RELEASED = "released"
_LOCK_TIMEOUT_S = 5.0

ORIGINALS = "originals.json"

OnCgroupError = Callable[[str, Exception], None]


class ReleaseMarker:
    def __init__(self, state: Path) -> None:
        self._state = state
        self._mark = str(state / _RELEASED)

    def is_set(self) -> bool:
        return os.access(self._mark, os.F_OK)

    def set(self) -> None:
        Path(self._mark).touch()  # Empty, so that a full disk still has room for it.
        with self._folder() as folder:
            os.fsync(folder)

    def clear(self) -> None:
        Path(self._mark).unlink(missing_ok=True)

    @contextlib.contextmanager
    def write_lock(self) -> Iterator[bool]:
        """The agent and `release` take turns. False if the other is stuck, and may write on."""
        deadline = time.monotonic() + _LOCK_TIMEOUT_S
        with self._folder() as folder:
            while not (has_turn := try_lock(folder)) and time.monotonic() < deadline:
                time.sleep(0.01)
            yield has_turn

    @contextlib.contextmanager
    def _folder(self) -> Iterator[int]:
        folder = os.open(self._state, os.O_RDONLY)
        try:
            yield folder
        finally:
            os.close(folder)


def try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@dataclass(frozen=True)
class OriginalSetting:
    path: str
    knob: SettingKind
    version: int
    folder: str
    inode: int
    """Tells the cgroup from a later one of the same name."""
    value: float | None
    """In its file: the kernel's weight, or a quota in CPUs. None if it had none."""
    unit: str | None = None
    """The unit through which it is set, if it is systemd's."""
    unit_value: int = 0
    had_drop_in: bool = False

    @property
    def cgroup(self) -> Cgroup:
        return Cgroup(self.version, self.folder, self.folder, None)

    def cgroup_exists(self) -> bool:
        with contextlib.suppress(OSError):
            return Path(self.folder).stat().st_ino == self.inode
        return False


@dataclass(frozen=True)
class _OriginalsFile:
    boot_id: str
    originals: tuple[OriginalSetting, ...]


class OriginalSettings:
    """Both the agent and `release` write it, each in its turn."""

    def __init__(self, state: Path) -> None:
        self.path = state / ORIGINALS
        self.damaged_path = self.path.with_suffix(".damaged")
        self.originals: dict[tuple[str, SettingKind], OriginalSetting] = {}
        self._seen: tuple[int, int] | None = None

    def refresh(self) -> bool:
        """Whether another process has changed it."""
        if (stamp := self._stamp()) == self._seen:
            return False
        file = json_files.load(self.path, _OriginalsFile) if stamp else _OriginalsFile("", ())
        # A reboot has put everything back.
        kept = file.originals if file.boot_id == _boot_id() else ()
        self.originals, self._seen = {(each.path, each.knob): each for each in kept}, stamp
        return True

    def repair(self) -> None:
        """Sets a damaged file aside, and writes again what this process remembers."""
        if self.path.exists():
            json_files.set_aside(self.path)
        if self.originals:
            self._save(self.originals)
            self.damaged_path.unlink(missing_ok=True)
        self._seen = self._stamp()

    def has_lost_entries(self) -> bool:
        """Since the last boot."""
        booted_at = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
        return self.damaged_path.exists() and self.damaged_path.stat().st_ctime > booted_at

    def add(self, originals: list[OriginalSetting]) -> None:
        """They count as saved only once they are on disk."""
        if originals:
            self._save(self.originals | {(each.path, each.knob): each for each in originals})

    def remove(self, originals: list[OriginalSetting]) -> None:
        for each in originals:
            del self.originals[each.path, each.knob]
        if originals:
            with contextlib.suppress(OSError):  # Putting them back a second time does no harm.
                self._save(self.originals)

    def _save(self, originals: dict[tuple[str, SettingKind], OriginalSetting]) -> None:
        if originals:
            json_files.save(
                self.path, as_dict(_OriginalsFile(_boot_id(), tuple(originals.values())))
            )
        else:
            self.path.unlink(missing_ok=True)
        self.originals, self._seen = originals, self._stamp()

    def _stamp(self) -> tuple[int, int] | None:
        try:
            status = self.path.stat()
        except FileNotFoundError:
            return None
        return status.st_ino, status.st_mtime_ns


def _boot_id() -> str:
    return read("/proc/sys/kernel/random/boot_id").strip()


class SettingsWriter:
    def __init__(self, ledger: OriginalSettings, systemd: Systemd, complain: OnCgroupError) -> None:
        """`complain` hears of each cgroup that couldn't be set, by its path."""
        self._ledger, self._systemd, self._complain = ledger, systemd, complain

    def setting_of(self, site: CgroupHandle) -> CgroupState:
        """As it is now."""
        cgroup = site.cgroup
        weight, quota = _read_setting(cgroup, "weight"), _read_setting(cgroup, "quota")
        setting = CgroupState(round(weight or cgroup.default_weight), quota)
        if saved := self._saved(site, "weight"):
            setting.weight = setting.original_weight
            setting.original_weight = round(saved.value or cgroup.default_weight)
        if saved := self._saved(site, "quota"):
            setting.quota = None if quota is None else round(quota / QUOTA_CPUS_MIN)
            setting.original_quota = saved.value
        return setting

    def write(self, knob: SettingKind, values: Mapping[CgroupHandle, int]) -> list[CgroupHandle]:
        """Returns those that were written. Raises if the bus has failed."""
        originals = []
        for site in values:
            if not self._saved(site, knob):
                with self._tolerating(site.path):
                    originals.append(self._original(site, knob))
        try:
            self._ledger.add(originals)
        except OSError as error:  # Those that were saved earlier are still steered.
            for each in originals:
                self._complain(each.path, Failure(f"its {knob} can't be saved first ({error})"))
        written = []
        for site, value in values.items():
            if saved := self._saved(site, knob):
                with self._tolerating(site.path):
                    self._set(saved, site.cgroup, value)
                    written.append(site)
        return written

    def restore(
        self, originals: Iterable[OriginalSetting], *, forget: bool = True
    ) -> list[OriginalSetting]:
        """Returns those that are as they were. The others stay in the ledger, for another try."""
        restored = []
        bus_fault: Failure | None = None
        for each in originals:
            try:
                if bus_fault is None or each.unit is None:
                    self._restore_unit(each)
            except Failure as error:
                self._complain(each.path, error)
                if isinstance(error, SystemdRefused):
                    continue
                bus_fault = error
            with self._tolerating(each.path):
                self._restore_file(each)  # Without systemd, this holds until it next sets the unit.
                if bus_fault is None or each.unit is None:
                    restored.append(each)
        if forget:
            self._ledger.remove(restored)
        return restored

    def _saved(self, site: CgroupHandle, knob: SettingKind) -> OriginalSetting | None:
        saved = self._ledger.originals.get((site.path, knob))
        return saved if saved and (saved.inode == site.inode or self._has_outlived(saved)) else None

    def _has_outlived(self, saved: OriginalSetting) -> bool:
        """A service that starts again gets a new cgroup, and the weight that was last set."""
        return saved.unit is not None and self._systemd.has_drop_in(saved.unit, saved.knob)

    def _original(self, site: CgroupHandle, knob: SettingKind) -> OriginalSetting:
        cgroup = site.cgroup
        found = site.path, knob, cgroup.version, cgroup.cpu, site.inode, _read_setting(cgroup, knob)
        if unit := site.unit:
            with contextlib.suppress(NoSuchUnit):
                known = self._systemd.get(unit, knob), self._systemd.has_drop_in(unit, knob)
                return OriginalSetting(*found, unit, *known)
        return OriginalSetting(*found)

    def _set(self, saved: OriginalSetting, cgroup: Cgroup, value: int) -> None:
        if saved.unit:
            usec = round(value * QUOTA_CPUS_MIN * 1e6)
            self._systemd.set(saved.unit, saved.knob, value if saved.knob == "weight" else usec)
        elif saved.knob == "weight":
            cgroup.set_weight(value)
        else:
            cpus = min(value * QUOTA_CPUS_MIN, tightest_quota(cgroup.parent())[0])  # As v1 asks.
            cgroup.set_quota(cpus, cgroup.quota_period_usec())

    def _restore_unit(self, saved: OriginalSetting) -> None:
        if saved.unit and (saved.cgroup_exists() or self._has_outlived(saved)):
            try:
                self._systemd.set(saved.unit, saved.knob, saved.unit_value)
            except SystemdRefused:
                if Path(saved.folder).exists():
                    raise
            finally:
                if not saved.had_drop_in:
                    self._systemd.remove_drop_in(saved.unit, saved.knob)

    def _restore_file(self, saved: OriginalSetting) -> None:
        """For a unit too, as a container's runtime may have written past systemd."""
        cgroup = saved.cgroup
        if not (saved.cgroup_exists() and cgroup.has_weight()):
            return
        if saved.knob == "weight":
            if not cgroup.is_idle_class():  # The kernel has dropped our weight, and takes none.
                cgroup.set_weight(round(saved.value or cgroup.default_weight))
        elif cgroup.quota() != saved.value:
            cgroup.set_quota(saved.value, cgroup.quota_period_usec())

    @contextlib.contextmanager
    def _tolerating(self, path: str) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, NoSuchUnit):  # Its work has just ended.
            pass
        except (OSError, SystemdRefused) as error:
            self._complain(path, error)


def restore_all(state: Path, complain: OnCgroupError) -> list[str]:
    """Returns the cgroups that are as they were."""
    ledger = OriginalSettings(state)
    with ReleaseMarker(state).write_lock() as has_turn, contextlib.closing(Systemd()) as systemd:
        try:
            ledger.refresh()
        except BadInput as error:
            complain("the originals are lost until a reboot", error)
        if ledger.has_lost_entries():
            remedy = "reboot, or set those weights by hand and delete this file"
            complain(str(ledger.damaged_path), Failure(f"some originals were lost; {remedy}"))
        # An agent that is stuck will finish its writes, and then needs the originals itself.
        originals = list(ledger.originals.values())
        restored = SettingsWriter(ledger, systemd, complain).restore(originals, forget=has_turn)
    return sorted({each.path for each in restored})


def _read_setting(cgroup: Cgroup, knob: SettingKind) -> float | None:
    if knob == "quota":
        return cgroup.quota()
    return cgroup.weight() if cgroup.has_weight() else None
