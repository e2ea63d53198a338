"""The file in which a task may say how far it has come.

A runner's loop: it drives the lease's task queue, with real processes and the agent's socket.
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
from rackbank.agents.children.protocol import READ_BYTES, child_decoder, encode
from rackbank.agents.children.tasks import KILL_GRACE_S, TaskProcess, count_oom_kills, find_program
from rackbank.scheduling.leases.task_queue import (
    RunnerInstruction,
    TaskCommand,
    TaskOrder,
    TaskOutcome,
    TaskQueue,
)
from rackbank.scheduling.staging.inputs import StagingResult

_TAIL_BYTES = 200

CONNECT_TIMEOUT_S = 30.0
RECONNECT_TIMEOUT_S = 3600.0
"""With nothing running, it waits this long for an agent to come back."""
POLL_S = 0.25
"""How often progress is looked at, and memory where no cgroup limits it."""
_RETRY_KILL_S = 0.01
_UNKILLABLE_S = 5.0
_NEVER = float("inf")


def parse_progress(text: bytes) -> float | None:
    """Its last word, such as 0.4, 40% or 2/5."""
    with contextlib.suppress(ValueError, IndexError, ZeroDivisionError):
        done, _, whole = text.split()[-1].replace(b"%", b"/100").replace(b",", b".").partition(b"/")
        if 0 <= (progress := float(done) / float(whole or 1)) <= 1:
            return progress
    return None


class ProgressFile:
    """Only a name that nobody can guess, until a task writes there."""

    def __init__(self) -> None:
        self.path = b"/tmp/rackbank-progress-" + os.urandom(12).hex().encode()

    def renew(self) -> None:
        """Others have seen the last name, so it isn't used again."""
        self.remove()
        self.path = ProgressFile().path

    def read(self) -> float | None:
        with contextlib.suppress(OSError):
            file = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
            try:
                start = max(0, os.fstat(file).st_size - _TAIL_BYTES)
                return parse_progress(os.pread(file, _TAIL_BYTES, start))
            finally:
                os.close(file)
        return None

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self.path)  # noqa: PTH108


class Runner:
    def __init__(self, listener: socket.socket, terms: dict[str, Any]) -> None:
        self._listener, self._oom_file, self._memory = listener, terms["oom_file"], terms["memory"]
        self._own_variables = {k.encode(): v.encode() for k, v in terms["environment"].items()}
        self._queue = TaskQueue()
        self._agent: socket.socket | None = None
        self._unpacker, self._unsent = child_decoder(), bytearray()
        self._task: TaskProcess | None = None
        self._progress, self._is_watched = ProgressFile(), False
        self._prepared: tuple[TaskCommand, bytes, dict[bytes, bytes]] | None = None
        self._grace_s, self._oom_kills = KILL_GRACE_S, 0
        self._leave_at, self._watch_at = time.monotonic() + CONNECT_TIMEOUT_S, 0.0
        self._is_stopping = False
        self._woken, waker = os.pipe()
        os.set_blocking(waker, False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: self._stop("lost"))
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)

    def run(self) -> None:
        while self._task or not (self._is_stopping or time.monotonic() > self._leave_at):
            self._wait(min(self._tend(), self._speak()))

    def _tend(self) -> float:
        """Returns when it must next be called."""
        queue, task = self._queue, self._task
        if task and task.reap():
            self._end(task)
        while (
            not (self._task or self._is_stopping) and self._agent and (begun := queue.start_next())
        ):
            self._begin(*begun)
        if (task := self._task) is None:
            return 0.0 if self._is_stopping else self._leave_at
        now = time.monotonic()
        if now >= task.time_out_at:
            task.time_out_at = _NEVER
            queue.stop("timed_out")
        is_watched = self._oom_file is None or self._is_watched
        if is_watched and now >= self._watch_at:
            self._watch_at = now + POLL_S
            self._watch(task)
        if self._is_stopping:
            queue.stop("lost")
        if queue.stop_as:
            task.terminate(self._grace_s)
        elif task.status is not None:  # What it leaves behind ends with it.
            task.time_out_at = _NEVER
            task.terminate(0)
            now = time.monotonic()
        if now > task.kill_at + _UNKILLABLE_S:  # Only the agent can end these, with the lease.
            self._end(task)
            self._is_stopping = True
            return 0.0
        if now >= task.kill_at:
            task.kill()
            return now + _RETRY_KILL_S
        return min(task.time_out_at, task.kill_at, self._watch_at if is_watched else _NEVER)

    def _watch(self, task: TaskProcess) -> None:
        if self._is_watched and (progress := self._progress.read()) is not None:
            self._queue.report_progress(progress)
        if self._oom_file is None and tasks.uses_more_than(self._memory):
            self._queue.stop("out_of_memory")
            task.terminate(0)

    def _begin(self, order: TaskOrder, command: TaskCommand, supplied: dict[str, str]) -> None:
        try:
            os.chdir(command.directory)  # Each time, as the last task may have replaced it.
            if self._prepared is None or self._prepared[0] is not command:
                self._prepared = None
                os.umask(command.umask)
                variables = command.environment | self._own_variables
                self._prepared = command, find_program(command), variables
            _, program, variables = self._prepared
            variables[b"RACKBANK_TASK"] = b"%d" % order.task
            variables[b"RACKBANK_PROGRESS"] = self._progress.path
            self._is_watched = command.is_watched
            if supplied:
                variables = variables | {k.encode(): v.encode() for k, v in supplied.items()}
            self._task = TaskProcess(program, command, variables, self._queue.add_output)
        except (OSError, ValueError, IndexError, OverflowError) as error:
            self._queue.end("not_started", 127, detail=_why_not_started(error))
        self._watch_at = time.monotonic() + POLL_S

    def _end(self, task: TaskProcess) -> None:
        task.finish()
        self._progress.renew()
        self._task, status = None, task.status
        code = -signal.SIGKILL if status is None else os.waitstatus_to_exitcode(status)
        outcome: TaskOutcome = "exited" if code >= 0 else "signalled"
        oom_kills, self._oom_kills = self._oom_kills, count_oom_kills(self._oom_file)
        if code and self._oom_kills > oom_kills:
            outcome = "out_of_memory"
        usage = time.monotonic() - task.started_at, task.cpu_s, task.peak_bytes
        self._queue.end(outcome, abs(code), usage)
        if self._agent is None:
            self._leave_at = time.monotonic() + RECONNECT_TIMEOUT_S

    def _speak(self) -> float:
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
            self._hang_up()
        return _NEVER if self._unsent or self._agent is None else self._queue.updates_due_at()

    def _wait(self, until: float) -> None:
        task, agent = self._task, self._agent
        readers: list[Any] = [self._woken, self._listener, *([agent] if agent else [])]
        readers += task.pipes if task and not self._queue.is_backed_up else ()
        timeout_s = min(max(0.0, until - time.monotonic()), RECONNECT_TIMEOUT_S)
        writers = [agent] if agent and self._unsent else []
        readable, _, _ = select.select(readers, writers, [], timeout_s)
        for each in readable:
            if each == self._woken:
                os.read(self._woken, 4096)
            elif each is self._listener:
                self._hang_up()
                self._agent, self._leave_at = self._listener.accept()[0], _NEVER
                self._agent.setblocking(False)
            elif each is self._agent:
                self._hear(each)
            elif task and each in task.pipes:
                task.read(each)

    def _hear(self, agent: Any) -> None:
        data = b""
        with contextlib.suppress(OSError):
            data = agent.recv(READ_BYTES)
        if not data:
            self._hang_up()
            return
        self._unpacker.feed(data)
        for words in self._unpacker:
            match words:
                case ("instruct", (epoch, heard, stored, orders, command, repeat, *_)):
                    known = tuple(map(_order_of, orders))
                    command = command and TaskCommand(*command[: len(TaskCommand._fields)])
                    self._queue.instruct(
                        RunnerInstruction(epoch, heard, stored, known, command, repeat)
                    )
                case ("supply", attempt, supplies, *_):
                    self._queue.on_staged(
                        attempt, StagingResult(*supplies[: len(StagingResult._fields)])
                    )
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

    def _hang_up(self) -> None:
        if self._agent:
            self._agent.close()
        self._agent, self._leave_at = None, time.monotonic() + RECONNECT_TIMEOUT_S
        self._unpacker, self._unsent = child_decoder(), bytearray()


def _order_of(fields: Any) -> TaskOrder:
    """Its provision stays a plain tuple, as a runner only hands that back."""
    return TaskOrder(*fields[: len(TaskOrder._fields)])


def _why_not_started(error: Exception) -> str:
    if not isinstance(error, OSError):
        return str(error)[:500]
    name = (error.filename or b"").decode(errors="replace")[-400:]
    is_script = error.errno == errno.ENOEXEC
    return f"{name}: {error.strerror}" + ("; a script needs a #! line" if is_script else "")
