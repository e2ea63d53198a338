"""Writes cgroups' memory limits, and restores the originals, in the same way as weights.

Here a `CgroupHandle`'s cgroup is the one in the hierarchy that has the memory controller. Swap is
limited too, or a process that outgrew its limit would crawl, and fill the machine's swap.
"""

import contextlib
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from rackbank.agents.adoption.originals import OriginalSetting
from rackbank.agents.adoption.scanner import CgroupHandle
from rackbank.agents.adoption.settings import MEMORY_ORIGINALS, SettingsWriter
from rackbank.agents.adoption.systemd import SettingKind
from rackbank.agents.cgroups.cgroup import Cgroup
from rackbank.agents.cgroups.memory import LimitKind, has_limit_file, read_limit, write_limit

OWN_PREFIX = "own:"
"""With a class's name, this stands for the path of the work that rackbank has started in it."""


class MemoryWriter(SettingsWriter):
    """Sets and restores limits on memory and swap, directly or through systemd."""

    file_name = MEMORY_ORIGINALS

    def limits_of(self, handle: CgroupHandle) -> tuple[int | None, int | None]:
        """The limit that rackbank has in force on a cgroup, and the cgroup's original limit."""
        now = _read(handle.cgroup, "memory")
        if not (saved := self._saved(handle, "memory")):
            return None, now
        if (original := self._changes.with_changes(saved)) != saved:
            with contextlib.suppress(OSError):  # It is worked out again when it is needed.
                self._store.add([original])
        is_ours = now is not None and original.is_ours(now) and self._has_swap_for(handle, now)
        return now if is_ours else None, None if original.value is None else int(original.value)

    def write_limits(self, sizes: Mapping[CgroupHandle, int]) -> list[CgroupHandle]:
        """Returns the cgroups that were written. Raises `Failure` if D-Bus has failed."""
        # v1 refuses a limit on memory that is above the one on memory and swap.
        rising = {
            handle: size
            for handle, size in sizes.items()
            if handle.cgroup.version == 1 and size > (_read(handle.cgroup, "swap") or size)
        }
        self._write_swap(rising)
        written = self.write("memory", sizes)
        self._write_swap({handle: sizes[handle] for handle in written})
        return written

    def restore(
        self, originals: Iterable[OriginalSetting], *, forget: bool = True
    ) -> list[OriginalSetting]:
        swap_first = sorted(originals, key=lambda each: each.kind != "swap")
        restored = super().restore(swap_first, forget=forget)
        for each in restored:
            if each.version == 1 and each.path.startswith(OWN_PREFIX):
                with contextlib.suppress(OSError):  # Work still runs in it.
                    Path(each.folder).rmdir()
        return restored

    def restore_all_but(self, kept: Collection[str]) -> None:
        self.restore([each for each in self._store.originals.values() if each.path not in kept])

    def _has_swap_for(self, handle: CgroupHandle, size: int) -> bool:
        cgroup = handle.cgroup
        is_accounted = has_limit_file(cgroup.version, cgroup.cpu, "swap")
        return not is_accounted or _read(cgroup, "swap") == _swap_limit(cgroup, size)

    def _write_swap(self, sizes: Mapping[CgroupHandle, int]) -> None:
        due = [handle for handle, size in sizes.items() if not self._has_swap_for(handle, size)]
        self.write("swap", {handle: _swap_limit(handle.cgroup, sizes[handle]) for handle in due})

    def _set(self, saved: OriginalSetting, cgroup: Cgroup, value: float) -> None:
        if saved.unit:
            self._set_unit(saved, saved.unit, int(value))
        else:
            write_limit(cgroup.version, cgroup.cpu, _limit_kind(saved.kind), value)

    def _restore_file(self, saved: OriginalSetting) -> None:
        if saved.kind in ("weight", "quota"):
            super()._restore_file(saved)
        elif saved.cgroup_exists() and _read(saved.cgroup, saved.kind) != saved.value:
            write_limit(saved.version, saved.folder, _limit_kind(saved.kind), saved.value)


def _swap_limit(cgroup: Cgroup, size: int) -> int:
    return size if cgroup.version == 1 else 0


def _limit_kind(kind: SettingKind) -> LimitKind:
    return "swap" if kind == "swap" else "memory"


def _read(cgroup: Cgroup, kind: SettingKind) -> int | None:
    return read_limit(cgroup.version, cgroup.cpu, _limit_kind(kind))
