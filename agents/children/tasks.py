"""One task's processes: starting them, reading their output, measuring them and killing them.

The runner uses this module. A task's processes are all the runner's descendants, found through
/proc, so a task can't escape by changing its session or process group.
"""

import contextlib
import ctypes
import errno
import os
import signal
import sys
import time
from collections.abc import Callable

from rackbank.scheduling.leases.task_queue import TaskCommand
from rackbank.scheduling.limits import TASK_OUTPUT_BYTES_MAX

_PR_SET_CHILD_SUBREAPER = 36
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_LIBC = ctypes.CDLL(None)

KILL_GRACE_S = 3.0
"""From SIGTERM to SIGKILL, for a task that is cancelled or out of time."""
TAIL_BYTES = 16 << 10
"""Beyond the output limit, this much of each stream's end is kept too, as errors come last."""
_READ_BYTES = 64 << 10
_DEFAULT_SIGNALS = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
_RSS_UNIT = 1 if sys.platform == "darwin" else 1024


def become_subreaper() -> None:
    """Makes orphans reparent to this process, so that a daemonized one is still a descendant."""
    if sys.platform == "linux":
        _LIBC.prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def _pids() -> list[int]:
    names = os.listdir("/proc") if sys.platform == "linux" else ()  # noqa: PTH208
    return [int(name) for name in names if name.isdigit()]


def read_kernel_file(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123  # pathlib is slow to import.
        return file.read(4096)


def descendants() -> dict[int, int]:
    """The resident bytes of each descendant of this process, by pid."""
    children: dict[int, list[tuple[int, int]]] = {}
    for pid in _pids():
        with contextlib.suppress(OSError, IndexError):
            fields = read_kernel_file(f"/proc/{pid}/stat").rpartition(b") ")[2].split()
            children.setdefault(int(fields[1]), []).append((pid, int(fields[21]) * _PAGE_BYTES))
    found: dict[int, int] = {}
    pending = [os.getpid()]
    while pending:
        for pid, resident in children.pop(pending.pop(), ()):
            found[pid] = resident
            pending.append(pid)
    return found


def uses_more_than(limit: int) -> bool:
    """Whether the descendants use more than `limit` bytes, counting a shared page once (PSS)."""
    resident = descendants()
    if sum(resident.values()) <= limit:  # PSS is never more than this sum, and is slow to read.
        return False
    for pid in resident:
        with contextlib.suppress(OSError, IndexError):
            rollup = read_kernel_file(f"/proc/{pid}/smaps_rollup")
            resident[pid] = int(rollup.partition(b"\nPss:")[2].split()[0]) << 10
    return sum(resident.values()) > limit


def kill_session(leader: int) -> None:
    """Kills what a dead runner has left behind, on a node where the lease has no cgroup."""
    for pid in _pids():
        with contextlib.suppress(OSError):
            if os.getsid(pid) == leader:
                os.kill(pid, signal.SIGKILL)


def signal_descendants(group: int, number: int) -> None:
    """Signals each descendant once. Without /proc, it reaches only the process group `group`."""
    for pid in descendants() if sys.platform == "linux" else [-group]:
        with contextlib.suppress(OSError):
            os.kill(pid, number)


def count_oom_kills(path: str | None) -> int:
    """The count of OOM kills in a cgroup's `memory.events` or `memory.oom_control`, or else 0."""
    with contextlib.suppress(OSError, ValueError):
        if path:
            words = read_kernel_file(path).split()
            return int(words[words.index(b"oom_kill") + 1])
    return 0


def find_program(command: TaskCommand) -> bytes:
    """Finds the program as `execvp` would, but on the task's own PATH. Raises `OSError`."""
    name = command.argv[0]
    if b"/" in name:
        return name
    for folder in command.environment.get(b"PATH", os.defpath.encode()).split(b":"):
        path = (folder or b".") + b"/" + name
        if os.access(path, os.X_OK) and not os.path.isdir(path):  # noqa: PTH112
            return path
    raise FileNotFoundError(errno.ENOENT, "not found on its PATH", name)


class TaskProcess:
    """A running task: its main process, its output pipes, its deadlines and its resource usage."""

    def __init__(
        self,
        program: bytes,
        command: TaskCommand,
        environment: dict[bytes, bytes],
        on_output: Callable[[int, bytes], None],
        ignored_signals: frozenset[int] = frozenset(),
    ) -> None:
        """Starts the task, or raises `OSError`. `on_output` gets a stream (1 or 2) and data."""
        self._on_output, self._output_bytes_left = on_output, TASK_OUTPUT_BYTES_MAX
        self._tails: dict[int, bytes] = {}
        self.started_at = time.monotonic()
        self.time_out_at = self.started_at + (command.time_limit_s or float("inf"))
        self.kill_at = float("inf")
        self.status: int | None = None
        self.cpu_s, self.peak_bytes = 0.0, 0
        (out, out_end), (err, err_end) = os.pipe(), os.pipe()
        self.pipes = {out: 1, err: 2}
        try:
            self._pid = os.posix_spawn(
                program,
                command.argv,
                environment,
                file_actions=[(os.POSIX_SPAWN_DUP2, out_end, 1), (os.POSIX_SPAWN_DUP2, err_end, 2)],
                setpgroup=0,
                setsigdef=_DEFAULT_SIGNALS - ignored_signals,
                setsigmask=(),
            )
        except (OSError, ValueError):
            self.close()
            raise
        finally:
            os.close(out_end)
            os.close(err_end)

    def read(self, pipe: int) -> None:
        stream = self.pipes[pipe]
        if not (data := os.read(pipe, _READ_BYTES)):
            del self.pipes[pipe]
            os.close(pipe)
            return
        if kept := data[: self._output_bytes_left]:
            self._output_bytes_left -= len(kept)
            self._on_output(stream, kept)
        if len(kept) < len(data):
            self._tails[stream] = (self._tails.get(stream, b"") + data[len(kept) :])[-TAIL_BYTES:]

    def terminate(self, grace_s: float) -> None:
        """Sends SIGTERM once, and sets `kill_at`, when the runner is to send SIGKILL."""
        if self.kill_at == float("inf") and grace_s:
            signal_descendants(self._pid, signal.SIGTERM)
        self.kill_at = min(self.kill_at, time.monotonic() + grace_s)

    def kill(self) -> None:
        signal_descendants(self._pid, signal.SIGKILL)

    def reap(self) -> bool:
        """Collects the processes that have exited. Returns whether none is left."""
        while True:
            try:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                return True
            if not pid:
                return False
            self.cpu_s += usage.ru_utime + usage.ru_stime
            self.peak_bytes = max(self.peak_bytes, usage.ru_maxrss * _RSS_UNIT)
            if pid == self._pid and self.status is None:
                self.status = status

    def finish(self) -> None:
        """Drains the pipes without waiting for their end, as an unrelated process may hold one."""
        for pipe in list(self.pipes):
            os.set_blocking(pipe, False)
            with contextlib.suppress(BlockingIOError):
                while pipe in self.pipes:
                    self.read(pipe)
        self.close()
        if self._tails:
            limit = TASK_OUTPUT_BYTES_MAX >> 20
            self._on_output(2, b"rackbank: output beyond %dM is dropped, but for its end\n" % limit)
        for stream, tail in self._tails.items():
            self._on_output(stream, tail)

    def close(self) -> None:
        for pipe in self.pipes:
            os.close(pipe)
        self.pipes = {}
