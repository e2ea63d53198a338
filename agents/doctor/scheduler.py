"""Finds out whether the kernel's CPU scheduler follows weights, by racing two cgroups briefly."""

import contextlib
import os
import subprocess
import time
from collections.abc import Iterator

from rackbank.agents.cgroups.cgroup import Cgroup, read

SCHED_EXT = "/sys/kernel/sched_ext"
WEIGHT_RATIO = 9
RATIO_MIN = 2.0
"""The heavier cgroup must get this many times the lighter's CPU time."""
RACE_CPU_S = 0.15
"""Enough for fifteen of the longest ticks."""
RACE_TIMEOUT_S = 3.0
_SPIN = "ulimit -t 5; read go || exit; while :; do :; done"
"""The limit ends a process that outlives the doctor."""


class NoWeights(Exception):
    """The kernel was built without group scheduling, so cgroups have no weights."""


def bpf_scheduler() -> str | None:
    """The name of the sched_ext scheduler that is loaded, if there is one."""
    with contextlib.suppress(OSError):
        if read(f"{SCHED_EXT}/state").strip() == "enabled":
            return read(f"{SCHED_EXT}/root/ops").strip()
    return None


def follows_weights(near: Cgroup) -> bool | None:
    """Whether weights decide who runs. None if that can't be tried at `near` or above it."""
    if (parent := _parent_with_weights(near)) is None:
        return None
    try:
        # A pause of the whole CPU can spoil one race, but it can't win one.
        return _race(parent) or _race(parent)
    except OSError:
        return None


def _parent_with_weights(cgroup: Cgroup) -> Cgroup | None:
    """Enabling the cpu controller would change how the machine schedules, so none is enabled."""
    while cgroup.exists():
        if cgroup.version == 1 or "cpu" in read(f"{cgroup.cpu}/cgroup.subtree_control").split():
            return cgroup
        cgroup = cgroup.parent()
    return None


def _race(parent: Cgroup) -> bool | None:
    cpu = max(os.sched_getaffinity(0))
    with contextlib.ExitStack() as cleanup:
        top = cleanup.enter_context(_created(parent.child(f"rackbank-doctor-{os.getpid()}")))
        top.enable_subtree_cpu()
        light, heavy = (cleanup.enter_context(_created(top.child(n))) for n in ("light", "heavy"))
        if not heavy.has_weight():
            raise NoWeights
        heavy.set_weight(WEIGHT_RATIO * heavy.default_weight)
        spinners = []
        for cgroup in (light, heavy):
            command = ["/bin/sh", "-c", _SPIN]
            spinner = cleanup.enter_context(subprocess.Popen(command, 0, stdin=subprocess.PIPE))
            cleanup.callback(spinner.kill)
            cgroup.add(spinner.pid)
            os.sched_setaffinity(spinner.pid, {cpu})
            spinners.append(spinner.stdin)
        for pipe in filter(None, spinners):
            pipe.write(b"\n")
        light_s, heavy_s = light.usage_s(), heavy.usage_s()
        deadline = time.monotonic() + RACE_TIMEOUT_S
        while time.monotonic() < deadline:
            time.sleep(0.02)
            light_used_s, heavy_used_s = light.usage_s() - light_s, heavy.usage_s() - heavy_s
            if light_used_s + heavy_used_s >= RACE_CPU_S:
                return heavy_used_s > RATIO_MIN * light_used_s
    return None  # The machine is too busy to tell.


@contextlib.contextmanager
def _created(cgroup: Cgroup) -> Iterator[Cgroup]:
    try:
        cgroup.create()
        yield cgroup
    finally:
        cgroup.remove()
