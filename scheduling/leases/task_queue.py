"""The work in one lease: what it has been told to run, and the news that nobody has stored yet.

A lease runs one task at a time. Its owner repeats every open order until it hears how that ended,
and the queue repeats its news until the owner has stored them. So either side may miss a message,
the agent between them may restart, and another owner may take over.

This runs in the lease's own small process, and so imports next to nothing.
"""

from collections import deque
from typing import Literal, NamedTuple

from rackbank.common.serialization import serialized_as
from rackbank.scheduling.staging.inputs import StagingRequest, StagingResult

TaskOutcome = Literal[
    "exited",
    "signalled",
    "out_of_memory",
    "timed_out",
    "not_started",
    "killed",
    "preempted",
    "withdrawn",
    "lost",
    "unwritten",
]
OrderAction = Literal["run", "withdraw", "kill"]

UNSTORED_BYTES_MAX = 1 << 20
UNSTORED_UPDATES_MAX = 4096
"""Beyond either, the work waits for its owner."""
BATCH_S = 0.05
"""News is sent this often while there is more to do. Longer makes brief tasks cheaper."""


class TaskCommand(NamedTuple):
    argv: tuple[bytes, ...]
    environment: dict[bytes, bytes]
    directory: bytes
    time_limit_s: float | None = None
    umask: int = 0o022
    is_watched: bool = False
    """Whether its tasks' progress is to be told."""


class TaskOrder(NamedTuple):
    attempt: int
    """Rises with each order, from one owner to the next too."""
    task: int
    action: OrderAction = "run"
    """To withdraw a task leaves it alone if it has begun."""
    staging: StagingRequest | None = None


@serialized_as("Printed")
class TaskOutput(NamedTuple):
    attempt: int
    task: int
    stream: int
    data: bytes


@serialized_as("Ended")
class TaskEnded(NamedTuple):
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
    epoch: int
    received: int
    stored: int
    """Both count the lease's news from its start."""
    orders: tuple[TaskOrder, ...] = ()
    command: TaskCommand | None = None
    """For the new orders. Without one, they have that of the last."""
    repeat: bool = False


class TaskProgress(NamedTuple):
    attempt: int
    fraction: float


@serialized_as(
    last_attempt="highest",
    first_index="skipped",
    items="news",
    open_orders="unended",
    progress="pulse",
)
class TaskUpdates(NamedTuple):
    last_attempt: int
    """The last attempt that was taken."""
    first_index: int
    """How many news came before these."""
    items: tuple[TaskUpdate, ...]
    open_orders: tuple[TaskOrder, ...] | None = None
    """Only in answer to `repeat`."""
    progress: TaskProgress | None = None


class TaskQueue:
    def __init__(self) -> None:
        self.running: TaskOrder | None = None
        self.stop_as: TaskOutcome | None = None
        """Set once the running task is to be ended."""
        self._waiting: deque[tuple[TaskOrder, TaskCommand]] = deque()
        self._command: TaskCommand | None = None
        self._supplies: dict[int, dict[str, str]] = {}
        self._pulse: TaskProgress | None = None
        self._news: list[TaskUpdate] = []
        self._epoch = self._highest = self._stored = self._sent = self._unstored_bytes = 0
        self._is_evicted = self._owes_answer = self._owes_orders = False
        self._sent_at = float("-inf")

    @property
    def is_backed_up(self) -> bool:
        return self._unstored_bytes > UNSTORED_BYTES_MAX or len(self._news) > UNSTORED_UPDATES_MAX

    def instruct(self, instruction: RunnerInstruction) -> None:
        if instruction.epoch < self._epoch:
            return
        self._epoch = instruction.epoch
        self._forget(instruction.stored)
        if instruction.command:
            self._command, self._owes_answer = instruction.command, True
        if instruction.repeat:
            self._sent = max(self._stored, min(self._sent, instruction.received))
            self._owes_answer = self._owes_orders = True
        unwanted = set()
        for order in instruction.orders:
            if order.attempt > self._highest and self._command:
                self._highest = order.attempt
                self._waiting.append((order, self._command))
            if order.action != "run" or self._is_evicted:
                unwanted.add(order.attempt)
            if order.action == "kill" and self.running and self.running.attempt == order.attempt:
                self.stop("killed")
        if unwanted:
            self._withdraw(unwanted)

    def on_staged(self, attempt: int, supplies: StagingResult) -> None:
        """A task that has a provision waits for this."""
        for order, command in list(self._waiting):
            if order.attempt == attempt and supplies.fault:
                self._waiting.remove((order, command))
                outcome: TaskOutcome = "lost" if supplies.is_nodes_fault else "not_started"
                self._news.append(
                    TaskEnded(attempt, order.task, outcome, 127, detail=supplies.fault)
                )
            elif order.attempt == attempt:
                self._supplies[attempt] = supplies.variables

    def evict(self) -> None:
        self._is_evicted = True
        self._withdraw({order.attempt for order, _ in self._waiting})
        self.stop("preempted")

    def stop(self, outcome: TaskOutcome) -> None:
        if self.running:
            self.stop_as = self.stop_as or outcome

    def start_next(self) -> tuple[TaskOrder, TaskCommand, dict[str, str]] | None:
        """The next task, if one may start now, with the variables that it was supplied."""
        if self.running or not self._waiting or self.is_backed_up:
            return None
        if (first := self._waiting[0][0]).staging and first.attempt not in self._supplies:
            return None
        self.running, command = self._waiting.popleft()
        return self.running, command, self._supplies.pop(first.attempt, {})

    def report_progress(self, progress: float) -> None:
        assert self.running
        if (pulse := TaskProgress(self.running.attempt, progress)) != self._pulse:
            self._pulse, self._owes_answer = pulse, True

    def add_output(self, stream: int, data: bytes) -> None:
        assert self.running
        self._news.append(TaskOutput(self.running.attempt, self.running.task, stream, data))
        self._unstored_bytes += len(data)

    def end(
        self,
        outcome: TaskOutcome,
        code: int,
        usage: tuple[float, float, int] = (0.0, 0.0, 0),
        detail: str = "",
    ) -> None:
        """A task that was told to stop didn't finish, whatever it exits with."""
        assert self.running
        attempt, task = self.running[:2]
        self._news.append(TaskEnded(attempt, task, self.stop_as or outcome, code, *usage, detail))
        self.running = self.stop_as = self._pulse = None

    def updates_due_at(self) -> float:
        """When there is next something to send."""
        has_news = self._sent < self._stored + len(self._news)
        if self._owes_answer or (has_news and (self.is_backed_up or not self.running)):
            return float("-inf")
        return self._sent_at + BATCH_S if has_news else float("inf")

    def take_updates(self, now: float) -> TaskUpdates:
        unended = None
        if self._owes_orders:
            queued = tuple(order for order, _ in self._waiting)
            unended = (self.running, *queued) if self.running else queued
        skipped, news = self._sent, tuple(self._news[self._sent - self._stored :])
        self._sent, self._sent_at = skipped + len(news), now
        self._owes_answer = self._owes_orders = False
        return TaskUpdates(self._highest, skipped, news, unended, self._pulse)

    def _forget(self, stored: int) -> None:
        count = max(0, min(stored - self._stored, len(self._news)))
        done = self._news[:count]
        self._unstored_bytes -= sum(len(each.data) for each in done if isinstance(each, TaskOutput))
        del self._news[:count]
        self._stored += count
        self._sent = max(self._sent, self._stored)

    def _withdraw(self, attempts: set[int]) -> None:
        gone = [order for order, _ in self._waiting if order.attempt in attempts]
        self._news += [TaskEnded(order.attempt, order.task, "withdrawn", 0) for order in gone]
        self._waiting = deque(each for each in self._waiting if each[0].attempt not in attempts)
        self._supplies = {a: each for a, each in self._supplies.items() if a not in attempts}
