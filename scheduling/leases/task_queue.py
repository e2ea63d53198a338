"""The queue of tasks in one lease, and the records that its runner exchanges with its owner.

A lease runs one task at a time. Its *owner*, a job's master or a user's session, repeats each
*order* to run a task until it learns how the task ended. The queue repeats each *update* (output or
a result) until the owner has stored it. So either side may miss a message, the agent between them
may restart, and another owner may take over.

This module runs in the runner, a small process in each lease, so it imports almost nothing. The
named tuples travel by position: keep the order of their fields.
"""

from collections import deque
from typing import Literal, NamedTuple

from rackbank.scheduling.staging.inputs import StagingRequest, StagingResult

_OwnOutcome = Literal["exited", "signalled", "out_of_memory", "timed_out", "not_started"]
TaskOutcome = Literal[_OwnOutcome, "killed", "preempted", "withdrawn", "lost", "unwritten"]
""""withdrawn": cancelled before it began. "unwritten": it succeeded, but its upload failed."""
OrderAction = Literal["run", "withdraw", "kill"]
_Usage = tuple[float, float, int]
"""An attempt's seconds, CPU seconds and peak bytes."""

UNSTORED_BYTES_MAX = 1 << 20
UNSTORED_UPDATES_MAX = 4096
"""Beyond either limit, tasks are held up until the owner has stored their updates."""
BATCH_S = 0.05
"""Updates are sent this often while tasks keep running. A longer time makes short tasks cheaper."""


class TaskCommand(NamedTuple):
    """The program that a task runs, and the conditions under which it runs."""

    argv: tuple[bytes, ...]
    environment: dict[bytes, bytes]
    directory: bytes
    time_limit_s: float | None = None
    umask: int = 0o022
    is_watched: bool = False
    """Whether to report the task's progress, for speculative attempts."""


class TaskOrder(NamedTuple):
    """An owner's order to run, withdraw or kill one attempt of a task."""

    attempt: int
    """Rises with each new attempt, even across owners. A withdrawal or a kill reuses the id."""
    task: int
    action: OrderAction = "run"
    """"withdraw" cancels the task only if it hasn't started."""
    staging: StagingRequest | None = None


class TaskOutput(NamedTuple):
    """Bytes that a task wrote to its standard output (stream 1) or error (stream 2)."""

    attempt: int
    task: int
    stream: int
    data: bytes


class TaskEnded(NamedTuple):
    """How one attempt of a task ended, and the resources that it used."""

    attempt: int
    task: int
    outcome: TaskOutcome
    code: int
    """The exit status, or the signal."""
    seconds: float = 0.0
    cpu_s: float = 0.0
    peak_bytes: int = 0
    detail: str = ""

    @property
    def succeeded(self) -> bool:
        return self.outcome == "exited" and self.code == 0


TaskUpdate = TaskOutput | TaskEnded


class RunnerInstruction(NamedTuple):
    """All that an owner currently wants of a lease's runner."""

    epoch: int
    received: int
    stored: int
    """The updates that the owner has received, and has stored, since the lease began."""
    orders: tuple[TaskOrder, ...] = ()
    command: TaskCommand | None = None
    """The command for new orders. Without one, they use the previous command."""
    repeat: bool = False
    """Asks the runner to list its open orders, and to resend updates from `received` on."""


class TaskProgress(NamedTuple):
    """How much of its work a running attempt says that it has done, from 0 to 1."""

    attempt: int
    fraction: float


class TaskUpdates(NamedTuple):
    """A batch of updates from a runner to its owner."""

    last_attempt: int
    """The highest attempt that the runner has accepted."""
    first_index: int
    """The index of this batch's first update, counted from the start of the lease."""
    items: tuple[TaskUpdate, ...]
    open_orders: tuple[TaskOrder, ...] | None = None
    """The running and queued orders. They are sent only in answer to `repeat`."""
    progress: TaskProgress | None = None


class TaskQueue:
    """A runner's state: its waiting tasks, its running task, and its updates that aren't stored."""

    def __init__(self) -> None:
        self.running: TaskOrder | None = None
        self.stop_as: TaskOutcome | None = None
        """Set once the running task is to be ended."""
        self._waiting: deque[tuple[TaskOrder, TaskCommand]] = deque()
        self._command: TaskCommand | None = None
        self._staged: dict[int, dict[str, str]] = {}
        """The environment variables of each attempt whose files are ready."""
        self._progress: TaskProgress | None = None
        self._updates: list[TaskUpdate] = []
        self._epoch = self._last_attempt = self._stored = self._sent = self._unstored_bytes = 0
        self._is_evicted = self._must_report = self._must_list_orders = False
        self._sent_at = float("-inf")

    @property
    def is_backed_up(self) -> bool:
        has_too_many = len(self._updates) > UNSTORED_UPDATES_MAX
        return has_too_many or self._unstored_bytes > UNSTORED_BYTES_MAX

    def instruct(self, instruction: RunnerInstruction) -> None:
        if instruction.epoch < self._epoch:
            return
        self._epoch = instruction.epoch
        self._discard_stored(instruction.stored)
        if instruction.command:
            self._command, self._must_report = instruction.command, True
        if instruction.repeat:
            self._sent = max(self._stored, min(self._sent, instruction.received))
            self._must_report = self._must_list_orders = True
        unwanted = set()
        for order in instruction.orders:
            if order.attempt > self._last_attempt and self._command:
                self._last_attempt = order.attempt
                self._waiting.append((order, self._command))
            if order.action != "run" or self._is_evicted:
                unwanted.add(order.attempt)
            if order.action == "kill" and self.running and self.running.attempt == order.attempt:
                self.stop("killed")
        if unwanted:
            self._withdraw(unwanted)

    def on_staged(self, attempt: int, result: StagingResult) -> None:
        """Lets an order that needs staging start, or fails the order if staging failed."""
        for order, command in list(self._waiting):
            if order.attempt == attempt and result.fault:
                self._waiting.remove((order, command))
                outcome: TaskOutcome = "lost" if result.is_node_fault else "not_started"
                ended = TaskEnded(attempt, order.task, outcome, 127, detail=result.fault)
                self._updates.append(ended)
            elif order.attempt == attempt:
                self._staged[attempt] = result.variables

    def evict(self) -> None:
        self._is_evicted = True
        self._withdraw({order.attempt for order, _ in self._waiting})
        self.stop("preempted")

    def stop(self, outcome: TaskOutcome) -> None:
        if self.running:
            self.stop_as = self.stop_as or outcome

    def start_next(self) -> tuple[TaskOrder, TaskCommand, dict[str, str]] | None:
        """Takes the next task, with its variables from staging, if one may start now."""
        if self.running or not self._waiting or self.is_backed_up:
            return None
        if (first := self._waiting[0][0]).staging and first.attempt not in self._staged:
            return None
        self.running, command = self._waiting.popleft()
        return self.running, command, self._staged.pop(first.attempt, {})

    def report_progress(self, progress: float) -> None:
        assert self.running
        if (current := TaskProgress(self.running.attempt, progress)) != self._progress:
            self._progress, self._must_report = current, True

    def add_output(self, stream: int, data: bytes) -> None:
        assert self.running
        self._updates.append(TaskOutput(self.running.attempt, self.running.task, stream, data))
        self._unstored_bytes += len(data)

    def end(
        self, outcome: TaskOutcome, code: int, usage: _Usage = (0.0, 0.0, 0), detail: str = ""
    ) -> None:
        """Records the running task's end. If it was told to stop, that is its outcome."""
        assert self.running
        order, outcome = self.running, self.stop_as or outcome
        self._updates.append(TaskEnded(order.attempt, order.task, outcome, code, *usage, detail))
        self.running = self.stop_as = self._progress = None

    def updates_due_at(self) -> float:
        """The time at which `take_updates` should next be called."""
        has_unsent = self._sent < self._stored + len(self._updates)
        if self._must_report or (has_unsent and (self.is_backed_up or not self.running)):
            return float("-inf")
        return self._sent_at + BATCH_S if has_unsent else float("inf")

    def take_updates(self, now: float) -> TaskUpdates:
        open_orders = None
        if self._must_list_orders:
            queued = tuple(order for order, _ in self._waiting)
            open_orders = (self.running, *queued) if self.running else queued
        first_index, items = self._sent, tuple(self._updates[self._sent - self._stored :])
        self._sent, self._sent_at = first_index + len(items), now
        self._must_report = self._must_list_orders = False
        return TaskUpdates(self._last_attempt, first_index, items, open_orders, self._progress)

    def _discard_stored(self, stored: int) -> None:
        count = max(0, min(stored - self._stored, len(self._updates)))
        done = self._updates[:count]
        self._unstored_bytes -= sum(len(each.data) for each in done if isinstance(each, TaskOutput))
        del self._updates[:count]
        self._stored += count
        self._sent = max(self._sent, self._stored)

    def _withdraw(self, attempts: set[int]) -> None:
        gone = [order for order, _ in self._waiting if order.attempt in attempts]
        self._updates += [TaskEnded(order.attempt, order.task, "withdrawn", 0) for order in gone]
        self._waiting = deque(each for each in self._waiting if each[0].attempt not in attempts)
        self._staged = {a: each for a, each in self._staged.items() if a not in attempts}
