"""Reads and writes the CPU files of cgroups, on v1 and v2, and finds a process's cgroup.

No other module knows the names or units of those files. See the kernel's `admin-guide/cgroup-v2`,
`scheduler/sched-bwc` and `accounting/psi`.
"""

import contextlib
import functools
import glob
import itertools
import math
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Self

from rackbank.banking.bandwidth import DEFAULT_PERIOD_USEC, RUNTIME_USEC_MIN
from rackbank.common.errors import Failure

EXEC_CGROUP = "exec"
UNLIMITED_MIN = 2**62
"""Some files, such as v1's memory limits, show at least this for no limit."""
_OCCUPIED_MAX = 64
"""The most cgroups whose threads `Cgroup.thread_ids` returns."""
_DEPTH_MAX = 32
"""How far beneath a cgroup its threads are looked for. Users can nest cgroups in their logins."""

_UNIFIED = ""
"""How `/proc/PID/cgroup` names the v2 hierarchy's controllers."""
_SELF = Path("/proc/self")
_PROCS = "cgroup.procs"


def read(path: str) -> str:
    # Plain descriptors, as pathlib would double the cost of an idle agent's measuring.
    descriptor = os.open(path, os.O_RDONLY)
    try:
        data = b""
        while more := os.read(descriptor, 65536):
            data += more
        return data.decode()
    finally:
        os.close(descriptor)


def write(path: str, value: object) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_TRUNC)
    try:
        os.write(descriptor, str(value).encode())
    finally:
        os.close(descriptor)


def subfolders(folder: str) -> list[os.DirEntry[str]]:
    if os.stat(folder).st_nlink == 2:  # noqa: PTH116  # Far cheaper than listing its files.
        return []
    with os.scandir(folder) as entries:
        return [entry for entry in entries if entry.is_dir(follow_symlinks=False)]


def _walk(folder: str, depth: int = 0) -> Iterator[str]:
    yield folder
    with contextlib.suppress(OSError):  # It has gone, or its path is too long.
        for entry in subfolders(folder) if depth < _DEPTH_MAX else ():
            yield from _walk(entry.path, depth + 1)


@dataclass(frozen=True)
class Cgroup:
    """One cgroup, as its folders for the cpu controller, CPU accounting and pressure.

    On v2 the three folders are the same. On v1 they may lie in three hierarchies.
    """

    version: int
    cpu: str
    accounting: str
    unified: str | None
    """The v2 folder, with `cpu.pressure`. A hybrid system has it beside its v1 controllers."""

    @property
    def folders(self) -> list[Path]:
        return [Path(f) for f in dict.fromkeys((self.cpu, self.accounting, self.unified)) if f]

    @property
    def weight_range(self) -> tuple[int, int]:
        return (1, 10_000) if self.version == 2 else (2, 262_144)

    @property
    def default_weight(self) -> int:
        return 100 if self.version == 2 else 1024

    def child(self, name: str) -> Self:
        return self._map(lambda folder: f"{folder}/{name}")

    def parent(self) -> Self:
        return self._map(lambda folder: folder.rpartition("/")[0] or "/")

    def _map(self, change: Callable[[str], str]) -> Self:
        unified = self.unified and change(self.unified)
        return type(self)(self.version, change(self.cpu), change(self.accounting), unified)

    def exists(self) -> bool:
        return Path(self.cpu, "cgroup.procs").exists()

    def children(self) -> list[str]:
        entries = (entry for f in self.folders if f.exists() for entry in f.iterdir())
        return sorted({entry.name for entry in entries if entry.is_dir()})

    def create(self) -> None:
        for folder in self.folders:
            folder.mkdir(exist_ok=True)

    def remove(self) -> bool:
        """Returns whether the cgroup is gone. The kernel refuses while it isn't empty."""
        try:
            for folder in self.folders:
                with contextlib.suppress(FileNotFoundError):
                    folder.rmdir()
        except OSError:
            return False
        return True

    def remove_class(self) -> bool:
        """Like `remove`, for a class's cgroup, which may have an `exec` child."""
        if self.children() == [EXEC_CGROUP]:
            self.child(EXEC_CGROUP).remove()
        return self.remove()

    def exec_cgroup(self) -> Self:
        """Where `exec` puts a class's processes.

        On v2, a class's cgroup can't hold processes once it has enabled the memory controller for
        leases. It then has a child for them.
        """
        return child if (child := self.child(EXEC_CGROUP)).exists() else self

    def add(self, pid: int) -> None:
        for folder in self.folders:
            write(f"{folder}/cgroup.procs", pid)

    def pids(self) -> set[int]:
        folders = [folder for folder in self.folders if folder.exists()]
        # A process in another pid namespace is listed as 0.
        return {int(pid) for f in folders for pid in read(f"{f}/cgroup.procs").split()} - {0}

    def thread_ids(self) -> list[int]:
        """The threads in this cgroup, and in the first few beneath it that have any."""
        occupied = filter(None, (tids for _, tids in self.threads_by_cgroup()))
        return [tid for tids in itertools.islice(occupied, _OCCUPIED_MAX) for tid in tids]

    def all_thread_ids(self) -> list[int]:
        """The threads in this cgroup and beneath it, of which there are none once it has gone."""
        try:
            return [tid for _, tids in self.threads_by_cgroup() for tid in tids]
        except OSError:
            return []

    def threads_by_cgroup(self) -> Iterator[tuple[str, list[int]]]:
        """The folder and the threads of this cgroup, and then of each that lies beneath it."""
        name = "cgroup.threads" if self.version == 2 else "tasks"
        for folder in _walk(self.cpu):
            try:
                listed = read(f"{folder}/{name}").split()
            except OSError:
                if folder == self.cpu:
                    raise
            else:
                yield folder, [int(tid) for tid in listed if tid != "0"]

    def has_cpu_controller(self) -> bool:
        return self.version == 1 or "cpu" in read(f"{self.cpu}/cgroup.controllers").split()

    def may_hold_processes_and_children(self) -> bool:
        """On v2 only the real root may, and it is the only cgroup without a `cgroup.type`."""
        return self.version == 1 or not Path(self.cpu, "cgroup.type").exists()

    def enable_subtree_cpu(self) -> None:
        path = f"{self.cpu}/cgroup.subtree_control"
        if self.version == 2 and "cpu" not in read(path).split():
            write(path, "+cpu")

    def disable_subtree_cpu(self) -> None:
        """For v2 only. The cgroup's children lose their weights and quotas."""
        write(f"{self.cpu}/cgroup.subtree_control", "-cpu")

    @property
    def usage_file(self) -> str:
        """The file whose first line changes whenever `usage_s` does."""
        return f"{self.cpu}/cpu.stat" if self.version == 2 else f"{self.accounting}/cpuacct.usage"

    @property
    def pressure_file(self) -> str | None:
        return self.unified and f"{self.unified}/cpu.pressure"

    def usage_s(self, read: Callable[[str], str] = read) -> float:
        text = read(self.usage_file)
        return _statistic(text, "usage_usec") / 1e6 if self.version == 2 else int(text) / 1e9

    def throttled_s(self) -> float:
        """The time for which the quota has stopped the cgroup, summed over CPUs."""
        text = read(f"{self.cpu}/cpu.stat")
        if self.version == 2:
            return _statistic(text, "throttled_usec") / 1e6
        return _statistic(text, "throttled_time") / 1e9

    def waiting_s(self, read: Callable[[str], str] = read) -> list[float]:
        """How long some task has waited for a CPU, and then how long all on a CPU have.

        The kernel averages both over the cgroup's busy CPUs. The second came with Linux 5.13, and
        there is neither without pressure accounting.
        """
        try:
            lines = read(path).splitlines() if (path := self.pressure_file) else []
        except OSError:  # Absent, or present and switched off.
            return []
        return [int(line.rpartition("total=")[2]) / 1e6 for line in lines]

    def weight(self) -> int:
        return int(read(self.weight_file))

    def has_weight(self) -> bool:
        """On v2 a cgroup's threads compete singly until its parent enables the cpu controller."""
        return os.access(self.weight_file, os.F_OK)

    def is_idle_class(self) -> bool:
        """Whether `cpu.idle` is set. Such a cgroup runs last, and refuses any weight."""
        try:
            return read(f"{self.cpu}/cpu.idle").strip() == "1"
        except FileNotFoundError:
            return False

    def set_weight(self, weight: int) -> None:
        write(self.weight_file, weight)

    def quota(self) -> float | None:
        """The quota in CPUs, if there is one."""
        try:
            if self.version == 2:
                quota, period = read(f"{self.cpu}/cpu.max").split()
                return None if quota == "max" else int(quota) / int(period)
            quota_usec = int(read(f"{self.cpu}/cpu.cfs_quota_us"))
            return None if quota_usec < 0 else quota_usec / self.quota_period_usec()
        except FileNotFoundError:  # The root, or a kernel without bandwidth control.
            return None

    def quota_period_usec(self) -> int:
        name = "cpu.max" if self.version == 2 else "cpu.cfs_period_us"
        return int(read(f"{self.cpu}/{name}").split()[-1])

    def set_quota(self, cpus: float | None, period_usec: int = DEFAULT_PERIOD_USEC) -> None:
        usec = None if cpus is None else max(round(cpus * period_usec), RUNTIME_USEC_MIN)
        if self.version == 2:
            write(f"{self.cpu}/cpu.max", f"{usec or 'max'} {period_usec}")
            return
        if self.quota_period_usec() != period_usec:
            # The old quota in the new period might exceed the parent's, which v1 refuses.
            write(f"{self.cpu}/cpu.cfs_quota_us", -1)
            write(f"{self.cpu}/cpu.cfs_period_us", period_usec)
        write(f"{self.cpu}/cpu.cfs_quota_us", usec or -1)

    @property
    def weight_file(self) -> str:
        return f"{self.cpu}/cpu.weight" if self.version == 2 else f"{self.cpu}/cpu.shares"


def _statistic(text: str, key: str) -> int:
    words = text.split()
    return int(words[words.index(key) + 1]) if key in words else 0


def find_cgroup(proc: Path = _SELF, path: str | None = None, pid: int | None = None) -> Cgroup:
    """The cgroup of the process at `proc`; or, among its mounts, that at `path` or of `pid`."""
    folders = find_folders(proc, path, pid)
    unified = folders.get(_UNIFIED)
    if "cpu" in folders and "cpuacct" in folders:
        usable = unified is not None and os.access(unified, os.W_OK)
        return Cgroup(1, folders["cpu"], folders["cpuacct"], unified if usable else None)
    if unified is not None and "cpu" not in folders:
        return Cgroup(2, unified, unified, unified)
    raise Failure("no cgroup hierarchy with the cpu controller is mounted; mount /sys/fs/cgroup")


def find_folders(
    proc: Path = _SELF, path: str | None = None, pid: int | None = None
) -> dict[str, str]:
    """Like `find_cgroup`, but returns the cgroup's folder for each controller."""
    try:
        listed = os.fsdecode(Path(f"/proc/{pid}" if pid else proc, "cgroup").read_bytes())
        memberships = [line.split(":", 2) for line in listed.split("\n") if line]
        mounts = _mounts((proc / "mountinfo").read_text(errors="replace"))
    except OSError:
        raise Failure("this system has no cgroups; an agent needs Linux") from None
    folders = {}
    for _, controllers, own_path in memberships:
        for controller in controllers.split(","):
            wanted = PurePosixPath(path or own_path)
            # In a container, a mount may show only a subtree.
            for root, mount_point in mounts.get(controller, ()):
                if _is_above_namespace(root):
                    found = path or _path_on_host(mount_point, root, own_path, pid or os.getpid())
                    if found:
                        folders[controller] = str(mount_point / found.lstrip("/"))
                elif wanted.is_relative_to(root) and ".." not in wanted.parts:
                    folders[controller] = str(mount_point / wanted.relative_to(root))
    return folders


def _is_above_namespace(root: str) -> bool:
    """Whether a mount is the host's, in a cgroup namespace. Its root then reads as /../.. or so."""
    return set(root.split("/")) == {"", ".."}


@functools.lru_cache(maxsize=64)
def _path_on_host(mount_point: PurePosixPath, root: str, seen: str, pid: int) -> str | None:
    """The host's path for a process's cgroup, of which a cgroup namespace hides the first parts."""
    parts = PurePosixPath(seen).parts[1:]
    hidden, rest = root.count("..") - parts.count(".."), [part for part in parts if part != ".."]
    for file in Path(mount_point).glob(
        "/".join([*["*"] * hidden, *map(glob.escape, rest), _PROCS])
    ):
        with contextlib.suppress(OSError):
            if str(pid) in read(str(file)).split():
                return "/" + "/".join(file.parent.relative_to(mount_point).parts)
    return None


def _mounts(mountinfo: str) -> dict[str, list[tuple[str, PurePosixPath]]]:
    """For each controller, the root and the mount point of each place where it is mounted."""
    mounts: dict[str, list[tuple[str, PurePosixPath]]] = {}
    for line in mountinfo.splitlines():
        mount, _, filesystem = line.partition(" - ")
        kind, *_, options = filesystem.split(" ")
        if kind in ("cgroup", "cgroup2"):
            root, mount_point = map(_unescape, mount.split(" ")[3:5])
            for controller in options.split(",") if kind == "cgroup" else [_UNIFIED]:
                mounts.setdefault(controller, []).append((root, PurePosixPath(mount_point)))
    return mounts


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), field)


def tightest_quota(cgroup: Cgroup) -> tuple[float, Cgroup | None]:
    """The smallest quota on this cgroup or above it, and the cgroup that has that quota."""
    tightest: tuple[float, Cgroup | None] = math.inf, None
    while cgroup.cpu != "/":  # The cgroup itself may be yet to be made.
        if (quota := cgroup.quota()) is not None and quota < tightest[0]:
            tightest = quota, cgroup
        cgroup = cgroup.parent()
    return tightest
