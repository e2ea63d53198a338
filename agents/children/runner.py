"""The runner: the process that runs a lease's tasks one after another, and reports to the agent.

A runner runs as the lease's user, inside the lease's cgroups, and is the parent of its tasks. So a
task costs one `posix_spawn`, and its exit status waits for an agent that is restarting.
"""

import contextlib
import errno
import os
import select
import signal
import socket
import time
from typing import Any

from rackbank.agents.children import tasks
from rackbank.agents.children.conditions import InheritedAttributes
from rackbank.agents.children.protocol import READ_BYTES, child_decoder, encode
from rackbank.agents.children.tasks import KILL_GRACE_S, TaskProcess, count_oom_kills, find_program
from rackbank.scheduling.leases import task_queue
from rackbank.scheduling.leases.task_queue import TaskCommand, TaskOrder, TaskOutcome, TaskQueue
from rackbank.scheduling.staging.inputs import StagingResult

CONNECT_TIMEOUT_S = 30.0
"""A new runner exits if the agent doesn't connect within this time."""
RECONNECT_TIMEOUT_S = 3600.0
"""An idle runner waits this long for a restarting agent."""
POLL_S = 0.25
"""How often a task's progress is read, and also its memory use if no cgroup limits memory."""
_RETRY_KILL_S = 0.01
_UNKILLABLE_S = 5.0
_PROGRESS_TAIL_BYTES = 200
_NEVER = float("inf")


def parse_progress(text: bytes) -> float | None:
    """The fraction done, from the last word of a progress file, such as 0.4, 40% or 2/5."""
    with contextlib.suppress(ValueError, IndexError, ZeroDivisionError):
        done, _, whole = text.split()[-1].replace(b"%", b"/100").replace(b",", b".").partition(b"/")
        if 0 <= (progress := float(done) / float(whole or 1)) <= 1:
            return progress
    return None


class ProgressFile:
    """The file at `$RACKBANK_PROGRESS`. Its name is random, and only a task creates it."""

    def __init__(self) -> None:
        self.path = b"/tmp/rackbank-progress-" + os.urandom(12).hex().encode()

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self.path)  # noqa: PTH108

    def read(self) -> float | None:
        with contextlib.suppress(OSError):
            file = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
            try:
                start = max(0, os.fstat(file).st_size - _PROGRESS_TAIL_BYTES)
                return parse_progress(os.pread(file, _PROGRESS_TAIL_BYTES, start))
            finally:
                os.close(file)
        return None


class Runner:
    """An event loop that connects the lease's `TaskQueue` to real processes and to the agent."""

    def __init__(self, listener: socket.socket, spec: dict[str, Any]) -> None:
        self._listener, self._oom_file, self._memory = listener, spec["oom_file"], spec["memory"]
        self._lease_variables = {k.encode(): v.encode() for k, v in spec["environment"].items()}
        self._queue = TaskQueue()
        self._ignored = InheritedAttributes(spec.get("conditions", "")).ignored
        self._agent: socket.socket | None = None
        self._decoder, self._unsent = child_decoder(), bytearray()
        self._task: TaskProcess | None = None
        self._progress, self._reads_progress = ProgressFile(), False
        self._prepared: tuple[TaskCommand, bytes, dict[bytes, bytes]] | None = None
        """The last command, with its program's path and its environment, for the next task."""
        self._grace_s, self._oom_kills = KILL_GRACE_S, 0
        self._exit_at, self._poll_at = time.monotonic() + CONNECT_TIMEOUT_S, 0.0
        self._is_stopping = False
        self._wakeup_pipe, wakeup_end = os.pipe()
        os.set_blocking(wakeup_end, False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: self._stop("lost"))
        signal.set_wakeup_fd(wakeup_end, warn_on_full_buffer=False)

    def run(self) -> None:
        while self._task or not (self._is_stopping or time.monotonic() > self._exit_at):
            self._wait(min(self._supervise(), self._send_updates()))

    def _supervise(self) -> float:
        """Reaps, starts and stops tasks. Returns the time at which to call this again."""
        queue, task = self._queue, self._task
        if task and task.reap():
            self._finish_task(task)
        while self._agent and not (self._task or self._is_stopping):
            if not (started := queue.start_next()):
                break
            self._start_task(*started)
        if (task := self._task) is None:
            return 0.0 if self._is_stopping else self._exit_at
        now = time.monotonic()
        if now >= task.time_out_at:
            task.time_out_at = _NEVER
            queue.stop("timed_out")
        is_polled = self._oom_file is None or self._reads_progress
        if is_polled and now >= self._poll_at:
            self._poll_at = now + POLL_S
            self._poll(task)
        if self._is_stopping:
            queue.stop("lost")
        if queue.stop_as:
            task.terminate(self._grace_s)
        elif task.status is not None:  # The task has exited, so kill any processes that it left.
            task.time_out_at = _NEVER
            task.terminate(0)
            now = time.monotonic()
        if now > task.kill_at + _UNKILLABLE_S:  # End the lease, so that the agent kills them.
            self._finish_task(task)
            self._is_stopping = True
            return 0.0
        if now >= task.kill_at:
            task.kill()
            return now + _RETRY_KILL_S
        return min(task.time_out_at, task.kill_at, self._poll_at if is_polled else _NEVER)

    def _poll(self, task: TaskProcess) -> None:
        if self._reads_progress and (progress := self._progress.read()) is not None:
            self._queue.report_progress(progress)
        if self._oom_file is None and tasks.uses_more_than(self._memory):
            self._queue.stop("out_of_memory")
            task.terminate(0)

    def _start_task(self, order: TaskOrder, command: TaskCommand, staged: dict[str, str]) -> None:
        try:
            os.chdir(command.directory)  # Each time, as the last task may have replaced it.
            if self._prepared is None or self._prepared[0] is not command:
                self._prepared = None
                os.umask(command.umask)
                variables = command.environment | self._lease_variables
                self._prepared = command, find_program(command), variables
            _, program, variables = self._prepared
            variables[b"RACKBANK_TASK"] = b"%d" % order.task
            variables[b"RACKBANK_PROGRESS"] = self._progress.path
            self._reads_progress = command.is_watched
            if staged:
                variables = variables | {k.encode(): v.encode() for k, v in staged.items()}
            on_output = self._queue.add_output
            self._task = TaskProcess(program, command, variables, on_output, self._ignored)
        except (OSError, ValueError, IndexError, OverflowError) as error:
            self._queue.end("not_started", 127, detail=_why_not_started(error))
        self._poll_at = time.monotonic() + POLL_S

    def _finish_task(self, task: TaskProcess) -> None:
        task.finish()
        self._progress.remove()
        self._progress = ProgressFile()  # Other users may have seen the last name.
        self._task, status = None, task.status
        code = -signal.SIGKILL if status is None else os.waitstatus_to_exitcode(status)
        outcome: TaskOutcome = "exited" if code >= 0 else "signalled"
        oom_kills, self._oom_kills = self._oom_kills, count_oom_kills(self._oom_file)
        if code and self._oom_kills > oom_kills:
            outcome = "out_of_memory"
        usage = time.monotonic() - task.started_at, task.cpu_s, task.peak_bytes
        self._queue.end(outcome, abs(code), usage)
        if self._agent is None:
            self._exit_at = time.monotonic() + RECONNECT_TIMEOUT_S

    def _send_updates(self) -> float:
        """Sends what the socket will take. Returns the time at which to call this again."""
        if self._agent is None:
            return _NEVER
        if not self._unsent and (now := time.monotonic()) >= self._queue.updates_due_at():
            self._unsent += encode(*self._queue.take_updates(now))
        try:
            if self._unsent:
                del self._unsent[: self._agent.send(self._unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self._disconnect()
        return _NEVER if self._unsent or self._agent is None else self._queue.updates_due_at()

    def _wait(self, until: float) -> None:
        task, agent = self._task, self._agent
        readers: list[Any] = [self._wakeup_pipe, self._listener, *([agent] if agent else [])]
        readers += task.pipes if task and not self._queue.is_backed_up else ()
        timeout_s = min(max(0.0, until - time.monotonic()), RECONNECT_TIMEOUT_S)
        writers = [agent] if agent and self._unsent else []
        readable, _, _ = select.select(readers, writers, [], timeout_s)
        for each in readable:
            if each == self._wakeup_pipe:
                os.read(self._wakeup_pipe, 4096)
            elif each is self._listener:
                self._disconnect()
                self._agent, self._exit_at = self._listener.accept()[0], _NEVER
                self._agent.setblocking(False)
            elif each is self._agent:
                self._receive(each)
            elif task and each in task.pipes:
                task.read(each)

    def _receive(self, agent: Any) -> None:
        """The kinds are fixed: "supply" has a staging result, and "overrun" means out of memory."""
        data = b""
        with contextlib.suppress(OSError):
            data = agent.recv(READ_BYTES)
        if not data:
            self._disconnect()
            return
        self._decoder.feed(data)
        for message in self._decoder:
            match message:
                case ("instruct", (epoch, received, stored, orders, command, repeat, *_)):
                    orders = tuple(_named(TaskOrder, order) for order in orders)
                    command = command and _named(TaskCommand, command)
                    fields = epoch, received, stored, orders, command, repeat
                    self._queue.instruct(task_queue.RunnerInstruction(*fields))
                case ("supply", attempt, result, *_):
                    self._queue.on_staged(attempt, _named(StagingResult, result))
                case ("evict", grace_s, *_):
                    self._grace_s = grace_s
                    self._queue.evict()
                case ("resize", memory, *_):
                    self._memory = memory
                case ("stop", *_):
                    self._stop("killed")
                case ("overrun", *_) if self._task:
                    self._queue.stop("out_of_memory")
                    self._task.terminate(0)

    def _stop(self, outcome: TaskOutcome) -> None:
        self._is_stopping, self._grace_s = True, min(self._grace_s, KILL_GRACE_S)
        self._queue.stop(outcome)

    def _disconnect(self) -> None:
        if self._agent:
            self._agent.close()
        self._agent, self._exit_at = None, time.monotonic() + RECONNECT_TIMEOUT_S
        self._decoder, self._unsent = child_decoder(), bytearray()


def _named(kind: Any, fields: tuple[Any, ...]) -> Any:
    """Builds a named tuple, without the trailing fields of a later release.

    Nested tuples, such as an order's staging request, stay plain: a runner only sends those back.
    """
    return kind(*fields[: len(kind._fields)])


def _why_not_started(error: Exception) -> str:
    if not isinstance(error, OSError):
        return str(error)[:500]
    name = (error.filename or b"").decode(errors="replace")[-400:]
    if error.errno == errno.ENOENT and (cause := _missing_interpreter(error.filename or b"")):
        return f"{name}: {cause}"
    is_script = error.errno == errno.ENOEXEC
    return f"{name}: {error.strerror}" + ("; a script needs a #! line" if is_script else "")


def _missing_interpreter(program: bytes) -> str:
    """The kernel says that a script doesn't exist when it is the interpreter that doesn't."""
    with contextlib.suppress(OSError):
        if os.path.isfile(program) and os.access(program, os.X_OK):  # noqa: PTH113
            line = tasks.read_kernel_file(os.fsdecode(program)).partition(b"\n")[0]
            if line.startswith(b"#!") and line.endswith(b"\r"):
                return "it has Windows' line ends; convert it, as with dos2unix"
            if line.startswith(b"#!") and (words := line[2:90].split()):
                return f"its interpreter {words[0].decode(errors='replace')} is not found"
    return ""
