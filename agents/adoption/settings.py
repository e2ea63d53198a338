"""Writes the weights and quotas of adopted cgroups, and restores their original values.

No setting is written until its original is on disk. A cgroup that belongs to a systemd unit is set
through systemd.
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
from rackbank.agents.folders import file_identity, open_folder
from rackbank.banking.adoption.planner import CgroupState
from rackbank.banking.weights import QUOTA_CPUS_MIN
from rackbank.common.errors import BadInput, Failure
from rackbank.common.serialization import as_dict, serialized_as

_RELEASED = "released"
_LOCK_TIMEOUT_S = 5.0

ORIGINALS = "originals.json"

OnCgroupError = Callable[[str, Exception], None]


class ReleaseMarker:
    """The file by which `rackbank release` tells the agent to leave all weights alone."""

    def __init__(self, state: Path) -> None:
        self._state, self._path = state, state / _RELEASED

    def is_set(self) -> bool:
        return os.access(self._path, os.F_OK)

    def set(self) -> None:
        self._path.touch()  # Empty, so that a full disk still has room for it.
        with open_folder(self._state) as folder:
            os.fsync(folder)

    def clear(self) -> None:
        self._path.unlink(missing_ok=True)

    @contextlib.contextmanager
    def write_lock(self) -> Iterator[bool]:
        """Keeps the agent and `release` from writing at once.

        Yields False if the other process is stuck with the lock, and so may still write.
        """
        deadline = time.monotonic() + _LOCK_TIMEOUT_S
        with open_folder(self._state) as folder:
            while not (has_lock := try_lock(folder)) and time.monotonic() < deadline:
                time.sleep(0.01)
            yield has_lock


def try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@serialized_as("Original", kind="knob")
@dataclass(frozen=True)
class OriginalSetting:
    """One cgroup's weight or quota, as it was before rackbank first wrote it."""

    path: str
    kind: SettingKind
    version: int
    folder: str
    inode: int
    """Distinguishes the cgroup from a later cgroup of the same name."""
    value: float | None
    """What the cgroup's file held, if anything: the kernel's weight, or a quota in CPUs."""
    unit: str | None = None
    """The systemd unit, if the cgroup is set through systemd. The next fields describe the unit."""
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
    """The contents of `originals.json`."""

    boot_id: str
    originals: tuple[OriginalSetting, ...]


class OriginalSettings:
    """The saved originals. The agent and `release` both write them, under `write_lock`."""

    def __init__(self, state: Path) -> None:
        self.path = state / ORIGINALS
        self.damaged_path = self.path.with_suffix(".damaged")
        self.originals: dict[tuple[str, SettingKind], OriginalSetting] = {}
        self._loaded_identity: tuple[int, int] | None = None

    def refresh(self) -> bool:
        """Reads the file again if another process has changed it, and returns whether it did."""
        if (identity := file_identity(self.path)) == self._loaded_identity:
            return False
        file = json_files.load(self.path, _OriginalsFile) if identity else _OriginalsFile("", ())
        # A reboot has put everything back.
        kept = file.originals if file.boot_id == _boot_id() else ()
        self.originals = {(each.path, each.kind): each for each in kept}
        self._loaded_identity = identity
        return True

    def repair(self) -> None:
        """Sets a damaged file aside, and writes again what this process remembers."""
        if self.path.exists():
            json_files.set_aside(self.path)
        if self.originals:
            self._save(self.originals)
            self.damaged_path.unlink(missing_ok=True)
        self._loaded_identity = file_identity(self.path)

    def has_lost_entries(self) -> bool:
        """Whether a damaged file has been set aside since the last boot."""
        booted_at = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
        return self.damaged_path.exists() and self.damaged_path.stat().st_ctime > booted_at

    def add(self, originals: list[OriginalSetting]) -> None:
        """Adds originals once they are on disk. If saving fails, it raises and adds none."""
        if originals:
            self._save(self.originals | {(each.path, each.kind): each for each in originals})

    def remove(self, originals: list[OriginalSetting]) -> None:
        for each in originals:
            del self.originals[each.path, each.kind]
        if originals:
            with contextlib.suppress(OSError):  # Restoring a setting a second time does no harm.
                self._save(self.originals)

    def _save(self, originals: dict[tuple[str, SettingKind], OriginalSetting]) -> None:
        if originals:
            file = _OriginalsFile(_boot_id(), tuple(originals.values()))
            json_files.save(self.path, as_dict(file))
        else:
            self.path.unlink(missing_ok=True)
        self.originals, self._loaded_identity = originals, file_identity(self.path)


def _boot_id() -> str:
    return read("/proc/sys/kernel/random/boot_id").strip()


@dataclass(eq=False)
class SettingsWriter:
    """Sets and restores adopted cgroups' weights and quotas, directly or through systemd."""

    _store: OriginalSettings
    _systemd: Systemd
    _on_error: OnCgroupError
    """Called with the path of each cgroup that couldn't be set."""

    def setting_of(self, handle: CgroupHandle) -> CgroupState:
        """Reads a cgroup's current settings, and pairs them with any saved originals."""
        cgroup = handle.cgroup
        weight, quota = _read_setting(cgroup, "weight"), _read_setting(cgroup, "quota")
        setting = CgroupState(round(weight or cgroup.default_weight), quota)
        if saved := self._saved(handle, "weight"):
            setting.weight = setting.original_weight
            setting.original_weight = round(saved.value or cgroup.default_weight)
        if saved := self._saved(handle, "quota"):
            setting.quota = None if quota is None else round(quota / QUOTA_CPUS_MIN)
            setting.original_quota = saved.value
        return setting

    def write(self, kind: SettingKind, values: Mapping[CgroupHandle, int]) -> list[CgroupHandle]:
        """Returns the cgroups that were written. Raises `Failure` if D-Bus has failed."""
        originals = []
        for handle in values:
            if not self._saved(handle, kind):
                with self._reporting_errors(handle.path):
                    originals.append(self._read_original(handle, kind))
        try:
            self._store.add(originals)
        except OSError as error:  # Cgroups whose originals are already saved are still written.
            for each in originals:
                self._on_error(each.path, Failure(f"its {kind} can't be saved first ({error})"))
        written = []
        for handle, value in values.items():
            if saved := self._saved(handle, kind):
                with self._reporting_errors(handle.path):
                    self._set(saved, handle.cgroup, value)
                    written.append(handle)
        return written

    def restore(
        self, originals: Iterable[OriginalSetting], *, forget: bool = True
    ) -> list[OriginalSetting]:
        """Returns the originals that were restored. The others stay saved, for another try."""
        restored = []
        bus_error: Failure | None = None
        for each in originals:
            try:
                if bus_error is None or each.unit is None:
                    self._restore_unit(each)
            except Failure as error:
                self._on_error(each.path, error)
                if isinstance(error, SystemdRefused):
                    continue
                bus_error = error
            with self._reporting_errors(each.path):
                self._restore_file(each)  # If the bus is down, this holds until a reload.
                if bus_error is None or each.unit is None:
                    restored.append(each)
        if forget:
            self._store.remove(restored)
        return restored

    def _saved(self, handle: CgroupHandle, kind: SettingKind) -> OriginalSetting | None:
        saved = self._store.originals.get((handle.path, kind))
        is_current = saved and (saved.inode == handle.inode or self._survives_restart(saved))
        return saved if is_current else None

    def _survives_restart(self, saved: OriginalSetting) -> bool:
        """Whether systemd will apply our value to the new cgroup of a restarted service."""
        return saved.unit is not None and self._systemd.has_drop_in(saved.unit, saved.kind)

    def _read_original(self, handle: CgroupHandle, kind: SettingKind) -> OriginalSetting:
        cgroup, value = handle.cgroup, _read_setting(handle.cgroup, kind)
        found = handle.path, kind, cgroup.version, cgroup.cpu, handle.inode, value
        if unit := handle.unit:
            with contextlib.suppress(NoSuchUnit):
                known = self._systemd.get(unit, kind), self._systemd.has_drop_in(unit, kind)
                return OriginalSetting(*found, unit, *known)
        return OriginalSetting(*found)

    def _set(self, saved: OriginalSetting, cgroup: Cgroup, value: int) -> None:
        if saved.unit:
            usec = round(value * QUOTA_CPUS_MIN * 1e6)
            self._systemd.set(saved.unit, saved.kind, value if saved.kind == "weight" else usec)
        elif saved.kind == "weight":
            cgroup.set_weight(value)
        else:
            cpus = min(value * QUOTA_CPUS_MIN, tightest_quota(cgroup.parent())[0])  # v1 needs this.
            cgroup.set_quota(cpus, cgroup.quota_period_usec())

    def _restore_unit(self, saved: OriginalSetting) -> None:
        if saved.unit and (saved.cgroup_exists() or self._survives_restart(saved)):
            try:
                self._systemd.set(saved.unit, saved.kind, saved.unit_value)
            except SystemdRefused:
                if Path(saved.folder).exists():
                    raise
            finally:
                if not saved.had_drop_in:
                    self._systemd.remove_drop_in(saved.unit, saved.kind)

    def _restore_file(self, saved: OriginalSetting) -> None:
        """Also done for a unit, since a container runtime may have bypassed systemd."""
        cgroup = saved.cgroup
        if not (saved.cgroup_exists() and cgroup.has_weight()):
            return
        if saved.kind == "weight":
            if not cgroup.is_idle_class():  # The kernel has dropped our weight, and takes none.
                cgroup.set_weight(round(saved.value or cgroup.default_weight))
        elif cgroup.quota() != saved.value:
            cgroup.set_quota(saved.value, cgroup.quota_period_usec())

    @contextlib.contextmanager
    def _reporting_errors(self, path: str) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, NoSuchUnit):  # The cgroup has just gone.
            pass
        except (OSError, SystemdRefused) as error:
            self._on_error(path, error)


def restore_all(state: Path, on_error: OnCgroupError) -> list[str]:
    """Restores every saved original. Returns the paths of the restored cgroups."""
    store = OriginalSettings(state)
    with ReleaseMarker(state).write_lock() as has_lock, contextlib.closing(Systemd()) as systemd:
        try:
            store.refresh()
        except BadInput as error:
            on_error("the originals are lost until a reboot", error)
        except Failure as error:
            on_error("the originals can't be read", error)
        if store.has_lost_entries():
            remedy = "reboot, or set those weights by hand and delete this file"
            on_error(str(store.damaged_path), Failure(f"some originals were lost; {remedy}"))
        # An agent that is stuck will finish its writes, and then needs the originals itself.
        originals = list(store.originals.values())
        restored = SettingsWriter(store, systemd, on_error).restore(originals, forget=has_lock)
    return sorted({each.path for each in restored})


def _read_setting(cgroup: Cgroup, kind: SettingKind) -> float | None:
    if kind == "quota":
        return cgroup.quota()
    return cgroup.weight() if cgroup.has_weight() else None
