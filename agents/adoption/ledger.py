"""What each weight and quota was before rackbank first wrote it, kept in the state folder."""

import contextlib
import time
from dataclasses import dataclass
from pathlib import Path

from rackbank.agents import stored
from rackbank.agents.adoption.systemd import Knob
from rackbank.agents.work.cgroup import Cgroup, read
from rackbank.common.serialization import as_dict

ORIGINALS = "originals.json"


@dataclass(frozen=True)
class Original:
    path: str
    knob: Knob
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

    def is_still_there(self) -> bool:
        with contextlib.suppress(OSError):
            return Path(self.folder).stat().st_ino == self.inode
        return False


@dataclass(frozen=True)
class _File:
    boot_id: str
    originals: tuple[Original, ...]


class Ledger:
    """Both the agent and `release` write it, each in its turn."""

    def __init__(self, state: Path) -> None:
        self.path = state / ORIGINALS
        self.damaged_path = self.path.with_suffix(".damaged")
        self.originals: dict[tuple[str, Knob], Original] = {}
        self._seen: tuple[int, int] | None = None

    def refresh(self) -> bool:
        """Whether another process has changed it."""
        if (stamp := self._stamp()) == self._seen:
            return False
        file = stored.load(self.path, _File) if stamp else _File("", ())
        # A reboot has put everything back.
        kept = file.originals if file.boot_id == _boot_id() else ()
        self.originals, self._seen = {(each.path, each.knob): each for each in kept}, stamp
        return True

    def mend(self) -> None:
        """Sets a damaged file aside, and writes again what this process remembers."""
        if self.path.exists():
            stored.set_aside(self.path)
        if self.originals:
            self._save(self.originals)
            self.damaged_path.unlink(missing_ok=True)
        self._seen = self._stamp()

    def has_lost_some(self) -> bool:
        """Since the last boot."""
        booted_at = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
        return self.damaged_path.exists() and self.damaged_path.stat().st_ctime > booted_at

    def add(self, originals: list[Original]) -> None:
        """They count as saved only once they are on disk."""
        if originals:
            self._save(self.originals | {(each.path, each.knob): each for each in originals})

    def remove(self, originals: list[Original]) -> None:
        for each in originals:
            del self.originals[each.path, each.knob]
        if originals:
            with contextlib.suppress(OSError):  # Putting them back a second time does no harm.
                self._save(self.originals)

    def _save(self, originals: dict[tuple[str, Knob], Original]) -> None:
        if originals:
            stored.save(self.path, as_dict(_File(_boot_id(), tuple(originals.values()))))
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
