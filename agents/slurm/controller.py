"""A cache of what slurmctld says of each job, which never delays a period.

A job's environment and command line are its user's to change, so only the controller is believed.
A running job keeps its user, account and partition, so each job is asked about once, by `squeue`
in a thread. The whole process shares one cache, `controller`.
"""

import contextlib
import os
import random
import secrets
import shutil
import subprocess
import threading
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

from rackbank.common.errors import Failure

JOBS_MAX = 20_000
"""The size of the cache. The least recently used job is evicted."""
QUERY_S = 0.25
"""The least time between two queries about one job each, which cost the controller little."""
LISTING_S = 30.0
"""The least time between two listings, for each of which the controller sends its whole queue."""
SINGLE_JOBS_MAX = 32
"""If more jobs than this wait, one listing takes the place of a query for each."""
RETRY_S_MAX = 300.0
"""After a failure, or for a job that Slurm doesn't know, the wait doubles up to this."""
TIMEOUT_S = 30.0
_USUAL_FOLDERS = "/usr/bin:/usr/local/bin:/opt/slurm/bin:/cm/shared/apps/slurm/current/bin"


class ListedJob(NamedTuple):
    """One job, as `squeue` lists it."""

    id: str
    uid: int
    account: str
    partition: str


def squeue(jobs: Collection[str]) -> dict[str, ListedJob]:
    """Asks about jobs by number or by SLUID. Those that Slurm doesn't know are left out."""
    folders = f"{os.environ.get('PATH', os.defpath)}:{_USUAL_FOLDERS}"
    if not (program := shutil.which("squeue", path=folders)):
        raise Failure("squeue isn't on the agent's PATH")
    # Unless Slurm enforces associations, an account is any text, so it could hold a forged row.
    # The mark between fields can't be guessed, and other users can't read an environment.
    mark = f"|{secrets.token_hex(8)}|"
    environment = {k: v for k, v in os.environ.items() if not k.startswith("SQUEUE_")}
    command = [program, "--noheader", "--all", "--local", "--states=all"]
    if all(map(str.isdigit, jobs)):
        command.append(f"--jobs={','.join(jobs)}")
        environment["SQUEUE_FORMAT"] = mark.join(["%A", "%A", "%U", "%a", "%P", ""])
    else:
        fields = "Sluid", "JobID", "UserID", "Account", "Partition"
        environment["SQUEUE_FORMAT2"] = ",".join(f"{field}:{mark}" for field in fields)
    try:
        done = subprocess.run(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=TIMEOUT_S,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise Failure(f"squeue gave no answer in {TIMEOUT_S:g} s") from None
    except OSError as error:
        raise Failure(f"squeue can't be run: {error.strerror}") from None
    if done.returncode and b"Invalid job id" not in done.stderr:
        words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2][:200]
        raise Failure(f"squeue failed: {words or f'exit status {done.returncode}'}")
    values, found = [each.strip() for each in os.fsdecode(done.stdout).split(mark)], {}
    for sluid, number, uid, account, partition in zip(*[iter(values)] * 5, strict=False):
        for key in (sluid, number):
            if key in jobs and uid.isdecimal():
                named = "" if account == "(null)" else account
                found[key] = ListedJob(number, int(uid), named, partition)
    return found


@dataclass(slots=True)
class _Entry:
    """One job in the cache."""

    record: ListedJob | None = None
    is_wanted: bool = False
    retry_at: float = 0.0
    retry_s: float = 1.0


class SlurmJobCache:
    """What `squeue` said of each job that this process asked about. Any thread may use it."""

    def __init__(
        self,
        ask: Callable[[Collection[str]], dict[str, ListedJob]] = squeue,
        clock: Callable[[], float] = time.monotonic,
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        self._ask, self._clock, self._sleep = ask, clock, sleep
        self._entries: dict[str, _Entry] = {}
        self._lock, self.is_asking = threading.Lock(), False
        self._listing_at, self._pause_s = 0.0, QUERY_S
        self.version = 0
        self.problem = ""
        """Why the last query failed, if it did."""
        self._reported = ""

    def job(self, key: str) -> ListedJob | None:
        """A job by number or by SLUID, or None until Slurm has answered. Asks if that is due."""
        with self._lock:
            entry = self._entries[key] = self._entries.pop(key, _Entry())
            if len(self._entries) > JOBS_MAX:
                del self._entries[next(iter(self._entries))]
            entry.is_wanted = not entry.record and self._clock() >= entry.retry_at
            if entry.is_wanted and not self.is_asking:
                with contextlib.suppress(RuntimeError):  # No thread to spare; the next call tries.
                    threading.Thread(target=self._work, daemon=True).start()
                    self.is_asking = True
        return entry.record

    def ask_now(self) -> None:
        """Asks about all the wanted jobs at once, unless Slurm has just failed. It blocks."""
        with self._lock:
            wanted = [key for key, each in self._entries.items() if each.is_wanted]
        if wanted and not self.problem:
            self._query(wanted)

    def new_problem(self) -> str:
        """`problem`, if it has changed since the last call."""
        before, self._reported = self._reported, self.problem
        return self._reported if self._reported != before else ""

    def forget(self, key: str) -> None:
        """Drops a job that has been requeued, since it may have been changed while it waited."""
        with self._lock:
            self._entries.pop(key, None)

    def _work(self) -> None:
        while (keys := self._next_query()) is not None:
            if keys:
                self._query(keys)
            self._sleep(self._pause_s * random.uniform(1.0, 1.2))  # Nodes fall out of step.

    def _next_query(self) -> list[str] | None:
        """The jobs to ask about now, or None if none is wanted."""
        with self._lock:
            wanted = [key for key, each in self._entries.items() if each.is_wanted]
            self.is_asking, numbers = bool(wanted), [key for key in wanted if key.isdigit()]
            is_worth_listing = len(wanted) > SINGLE_JOBS_MAX or len(numbers) < len(wanted)
            if is_worth_listing and self._clock() >= self._listing_at:
                self._listing_at = self._clock() + LISTING_S
                return wanted
            return numbers[:1] if wanted else None

    def _query(self, keys: list[str]) -> None:
        try:
            found, problem = self._ask(keys), ""
        except Failure as error:
            found, problem = {}, str(error)
        with self._lock:
            self._pause_s = min(max(2 * self._pause_s, 1.0), LISTING_S) if problem else QUERY_S
            self.version += bool(found) or problem != self.problem
            self.problem = problem
            for key in keys:
                if entry := self._entries.get(key):
                    entry.record, entry.is_wanted = found.get(key, entry.record), False
                    entry.retry_at = self._clock() + entry.retry_s
                    entry.retry_s = min(2 * entry.retry_s, RETRY_S_MAX)


controller = SlurmJobCache()
