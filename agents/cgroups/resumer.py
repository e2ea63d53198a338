"""A small shell that continues the processes that a `SignalEnforcer` has stopped, if it is killed.

The shell reads lists of pids from a pipe, and acts on the last list when the pipe closes. It waits
for no restart, since a stopped process gets no CPU at all.
"""

import contextlib
import subprocess
from collections.abc import Iterable
from subprocess import DEVNULL, PIPE

_SCRIPT = 'trap "" TERM INT HUP; while read -r line; do pids=$line; done; kill -CONT $pids'


class Resumer:
    """The agent's side of the shell, which runs only while there are processes to continue."""

    def __init__(self) -> None:
        self._shell: subprocess.Popen[bytes] | None = None
        self._pids: set[int] = set()

    def watch(self, pids: Iterable[int]) -> None:
        """Replaces the list. Call it before a process that is new to the list may be stopped."""
        if self._shell and self._shell.poll() is not None:
            self.close()
        if (wanted := set(pids)) == self._pids:
            return
        with contextlib.suppress(OSError):  # The next call tries again.
            shell = self._shell = self._shell or _start_shell()
            assert shell.stdin
            shell.stdin.write(" ".join(map(str, wanted)).encode() + b"\n")
            shell.stdin.flush()
            self._pids = wanted
        if not wanted:
            self.close()

    def close(self) -> None:
        if self._shell:
            self._shell.communicate()
        self._shell, self._pids = None, set()


def _start_shell() -> subprocess.Popen[bytes]:
    command = ["/bin/sh", "-c", _SCRIPT, "rackbank-resumer"]
    return subprocess.Popen(
        command, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, cwd="/", start_new_session=True
    )
