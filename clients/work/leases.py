"""`Lease` and `Task`, as a user's own master or framework sees them.

A lease is CPUs and memory reserved on one node, and a task is a command that runs in a lease.
Programs get leases from a `Request` or a `Framework` (`masters.py`). Their common base, and its
session with the local agent, are here.
"""

import contextlib
import itertools
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Self, TypeVar

from rackbank.agents.folders import find_cluster
from rackbank.agents.network.local_client import ask_about_jobs
from rackbank.clients.work import arguments
from rackbank.clients.work.arguments import Argument, Duration, Memory, build_command
from rackbank.clients.work.jobs import Output, Result, result_of
from rackbank.common.aliases import Json, PathLike
from rackbank.common.errors import BadInput, Failure, RackbankError
from rackbank.scheduling.leases.task_queue import TaskCommand, TaskEnded, TaskOutcome, TaskOutput
from rackbank.scheduling.resources import Resources

_RELEASED_MAX = 10_000
"""How many released leases an owner remembers, in order to release them again after a restart."""
_RETRY_S = 0.2

Value = TypeVar("Value")
OutputCallback = Callable[[Output], None]


class Task(Future[Result]):
    """One command running in a lease: a future of its `Result`, even if the lease is lost."""

    def __init__(
        self, lease: "Lease", number: int, command: TaskCommand, on_output: OutputCallback | None
    ) -> None:
        super().__init__()
        self.lease, self.number = lease, number
        self._command, self._on_output = command, on_output
        self._streams = {1: bytearray(), 2: bytearray()}
        self._is_killed = False
        self.set_running_or_notify_cancel()

    @property
    def stdout(self) -> bytes:
        """What the task has printed so far. It stays empty if `on_output` was given."""
        return bytes(self._streams[1])

    @property
    def stderr(self) -> bytes:
        return bytes(self._streams[2])

    def kill(self) -> None:
        """Sends SIGTERM to all the task's processes, and SIGKILL three seconds later."""
        self._is_killed = True
        self.lease._owner._session.update(kills={self.lease.id: self.number})

    def _on_printed(self, printed: TaskOutput) -> None:
        if self._on_output is None:
            self._streams[printed.stream] += printed.data
            return
        output = Output(self.number, printed.attempt, self.lease.node, printed.stream, printed.data)
        called: Future[None] = Future()  # A future logs its callbacks' errors, and goes on.
        called.add_done_callback(lambda _: self._on_output and self._on_output(output))
        called.set_result(None)


class Lease:
    """CPUs and memory reserved on one node, renewed while its request or framework is open."""

    def __init__(self, owner: "LeaseOwner", lease_id: str, node: str, size: Resources) -> None:
        self.id, self.node = lease_id, node
        self.ended: str | None = None
        """Why the lease ended, or None while it lasts."""
        self.is_recalled = False
        """Whether its node is needed, or takes no more work. Release it when its task ends."""
        self.is_preempted = False
        """Whether the lease is being taken back, and its task has been sent SIGTERM."""
        self._owner, self._size, self._wanted_size = owner, size, size
        self._task: Task | None = None
        self._updates_applied = 0

    def __repr__(self) -> str:
        return f"<Lease of {self._size} on {self.node}>"

    @property
    def cpus(self) -> float:
        return self._size.millicores / 1000

    @property
    def memory(self) -> int:
        return self._size.memory

    def run(
        self,
        command: Sequence[Argument],
        *,
        environment: Mapping[str, str] | None = None,
        directory: Argument | None = None,
        time_limit: Duration | None = None,
        on_output: OutputCallback | None = None,
        unchecked: bool = False,
    ) -> Task:
        """Starts a command. A lease runs one task at a time.

        Callbacks run in the thread that renews the leases, so they must not block.
        """
        checked = build_command(command, environment, directory, time_limit, unchecked=unchecked)
        session = self._owner._session
        with session.lock:
            if self._task:
                raise BadInput(f"{self} still runs a task; wait for that, or use another lease")
            task = self._task = Task(self, next(self._owner._task_numbers), checked, on_output)
            if self.ended:
                self._end("lost", self.ended)
            else:
                session.update(runs={self.id: (task.number, checked)})
        return task

    def resize(
        self,
        cpus: float | None = None,
        memory: Memory | None = None,
        timeout: Duration | None = 10.0,
    ) -> bool:
        """Changes the lease's size, and returns whether that worked. Growing waits for room."""
        wanted, session = arguments.check_size(cpus, memory, self._size), self._owner._session
        timeout_s = arguments.timeout_seconds(timeout)
        with session.lock:
            self._request_size(wanted)
            session.wait_for(lambda: self._size == wanted or self.ended, timeout_s)
            if self._size != wanted:
                self._request_size(self._size)
            return self._size == wanted and not self.ended

    def release(self, *, replace: bool = False) -> None:
        """Gives the lease back, and kills its task. With `replace`, another is requested."""
        self._owner._release(self, replace=replace)

    def _request_size(self, size: Resources) -> None:
        self._wanted_size = size
        self._owner._session.update(resizes={self.id: size})

    def _apply_updates(self, total: int, updates: list[list[object]]) -> None:
        """Applies a batch of task updates, and skips those that were applied before.

        `total` counts the lease's updates from its start to the end of this batch.
        """
        for is_end, *fields in updates[max(0, len(updates) - (total - self._updates_applied)) :]:
            item: TaskEnded | TaskOutput
            kind = TaskEnded if is_end else TaskOutput
            item = kind._make(fields[: len(kind._fields)])
            if (task := self._task) is None or task.number != item.task:
                continue
            if isinstance(item, TaskOutput):
                task._on_printed(item)
                continue
            if item.outcome == "withdrawn":
                item = item._replace(outcome="killed" if task._is_killed else "preempted")
            self._task = None
            task.set_result(result_of(item, self.node))
        self._updates_applied = max(self._updates_applied, total)

    def _end(self, outcome: TaskOutcome, reason: str) -> None:
        """Marks the lease as ended, and finishes its task with that outcome."""
        self.ended = reason
        if task := self._task:
            self._task = None
            ended = TaskEnded(0, task.number, outcome, 0, detail=reason)
            task.set_result(result_of(ended, self.node))


class LeaseOwner:
    """The base of `Request` and `Framework`: a set of leases, and the session that renews them."""

    def __init__(self, folder: PathLike | None, terms: Json) -> None:
        self.folder: Path = find_cluster(folder)
        self.reason = ""
        """Why no more leases are being granted, if that is known."""
        self._count: int = terms["count"]
        self._is_framework: bool = terms["is_framework"]
        self._fair_count: int | None = None
        """The number of leases that is its fair share, while others are waiting."""
        self._leases: dict[str, Lease] = {}
        self._released: deque[str] = deque(maxlen=_RELEASED_MAX)
        self._task_numbers = itertools.count()
        self._session = _AgentSession(self, terms)
        self._session.start()

    @property
    def leases(self) -> list[Lease]:
        with self._session.lock:
            return list(self._leases.values())

    @property
    def surplus(self) -> int:
        """How many leases it has beyond its fair share, while others wait for theirs."""
        return 0 if self._fair_count is None else max(0, len(self._leases) - self._fair_count)

    def close(self) -> None:
        """Releases every lease, and kills their tasks."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _release(self, lease: Lease, *, replace: bool) -> None:
        with self._session.lock:
            if self._leases.pop(lease.id, None):
                if not (replace or self._is_framework) and self._count > len(self._leases):
                    self._count -= 1
                self._released.append(lease.id)
                self._session.update(releases=[lease.id], count=self._count)
                lease._end("killed", "it was released")

    def _on_granted(self, lease: Lease) -> None:
        """Called with each new lease."""

    def _on_reply(self, reply: Json) -> None:
        """Called with each reply of the agent, after the leases have been updated."""


class _AgentSession:
    """A `LeaseOwner`'s session with the local agent that renews its leases. A thread polls it.

    The program has all the state that matters. If the agent restarts, the session is opened again
    at a later epoch, and the program sends its desired state again.
    """

    def __init__(self, owner: LeaseOwner, terms: Json) -> None:
        self._owner, self._terms = owner, terms
        self._folder, self._leases = owner.folder, owner._leases
        self._token, self._epoch, self._handled = secrets.token_hex(8), 0, 0
        self._needs_resync = False
        """Whether the agent may have missed an update."""
        self.lock = threading.Condition()
        """Guards the owner, its leases and their tasks too, and is notified after each reply."""
        self.ended: str | None = None
        """Why the session ended, or None while it is open."""
        self._open()

    def start(self) -> None:
        threading.Thread(target=self._run, name="rackbank leases", daemon=True).start()

    def update(self, **fields: object) -> None:
        """Sends changes to the agent. If it is down, the desired state is sent when it is back."""
        with self.lock:
            if self.ended:
                return
            try:
                self._needs_resync |= bool(self._ask("Steer", **fields))
            except Failure:
                self._needs_resync = True

    def wait_for(self, ready: Callable[[], Value | None], timeout: float | None) -> Value | None:
        """Returns the first true value of `ready`, or None on timeout. Raises once closed."""
        with self.lock:
            found = self.lock.wait_for(lambda: ready() or self.ended, timeout)
            if self.ended and found is self.ended:
                raise Failure(self.ended)
            return ready() if found else None

    def close(self, reason: str = "the request was closed") -> None:
        with self.lock:
            if self.ended is None:
                self.ended = reason
                with contextlib.suppress(RackbankError):  # Then the leases expire.
                    self._ask("Steer", close=True)
                while self._leases:
                    self._leases.popitem()[1]._end("killed", reason)
                self.lock.notify_all()

    def _ask(self, request: str, **fields: object) -> Json:
        return ask_about_jobs(self._folder, request, self._member, token=self._token, **fields)

    def _open(self) -> None:
        self._epoch += 1
        terms = self._terms | {"token": self._token, "epoch": self._epoch}
        opened = ask_about_jobs(self._folder, "Open", None, **terms)
        self.size, self.address = Resources(*opened["size"]), str(opened["address"])
        self._member: str = opened["member"]
        self._terms["need"]["size"], self._handled = self.size, 0

    def _run(self) -> None:
        try:
            self._keep_polling()
        except BaseException as error:  # Otherwise, threads in `wait_for` would wait for ever.
            self.close(f"the thread that renews its leases failed: {error!r}")

    def _keep_polling(self) -> None:
        answered_at = time.monotonic()
        while self.ended is None:
            try:
                self._poll()
                answered_at = time.monotonic()
            except RackbankError as error:
                if time.monotonic() - answered_at > self._terms["lifetime_s"]:
                    self.close(f"its leases expired: {error}")
                time.sleep(_RETRY_S)

    def _poll(self) -> None:
        try:
            reply = self._ask("Poll", handled=self._handled)
        except RackbankError:
            reply = {"unknown": True}
        with self.lock:
            if self.ended:
                return
            if "unknown" in reply:
                self._terms["count"] = self._owner._count
                self._open()
                self._needs_resync = True
                return
            self._handled += len(reply["notices"])
            self._apply_reply(reply)
            if self._needs_resync and reply["leases"] is not None:
                self._needs_resync = False
                changes = _pending_changes(list(self._leases.values()))
                self.update(**changes, count=self._owner._count, releases=[*self._owner._released])
            self.lock.notify_all()

    def _apply_reply(self, reply: Json) -> None:
        """Brings the owner and its leases up to date with the agent's reply to a poll."""
        owner = self._owner
        for notice in reply["notices"]:
            lease = self._leases.get(notice.get("lease"))
            match notice["kind"]:
                case "granted":
                    self._on_granted(notice, lease)
                case "news" if lease:
                    lease._apply_updates(notice["heard"], notice["news"])
                case "changed" if lease:
                    lease._size, lease.is_preempted = Resources(*notice["size"]), notice["evicted"]
                case "lost" if lease:
                    self._leases.pop(lease.id)._end(notice["outcome"], notice["why"])
        if reply["leases"] is not None and not reply["partial"]:
            for lease_id in self._leases.keys() - set(reply["leases"]):
                if lease := self._leases.pop(lease_id, None):
                    lease._end("lost", "it ended while this machine's agent was away")
        owner.reason, owner._fair_count = reply["reason"], reply["due"]
        recalled = set(reply["recalled"])
        for lease in self._leases.values():
            lease.is_recalled = lease.id in recalled
        owner._on_reply(reply)

    def _on_granted(self, notice: Json, known: Lease | None) -> None:
        owner, size = self._owner, Resources(*notice["size"])
        if known:
            known._size = size
            self.update(**_pending_changes([known]))
        elif notice["busy"] or notice["lease"] in owner._released:  # This owner no longer wants it.
            self.update(releases=[notice["lease"]])
        else:
            lease = Lease(owner, notice["lease"], notice["node"], size)
            self._leases[lease.id] = lease
            owner._on_granted(lease)


def _pending_changes(leases: list[Lease]) -> Json:
    """The tasks to run and to kill, and the sizes to change, that these leases still wait for."""
    tasks = {lease.id: lease._task for lease in leases if lease._task}
    return {
        "runs": {lease: (task.number, task._command) for lease, task in tasks.items()},
        "kills": {lease: task.number for lease, task in tasks.items() if task._is_killed},
        "resizes": {e.id: e._wanted_size for e in leases if e._wanted_size != e._size},
    }
