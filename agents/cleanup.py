"""The cleanup process: a small shell that outlives the agent, and undoes what the agent left.

Banking's weights and quotas suit only the load of the moment, and an agent that is killed can't
remove them. So an agent that writes any also starts this shell. It waits for the agent to end, then
for a grace in which a restart disturbs nothing, and then runs `rackbank release --plain`.

The two share only the `flock`s on two files in the state folder, which the kernel frees however a
process ends:

    cleanup.lock   held by the agent, or by the shell while it undoes; so they never both write
    cleanup.pid    held by the shell, which therefore serves one agent after another

As root under systemd the shell is a transient service, which nothing done to the agent's own unit
can reach. Elsewhere it is a child in a session of its own.

In a pod the child is also moved out of the container's cgroup, and so survives the container, whose
files it keeps mounted. It restores the originals, since the agent may have been uninstalled.
"""

import contextlib
import fcntl
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import trio

from rackbank.agents.adoption.settings import MEMORY_ORIGINALS, ORIGINALS, try_lock
from rackbank.agents.cgroups.home import has_systemd
from rackbank.agents.folders import folder_error
from rackbank.agents.logs import log
from rackbank.banking.weights import Controls
from rackbank.common.errors import Failure, RackbankError, listed
from rackbank.hierarchy.tree.children import LINGER_PERIODS

GRACE_S_MIN, GRACE_S_MAX = 5.0, 60.0
"""The grace lasts as long as the tree goes on counting the node's usage, within these bounds."""
CHECK_S = 5.0
"""How often the agent replaces a shell that something has killed."""
_TIMEOUT_S = 60.0
_START_TIMEOUT_S = 10.0
_POLL_S = 0.01
_LOCK, _PID, _LOG = "cleanup.lock", "cleanup.pid", "cleanup.log"

# SIGTERM comes from a service manager that will soon kill, so it cancels only the grace.
_SCRIPT = """
lock=$1 pid=$2 grace=$3; shift 3
[ -x "$1" ] && [ -e "$lock" ] || exit
trap grace=0 TERM INT HUP; trap "exit 0" USR1
exec 8>>"$lock" 9>>"$pid"
flock 9 || exit
echo $$ >"$pid"
until flock 8; flock -u 8; sleep "$grace"; flock -n 8; do sleep 0.1; done
trap "" TERM INT HUP
[ -e "$pid" ] && "$@" >/dev/null 9>&- && rm -f "$pid"
"""


class CleanupProcess:
    """The agent's side of the cleanup process. Create it before any weight or quota is read."""

    def __init__(
        self, state: Path, cluster: Path, period_s: float, *, in_pod: bool, limits_node: bool
    ) -> None:
        """Waits for a shell that is undoing an earlier agent's settings to finish.

        If the agent `limits_node`, as with `--cpus`, its work has a quota in every mode.
        """
        self._state, self._cluster = state.absolute(), cluster.absolute()
        self._in_pod, self._limits_node = in_pod, limits_node
        self._grace_s = min(max(GRACE_S_MIN, LINGER_PERIODS * period_s), GRACE_S_MAX)
        try:
            self._lock = os.open(state / _LOCK, os.O_RDWR | os.O_CREAT, 0o600)
        except OSError as error:
            raise folder_error(state, error, "--state") from None
        if not _wait_until(lambda: try_lock(self._lock), _TIMEOUT_S):
            raise Failure(f"{state / _LOCK} is held by a `release` that is stuck; end that first")
        self._is_enforcing = (state / _PID).exists()
        """Whether this agent, or an earlier one, has left weights or quotas in force."""
        self._limits_work = False
        """Whether any work is under the node's own quota."""
        self._changed = trio.Event()
        self._child: subprocess.Popen[bytes] | None = None
        self._is_supervised = "INVOCATION_ID" in os.environ or os.getpid() == 1
        """Whether the agent's children may be killed when it exits, as in a unit or a container."""

    def on_enforce(self, controls: Controls | None) -> None:
        """Notes whether there would be weights to undo if the agent ended now."""
        is_enforcing = bool(controls and controls.weights)
        if is_enforcing != self._is_enforcing:
            self._is_enforcing = is_enforcing
            self._changed.set()

    def on_work(self, has_work: bool) -> None:
        """Notes whether the agent's own cgroups have work, which the node's quota would hold."""
        if self._limits_node and has_work != self._limits_work:
            self._limits_work = has_work
            self._changed.set()

    async def run(self) -> None:
        """Keeps the shell running for as long as there is something to undo."""
        if self._is_outdated():
            await trio.to_thread.run_sync(self._dismiss)
        while True:
            self._changed = trio.Event()
            if (is_needed := self._is_needed()) != _is_running(self._state):
                await trio.to_thread.run_sync(self._start if is_needed else self._dismiss)
            with trio.move_on_after(CHECK_S if is_needed else math.inf):
                await self._changed.wait()

    def close(self) -> None:
        """Leaves the rest to the shell. If that might not survive, does its work at once."""
        is_exposed = self._is_supervised and (self._child is not None or not _may_use_systemd())
        if self._is_needed():
            if _is_running(self._state) and not (is_exposed or self._in_pod):
                return
            from rackbank.agents.adoption.release import NodeRelease

            try:
                if not self._in_pod:
                    NodeRelease(self._state).leave_plain(self._cluster)
                elif faults := NodeRelease(self._state).restore().faults:
                    raise Failure(listed(faults))
            except (OSError, RackbankError) as error:
                log.warning("cleanup_failed", reason=str(error))
                return
        self._dismiss()

    def _is_needed(self) -> bool:
        saved = (self._state / name for name in (ORIGINALS, MEMORY_ORIGINALS))
        return (
            self._is_enforcing
            or self._limits_work
            or any(os.access(each, os.F_OK) for each in saved)
        )

    def _dismiss(self) -> None:
        dismiss_cleanup(self._state)
        if self._child:
            self._child.poll()
        self._child = None

    def _command(self) -> list[str]:
        state = self._state
        plain = ["release", "--plain", f"--state={state}", f"--cluster={self._cluster}"]
        undo = [sys.executable, "-m", "rackbank"]
        undo += ["chart", "restore", str(state)] if self._in_pod else plain
        shell = ["/bin/sh", "-c", _SCRIPT, "rackbank-cleanup", str(state / _LOCK)]
        return [*shell, str(state / _PID), f"{self._grace_s:g}", *undo]

    def _is_outdated(self) -> bool:
        """Whether an earlier agent's shell has another command, as after an upgrade."""
        if self._in_pod:  # Its container is gone, and its image may soon be.
            return _is_running(self._state)
        with contextlib.suppress(OSError, ValueError):
            if _is_running(self._state):
                words = Path(f"/proc/{int((self._state / _PID).read_bytes())}/cmdline").read_bytes()
                return os.fsdecode(words).split("\0")[:-1] != self._command()
        return False

    def _start(self) -> None:
        command = self._command()
        try:
            (self._state / _PID).touch(0o600)  # Or any user could hold its lock.
            # A service fails if the agent's unit has its own view of the files.
            if self._in_pod or not (_may_use_systemd() and self._start_service(command)):
                self._start_child(command)
        except (OSError, subprocess.TimeoutExpired, Failure) as error:
            log.warning("cleanup_failed", reason=str(error))

    def _start_service(self, command: list[str]) -> bool:
        unit = f"rackbank-cleanup-{os.urandom(4).hex()}.service"
        start = ["systemd-run", "--quiet", "--collect", f"--unit={unit}", "--slice=rackbank.slice"]
        start += [f"--description=Cleanup after the rackbank agent of {self._state}"]
        # Units stop in reverse order, so at a shutdown the bus is still there.
        start += ["--property=After=dbus.service", "--property=OOMScoreAdjust=-500"]
        if path := os.environ.get("PYTHONPATH"):
            start.append(f"--setenv=PYTHONPATH={path}")
        start += [word.replace("$", "$$") for word in command]  # systemd would expand these.
        done = subprocess.run(start, capture_output=True, timeout=_TIMEOUT_S, check=False)
        return not done.returncode and self._has_started()

    def _start_child(self, command: list[str]) -> None:
        with (self._state / _LOG).open("wb") as errors:
            child = self._child = subprocess.Popen(
                # It waits for a line, so that it has no children yet if it has to be moved.
                ["/bin/sh", "-c", 'read -r _ && exec "$@"', "rackbank-cleanup", *command],
                stdin=subprocess.PIPE,
                stdout=errors,
                stderr=errors,
                cwd="/",
                start_new_session=True,
            )
        assert child.stdin
        with child.stdin:
            if self._in_pod:
                from rackbank.agents.kubernetes.container import move_out_of_container

                move_out_of_container(child.pid)
            child.stdin.write(b"\n")
        if not self._has_started():
            raise Failure(f"the cleanup process didn't start; see {self._state / _LOG}")

    def _has_started(self) -> bool:
        return _wait_until(lambda: _is_running(self._state), _START_TIMEOUT_S)


def dismiss_cleanup(state: Path) -> None:
    """Ends a state folder's cleanup process, if it has one, with nothing undone."""
    with contextlib.suppress(OSError):
        if _is_running(state):  # The lock proves that the pid isn't stale.
            if _wait_until(lambda: (state / _PID).stat().st_size > 0, 1.0):
                pid = (state / _PID).read_bytes().strip()
                if pid.isdigit() and int(pid) > 1:
                    os.killpg(int(pid), signal.SIGUSR1)
            _wait_until(lambda: not _is_running(state), _START_TIMEOUT_S)
        (state / _PID).unlink()


def _is_running(state: Path) -> bool:
    with contextlib.suppress(OSError), (state / _PID).open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _may_use_systemd() -> bool:
    return os.geteuid() == 0 and has_systemd()


def _wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_S)
    return True
