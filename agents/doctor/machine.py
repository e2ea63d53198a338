"""Checks of what a node needs from the kernel and from systemd."""

import contextlib
import os
from pathlib import Path

from rackbank.agents.adoption.systemd import Systemd
from rackbank.agents.doctor.findings import Finding, failed, ok, warning
from rackbank.agents.doctor.subject import Subject
from rackbank.agents.work.home import foresee_parent, has_systemd
from rackbank.agents.work.mounts import find_cgroup

_SCHEDSTAT = Path("/proc/self/schedstat")


def cgroups(subject: Subject) -> Finding:
    for flag, path in (("--cgroup", subject.cgroup), ("--adopt-under", subject.adopt_under)):
        if path and not find_cgroup(path=path).exists():
            return failed(f"there is no cgroup {path}", f"make it, or name another with {flag}")
    return ok(f"version {find_cgroup().version}")


def delegation(subject: Subject) -> Finding | None:
    if subject.greeting:  # It would have refused to start, and may have other rights than we do.
        return None
    return ok(f"the agent may make cgroups with weights beneath {foresee_parent(subject.cgroup)}")


def pressure(subject: Subject) -> Finding:
    cgroup = find_cgroup(path=subject.cgroup)
    if cgroup.waiting_s() is not None:
        return ok("the kernel counts each cgroup's waiting time")
    if not (cgroup.unified or os.access(cgroup.cpu, os.W_OK)):
        return warning(
            "this user can't write cgroups, so can't count their waiting time", "run it as root"
        )
    remedy = "boot with psi=1" + ("" if cgroup.unified else " systemd.unified_cgroup_hierarchy=1")
    if not _SCHEDSTAT.exists():
        return failed("the kernel counts no waiting time, so no class will seem needy", remedy)
    return warning("cpu.pressure is missing, so waiting time is sampled, which is coarser", remedy)


def systemd(subject: Subject) -> Finding | None:
    """Only on version 2 are weights set through it."""
    if not (subject.adopts and has_systemd() and find_cgroup().version == 2):
        return None
    with contextlib.closing(Systemd()) as bus:
        bus.check()
    return ok("it answers on the system bus")
