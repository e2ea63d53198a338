"""Writes a unit's quota on cgroup v1, which refuses one below that of any cgroup beneath it.

A greater quota beneath, such as a container's or a job's, is lowered to the unit's for as long as
the unit has one. That takes nothing from it, since the unit's quota bounds it anyway.
"""

import contextlib
from collections.abc import Collection, Mapping

from rackbank.agents.adoption.originals import OriginalSetting
from rackbank.agents.adoption.scanner import CGROUPS_MAX, CgroupHandle
from rackbank.agents.adoption.settings import SettingsWriter
from rackbank.agents.cgroups.cgroup import subfolders
from rackbank.banking.bandwidth import Bandwidth
from rackbank.policy.matching import cgroup_parent


def write_quotas(
    writer: SettingsWriter, quotas: Mapping[CgroupHandle, Bandwidth]
) -> list[CgroupHandle]:
    """Returns the units that were written."""
    nested = {each: quota for unit, quota in quotas.items() for each in _with_quotas_beneath(unit)}
    greater = {h: quota for h, quota in nested.items() if (h.cgroup.quota() or 0) > quota.cpus}
    if greater:
        writer.write("quota", dict(reversed(greater.items())))
    written = writer.write("quota", quotas)
    # What was lowered earlier rises with its unit, a level at a time.
    lowered = [h for h in nested if h not in greater and _is_lowered(writer, h)]
    for depth in sorted({each.path.count("/") for each in lowered}):
        writer.write("quota", {h: nested[h] for h in lowered if h.path.count("/") == depth})
    return written


def is_nested_quota(saved: OriginalSetting, capped: Collection[str]) -> bool:
    """Whether this is a quota that `write_quotas` lowered, beneath one of the `capped` units."""
    if saved.kind != "quota" or saved.version != 1 or saved.value is None:
        return False
    path = saved.path
    while (path := cgroup_parent(path)) != "/":
        if path in capped:
            return saved.cgroup_exists()
    return False


def _is_lowered(writer: SettingsWriter, handle: CgroupHandle) -> bool:
    with contextlib.suppress(OSError):
        return writer.setting_of(handle).quota is not None
    return False


def _with_quotas_beneath(unit: CgroupHandle) -> list[CgroupHandle]:
    """The cgroups beneath a v1 unit that have quotas. Parents come before their children."""
    found = [unit]
    for parent in found if unit.cgroup.version == 1 else ():
        with contextlib.suppress(OSError):
            for folder in subfolders(parent.cgroup.cpu)[: CGROUPS_MAX - len(found)]:
                path, cgroup = f"{parent.path}/{folder.name}", parent.cgroup.child(folder.name)
                found.append(CgroupHandle(path, folder.inode(), cgroup, None))
    return [each for each in found[1:] if each.path.isprintable() and each.cgroup.quota()]
