"""A tether: the process that stays in a login or unit in place of work that `exec` moved out.

It lives as long as the work does, passes on the signals that the unit's processes are sent, and
thaws the work with the unit. `agents/cgroups/tethers.py` has the agent's side. The agent runs this
file by its path, and writes the folders of the work's cgroup to its input, the v2 folder last.
"""

import os
import select
import signal
import sys
from contextlib import suppress

_FORWARDED = "HUP", "INT", "QUIT", "ABRT", "USR1", "USR2", "TERM", "CONT"
_RECHECK_MS = 2000
"""The kernel sends no event if a cgroup is removed just after it empties."""


def main() -> None:
    if not (folders := sys.stdin.read().splitlines()):
        return

    def forward(number: int, _frame: object) -> None:
        # If this may not signal them it ends, and the agent kills them.
        with open(f"{folders[-1]}/cgroup.procs") as processes:  # noqa: PTH123  # pathlib is large.
            for pid in filter(None, map(int, processes)):
                with suppress(ProcessLookupError):
                    os.kill(pid, number)

    for name in _FORWARDED:
        signal.signal(signal.Signals[f"SIG{name}"], forward)
    with suppress(OSError):
        events, changes = os.open(f"{folders[-1]}/cgroup.events", os.O_RDONLY), select.poll()
        changes.register(events, select.POLLPRI)
        while b"populated 1" in (state := os.pread(events, 4096, 0)):
            if b"frozen 1" in state:  # This process runs, so its unit has been thawed.
                with suppress(OSError), open(f"{folders[-1]}/cgroup.freeze", "w") as freeze:  # noqa: PTH123
                    freeze.write("0")
            changes.poll(_RECHECK_MS)
        for folder in folders:
            os.rmdir(folder)  # noqa: PTH106


if __name__ == "__main__":
    main()
