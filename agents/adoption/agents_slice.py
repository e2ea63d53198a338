"""The weight of `rackbank.slice`, in which the shipped units run.

Agents use little CPU, but must get it at once on a saturated machine. Any weight turns on the cpu
controller, so the slice has one only while the node enforces.
"""

import contextlib
from collections.abc import Callable
from pathlib import Path

import trio

from rackbank.agents.adoption.systemd import UNSET, Systemd
from rackbank.agents.logs import log
from rackbank.agents.polling import Poller
from rackbank.common.errors import Failure

SLICE = "rackbank.slice"
_WEIGHT = 10_000
_RETRY_S = 10.0


def set_slice_weight(systemd: Systemd, *, is_enforcing: bool) -> None:
    """Sets or removes the slice's weight. One that the administrator has set is left alone."""
    if is_enforcing:
        if systemd.get(SLICE, "weight") == UNSET:
            systemd.set(SLICE, "weight", _WEIGHT)
    elif systemd.drop_in_value(SLICE, "weight") == _WEIGHT:
        systemd.set(SLICE, "weight", systemd.configured(SLICE, "weight"))
        systemd.remove_drop_in(SLICE, "weight")


def runs_in_slice() -> bool:
    with contextlib.suppress(OSError):
        return f":/{SLICE}/" in Path("/proc/self/cgroup").read_text()
    return False


async def keep_slice_weight(is_enforcing: Callable[[], bool], poller: Poller) -> None:
    """Sets the weight whenever the node starts or stops enforcing."""

    def apply(wanted: bool) -> None:
        with contextlib.closing(Systemd()) as systemd:
            set_slice_weight(systemd, is_enforcing=wanted)

    applied = None

    def is_outdated() -> bool:
        return is_enforcing() != applied

    while True:
        await poller.wait_for(is_outdated)
        try:
            wanted = is_enforcing()
            await trio.to_thread.run_sync(apply, wanted, abandon_on_cancel=True)
            applied = wanted
        except Failure as error:
            log.warning("enforcing_failed", cgroup=SLICE, reason=str(error))
            await trio.sleep(_RETRY_S)
