"""Writes the weights and quotas of adopted cgroups, and restores their original values.

No setting is written until its original is on disk. A cgroup that belongs to a systemd unit is set
through systemd. A quota is then written to the cgroup's file as well, with its exact size and its
period, since not every systemd can hold those.
"""

import contextlib
import fcntl
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

from rackbank.agents import json_files
from rackbank.agents.adoption.originals import (
    ChangeDetector,
    OriginalSetting,
    read_setting,
    whole_percent,
    with_direct_write,
)
from rackbank.agents.adoption.scanner import CgroupHandle
from rackbank.agents.adoption.systemd import NoSuchUnit, SettingKind, Systemd, SystemdRefused
from rackbank.agents.cgroups.cgroup import Cgroup, read, tightest_quota
from rackbank.agents.folders import file_identity, open_folder
from rackbank.banking.adoption.units import CgroupState
from rackbank.banking.bandwidth import Bandwidth
from rackbank.common.errors import BadInput, Failure
from rackbank.common.serialization import as_dict

_RELEASED = "released"
_LOCK_TIMEOUT_S = 5.0

ORIGINALS = "originals.json"
MEMORY_ORIGINALS = "memory-originals.json"
_CPU_KINDS: tuple[SettingKind, ...] = "weight", "quota"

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


@dataclass(frozen=True)
class _OriginalsFile:
    """The contents of `originals.json`."""

    boot_id: str
    originals: tuple[OriginalSetting, ...]


class OriginalSettings:
    """The saved originals. The agent and `release` both write them, under `write_lock`."""

    def __init__(self, state: Path, name: str = ORIGINALS) -> None:
        self.path = state / name
        self.damaged_path = self.path.with_suffix(".damaged")
        self._stale_path = self.path.with_suffix(".stale")
        """Exists if values have been written that the file doesn't list."""
        self.originals: dict[tuple[str, SettingKind], OriginalSetting] = {}
        self._loaded_identity: tuple[int, int] | None = None

    def refresh(self) -> bool:
        """Reads the file again if another process has changed it, and returns whether it did."""
        if (identity := file_identity(self.path)) == self._loaded_identity:
            return False
        file = json_files.load(self.path, _OriginalsFile) if identity else _OriginalsFile("", ())
        # A reboot has put everything back.
        kept = file.originals if file.boot_id == _boot_id() else ()
        if self._stale_path.exists():
            kept = tuple(replace(each, written=()) for each in kept)
        self.originals = {(each.path, each.kind): each for each in kept}
        self._loaded_identity = identity
        return True

    def reload(self, marker: ReleaseMarker) -> bool:
        """Like `refresh`, for the agent, which replaces a file that is damaged or has gone."""
        with contextlib.suppress(json_files.CorruptFile):
            if not self.originals or self.path.exists() or marker.is_set():
                return self.refresh()
        self.repair()  # Otherwise our own values would be saved as the originals.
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

    def update_unsaved(self, originals: list[OriginalSetting]) -> None:
        """Replaces originals in memory only, for when `add` has failed."""
        self.originals = self.originals | {(each.path, each.kind): each for each in originals}
        with contextlib.suppress(OSError):
            self._stale_path.touch()  # Empty, so that a full disk still has room for it.

    def remove(self, originals: list[OriginalSetting]) -> None:
        for each in originals:
            del self.originals[each.path, each.kind]
        if originals:
            with contextlib.suppress(OSError):  # Restoring a setting a second time does no harm.
                self._save(self.originals)

    def _save(self, originals: dict[tuple[str, SettingKind], OriginalSetting]) -> None:
        if originals:
            file = _OriginalsFile(_boot_id(), tuple(originals.values()))
            json_files.save(self.path, as_dict(file), compact=True)
        else:
            self.path.unlink(missing_ok=True)
        self._stale_path.unlink(missing_ok=True)
        self.originals, self._loaded_identity = originals, file_identity(self.path)


def _boot_id() -> str:
    return read("/proc/sys/kernel/random/boot_id").strip()


@dataclass(eq=False)
class SettingsWriter:
    """Sets and restores adopted cgroups' weights and quotas, directly or through systemd."""

    file_name: ClassVar[str] = ORIGINALS
    _store: OriginalSettings
    _systemd: Systemd
    _on_error: OnCgroupError
    """Called with the path of each cgroup that couldn't be set."""

    def __post_init__(self) -> None:
        self._changes = ChangeDetector(self._systemd)

    def setting_of(self, handle: CgroupHandle) -> CgroupState:
        """Reads a cgroup's current settings, and pairs them with any saved originals."""
        cgroup = handle.cgroup
        weight, quota = read_setting(cgroup, "weight"), read_setting(cgroup, "quota")
        setting = CgroupState(round(weight or cgroup.default_weight), quota)
        # A setting that somebody has changed counts as not set, so the next write saves the change.
        if saved := self._saved(handle, "weight"):
            is_as_written = not saved.unit and saved.is_ours(weight)
            original = saved if is_as_written else self._changes.with_changes(saved)
            setting.weight = setting.original_weight if original == saved else None
            setting.original_weight = round(original.value or cgroup.default_weight)
        if saved := self._saved(handle, "quota"):
            original = self._changes.with_changes(saved)
            if quota is not None and original == saved:
                setting.quota = Bandwidth(quota, cgroup.quota_period_usec())
            setting.original_quota = original.value
        return setting

    def write(
        self, kind: SettingKind, values: Mapping[CgroupHandle, int | Bandwidth]
    ) -> list[CgroupHandle]:
        """Returns the cgroups that were written. Raises `Failure` if D-Bus has failed."""
        originals, found = {}, {}
        for handle, value in values.items():
            with self._reporting_errors(handle.path):
                found[handle] = self._saved(handle, kind), read_setting(handle.cgroup, kind)
                originals[handle] = self._before_writing(handle, kind, value, *found[handle])
        try:
            self._store.add(list(originals.values()))
        except OSError as error:  # Cgroups whose originals are already saved are still written.
            for handle in [each for each in originals if not self._saved(each, kind)]:
                del originals[handle]
                self._on_error(handle.path, Failure(f"its {kind} can't be saved first ({error})"))
            self._store.update_unsaved(list(originals.values()))
        written = []
        for handle, (saved, before) in found.items():
            if not (original := originals.get(handle)):
                continue
            with self._reporting_errors(handle.path):
                # Saving and the other writes take time, in which somebody may have changed it.
                if (now := read_setting(handle.cgroup, kind)) != before:
                    original = self._before_writing(handle, kind, values[handle], saved, now)
                    self._store.add([original])
                self._set(original, handle.cgroup, original.written[-1])
                written.append(handle)
        return written

    def restore(
        self, originals: Iterable[OriginalSetting], *, forget: bool = True
    ) -> list[OriginalSetting]:
        """Returns the originals that were restored. The others stay saved, for another try."""
        restored = []
        bus_error: Failure | None = None
        # Parents go first, as v1 refuses a quota above a parent's.
        for saved in sorted(originals, key=lambda each: each.path.count("/")):
            each = with_direct_write(saved)
            try:
                if bus_error is None and saved.unit:
                    self._restore_unit(each := self._changes.with_units_changes(saved, saved.unit))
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

    def _before_writing(
        self,
        handle: CgroupHandle,
        kind: SettingKind,
        value: float | Bandwidth,
        saved: OriginalSetting | None,
        now: float | None,
    ) -> OriginalSetting:
        """The cgroup's present original, with the value to write as the last of `written`."""
        original = self._changes.with_changes(saved) if saved else self._read_original(handle, kind)
        if saved and saved.inode != handle.inode:  # What was written directly went with the cgroup.
            in_kernel = original.in_kernel(original.unit_value)
            original = replace(original, inode=handle.inode, value=in_kernel)
        if isinstance(value, Bandwidth):
            period_usec = original.period_usec or handle.cgroup.quota_period_usec()
            if original.value and original.value <= value.cpus:  # An owner's is never raised.
                value = Bandwidth(original.value, period_usec)
            value = value.beneath(tightest_quota(handle.cgroup.parent())[0])
            original = replace(
                original, period_usec=period_usec, written_period_usec=value.period_usec
            )
            value = value.cpus
        is_ours = saved and (saved.is_ours(now) or not saved.written)
        return replace(original, written=(now, value) if now and is_ours else (value,))

    def _read_original(self, handle: CgroupHandle, kind: SettingKind) -> OriginalSetting:
        cgroup, value = handle.cgroup, read_setting(handle.cgroup, kind)
        found = handle.path, kind, cgroup.version, cgroup.cpu, handle.inode, value
        if unit := handle.unit:
            with contextlib.suppress(NoSuchUnit):
                known = self._systemd.get(unit, kind), self._systemd.has_drop_in(unit, kind)
                return OriginalSetting(*found, unit, *known, self._systemd.configured(unit, kind))
        return OriginalSetting(*found)

    def _set(self, saved: OriginalSetting, cgroup: Cgroup, value: float) -> None:
        if saved.written_period_usec:
            if saved.unit:
                self._set_unit(saved, saved.unit, whole_percent(value) * 10_000)
            cgroup.set_quota(value, saved.written_period_usec)
        elif saved.unit:
            self._set_unit(saved, saved.unit, round(value))
        else:
            cgroup.set_weight(round(value))

    def _set_unit(self, saved: OriginalSetting, unit: str, unit_value: int) -> None:
        """Sets a unit's property, then repairs the other CPU file, which systemd rewrites too."""
        others = []
        for kind in (each for each in _CPU_KINDS if each != saved.kind):
            with contextlib.suppress(OSError):
                if value := read_setting(saved.cgroup, kind):
                    before = replace(saved, kind=kind, value=value, unit=None)
                    others.append(replace(before, period_usec=saved.cgroup.quota_period_usec()))
        self._systemd.set(unit, saved.kind, unit_value)
        for each in others:
            with contextlib.suppress(OSError):
                self._restore_file(each)

    def _restore_unit(self, saved: OriginalSetting) -> None:
        if saved.unit and (saved.cgroup_exists() or self._survives_restart(saved)):
            try:
                self._set_unit(saved, saved.unit, saved.unit_value)
            except SystemdRefused:
                if Path(saved.folder).exists():
                    raise
            finally:
                if not saved.had_drop_in:
                    self._systemd.remove_drop_in(saved.unit, saved.kind)

    def _restore_file(self, saved: OriginalSetting) -> None:
        """Writes the cgroup's file, even for a unit, as a runtime may have bypassed systemd."""
        cgroup = saved.cgroup
        if not (saved.cgroup_exists() and cgroup.has_weight()):
            return
        if saved.kind == "weight":
            if not cgroup.is_idle_class():  # The kernel has dropped our weight, and takes none.
                cgroup.set_weight(round(saved.value or cgroup.default_weight))
            return
        period_usec = saved.period_usec or cgroup.quota_period_usec()
        # systemd has given a unit the period that it is now configured with.
        has_period = saved.unit or period_usec == cgroup.quota_period_usec()
        if cgroup.quota() != saved.value or not has_period:
            cgroup.set_quota(saved.value, period_usec)

    @contextlib.contextmanager
    def _reporting_errors(self, path: str) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, NoSuchUnit):  # The cgroup has just gone.
            pass
        except (OSError, SystemdRefused) as error:
            self._on_error(path, error)


def restore_all(
    state: Path, on_error: OnCgroupError, writer: type[SettingsWriter] = SettingsWriter
) -> list[str]:
    """Restores every original that a writer has saved. Returns the restored cgroups' paths."""
    store = OriginalSettings(state, writer.file_name)
    with ReleaseMarker(state).write_lock() as has_lock, contextlib.closing(Systemd()) as systemd:
        try:
            store.refresh()
        except BadInput as error:
            on_error("the originals are lost until a reboot", error)
        except Failure as error:
            on_error("the originals can't be read", error)
        if store.has_lost_entries():
            remedy = "reboot, or set those cgroups by hand and delete this file"
            on_error(str(store.damaged_path), Failure(f"some originals were lost; {remedy}"))
        # An agent that is stuck will finish its writes, and then needs the originals itself.
        originals = list(store.originals.values())
        restored = writer(store, systemd, on_error).restore(originals, forget=has_lock)
    return sorted({each.path for each in restored})
