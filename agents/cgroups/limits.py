"""Finds the limits that a process would escape if it moved from one cgroup to another.

A cgroup's limits bind everything beneath it. So a move keeps those of the cgroups that enclose both
places, and on v1 those of every hierarchy that it doesn't touch.
"""

import ctypes
import errno
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path

from rackbank.agents.cgroups.cgroup import UNLIMITED_MIN, read

PROCESSES_FILE = "pids.max"
QUOTA_FILES = "cpu.max", "cpu.cfs_quota_us"

_LIMIT_FILES = re.compile(
    r".*\.(max|high|limit_in_bytes)|cpu\.cfs_quota_us|blkio\.throttle\..*_device"
)
_NUMBER = re.compile(r"(?:^|[ =])([0-9]+)(?:\.[0-9]+)?(?= |$)", re.M)
_UNRESTRICTED = {
    "cgroup.freeze": "0",
    "cpu.idle": "0",
    "devices.list": "a *:* rwm",
    "freezer.state": "THAWED",
}
_CPUSET_FILES = re.compile(r"cpuset\.((cpus|mems)\.effective|effective_(cpus|mems))")

_DEFAULT_PROCESSES_MIN = 4096
_DEFAULT_PROCESSES_PART_MIN = 0.1
"""systemd's defaults for `TasksMax` are 4,915, or at least 15% of what the kernel allows."""

_BPF_SYSCALLS = {"x86_64": 321, "aarch64": 280, "riscv64": 280, "ppc64le": 361, "s390x": 351}
_BPF_PROG_QUERY = 16
_BPF_CGROUP_HOOKS = (
    0,
    1,
    2,
    3,
    6,
    *range(8, 16),
    *range(18, 23),
    *range(29, 33),
    34,
    43,
    *range(49, 54),
)
"""The values of `enum bpf_attach_type` that belong to cgroups. See <linux/bpf.h>."""
_BPF_CAPABILITIES = 1 << 21 | 1 << 39
"""CAP_SYS_ADMIN and CAP_BPF. They count only in the host's user namespace, which maps all ids."""
_ALL_UIDS = str(2**32 - 1)


def folders_left(origin: str, destination: str) -> list[Path]:
    """The cgroups of one hierarchy that enclose `origin` but not `destination`, innermost first."""
    enclosing = Path(origin), *Path(origin).parents
    return [folder for folder in enclosing if not Path(destination).is_relative_to(folder)]


def limits_of(folder: Path) -> Iterator[tuple[str, str]]:
    """The name and the content of each file by which a cgroup restricts its processes."""
    for name in sorted(each.name for each in folder.iterdir()):
        if _LIMIT_FILES.fullmatch(name):
            text = _content(folder / name)
            numbers = _NUMBER.findall(text.split()[0] if name == "cpu.max" else text)
            is_limit = any(int(each) < UNLIMITED_MIN for each in numbers)
        elif name in _UNRESTRICTED:
            is_limit = (text := _content(folder / name)) != _UNRESTRICTED[name]
        elif _CPUSET_FILES.fullmatch(name):
            is_limit = (text := _content(folder / name)) != _content(folder.parent / name)
        else:
            continue
        if is_limit:
            yield name, " ".join(text.split())


def is_default_process_limit(limit: int) -> bool:
    """Whether a limit is as loose as those that systemd gives every unit, against fork bombs."""
    most = min(int(read(f"/proc/sys/kernel/{name}")) for name in ("pid_max", "threads-max"))
    return limit >= min(_DEFAULT_PROCESSES_MIN, _DEFAULT_PROCESSES_PART_MIN * most)


def has_bpf_programs(folder: Path) -> bool | None:
    """Whether programs filter a v2 cgroup's devices or network. None if the kernel won't say."""
    if (syscall := _BPF_SYSCALLS.get(platform.machine())) is None:
        return None
    libc, descriptor = ctypes.CDLL(None, use_errno=True), os.open(folder, os.O_RDONLY)
    try:
        for hook in _BPF_CGROUP_HOOKS:
            query = (ctypes.c_uint32 * 16)(descriptor, hook)  # The kernel puts a count in word 6.
            if libc.syscall(syscall, _BPF_PROG_QUERY, query, ctypes.sizeof(query)) == 0:
                if query[6]:
                    return True
            elif ctypes.get_errno() not in (errno.EINVAL, errno.ENOSYS):  # It lacks the hook.
                return None
    finally:
        os.close(descriptor)
    return False


def may_attach_bpf_programs(process: Path = Path("/proc/1")) -> bool:
    """Whether a process, by default systemd, has the right to. In most containers it hasn't."""
    try:
        uid_map, status = _content(process / "uid_map"), _content(process / "status")
    except OSError:
        return True
    capabilities = int(status.partition("\nCapBnd:")[2].split()[0], 16)
    return uid_map.split()[2:] == [_ALL_UIDS] and bool(capabilities & _BPF_CAPABILITIES)


def _content(file: Path) -> str:
    return read(str(file)).strip()
