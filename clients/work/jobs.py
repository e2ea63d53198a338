"""`Jobs`, the Python API for submitting jobs and following their progress and output.

A job is an array of tasks that run one command. The cluster stores the job on several members, and
runs it whether or not the submitting program stays.
"""

import math
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

from rackbank.agents.folders import find_cluster
from rackbank.agents.network.local_client import ask_about_jobs
from rackbank.clients.work import arguments
from rackbank.clients.work.arguments import Argument, Duration, Memory, build_command, check_integer
from rackbank.common.aliases import Json, PathLike
from rackbank.common.errors import BadInput, Failure, listed, quoted
from rackbank.scheduling import limits
from rackbank.scheduling.jobs import journal, sweeps
from rackbank.scheduling.leases.task_queue import TaskCommand, TaskEnded, TaskOutput
from rackbank.scheduling.resources import Resources

ProgressCallback = Callable[[Json], None]
"""Called with the job, as it is after each poll."""
FINAL_STATES = ("succeeded", "failed", "cancelled")
AGENT_RETURN_TIMEOUT_S = 120.0
"""How long `wait` and `logs` keep trying while this machine's agent is down."""
_POLL_S = 0.05
_LONG_POLL_S = 3.0
"""The longest that a job's replica delays its reply while nothing changes."""


@dataclass(frozen=True)
class Output:
    """A piece of what a task printed. `stream` is 1 for stdout, and 2 for stderr."""

    task: int
    attempt: int
    node: str
    stream: int
    data: bytes


@dataclass(frozen=True)
class Result:
    """How one attempt at a task ended."""

    task: int
    attempt: int
    node: str
    outcome: str
    """`exited`, `signalled`, `out_of_memory`, `timed_out`, `not_started`, `killed`, `preempted`,
    `lost` or `unwritten`."""
    code: int
    """The exit status, or the signal."""
    seconds: float
    cpu_seconds: float
    peak_memory: int
    text: str
    """The outcome in words, for messages."""
    counts: bool = True
    """False if the task will be attempted again."""

    @property
    def succeeded(self) -> bool:
        return self.outcome == "exited" and self.code == 0


def result_of(ended: TaskEnded, node: str, *, counts: bool = True) -> Result:
    """Converts a node's report of a task's end to the public `Result`."""
    usage = ended.seconds, ended.cpu_s, ended.peak_bytes
    text = journal.describe_outcome(ended)
    return Result(ended.task, ended.attempt, node, ended.outcome, ended.code, *usage, text, counts)


class Jobs:
    """A client for a cluster's jobs. Every method blocks, and may raise `BadInput` or `Failure`.

    A job is returned as a dict, with the same keys as in `rackbank jobs --json`.
    """

    def __init__(self, folder: PathLike | None = None) -> None:
        self.folder: Path = find_cluster(folder)

    def submit(
        self,
        service_class: str,
        command: Sequence[Argument],
        *,
        tasks: int = 1,
        cpus: float | None = None,
        memory: Memory | None = None,
        retries: int = 0,
        time_limit: Duration | None = None,
        parallel: int | None = None,
        together: bool = False,
        prefer: str | Iterable[str] = (),
        only: str | Iterable[str] = (),
        labels: str | Iterable[str] = (),
        name: str | None = None,
        environment: Mapping[str, str] | None = None,
        directory: Argument | None = None,
        unchecked: bool = False,
        inputs: Argument | Iterable[Argument] | None = None,
        output: Argument | None = None,
        speculate: bool = False,
        exact_blocks: bool = False,
        each: Argument | Iterable[Argument] | None = None,
        after: str | Iterable[str] = (),
        max_failures: int | None = None,
    ) -> Json:
        """Submits a job, and returns it once the cluster has stored it.

        The keywords are the flags of `rackbank submit`. The job has an `id`, and `warnings` about
        its inputs. `each` is a file's path, or the lines themselves.
        """
        is_unknown = unchecked or bool(each is not None and command and "{}" in str(command[0]))
        checked = build_command(command, environment, directory, time_limit, unchecked=is_unknown)
        size = arguments.check_size(cpus, memory)
        job_name = os.fsencode(name) if name else checked.argv[0].rpartition(b"/")[2]
        at_once = limits.LEASES_MAX if parallel is None else parallel
        spec: Json = {
            "name": job_name.decode(errors="replace")[: limits.NAME_CHARS_MAX],
            "need": arguments.resource_request(service_class, size, prefer, only, labels, together),
            "command": checked._replace(is_watched=bool(speculate)),
            "tasks": check_integer("tasks", tasks, 1, limits.TASKS_MAX),
            "retries": check_integer("retries", retries, 0, limits.RETRIES_MAX),
            "parallel": check_integer("parallel", at_once, 1, limits.LEASES_MAX),
        }
        warnings: list[str] = []
        if inputs is not None or output is not None:
            from rackbank.clients.work.inputs import add_data  # Other jobs start sooner without it.

            warnings = add_data(
                self.folder, spec, inputs, output, unchecked=unchecked, exact_blocks=exact_blocks
            )
        if each is not None:
            from rackbank.clients.work.sweeps import add_lines

            add_lines(spec, each)
        return self._submit(spec | _conditions(after, max_failures), warnings)

    def retry(
        self,
        job: str,
        *,
        cpus: float | None = None,
        memory: Memory | None = None,
        retries: int | None = None,
        time_limit: Duration | None = None,
        after: str | Iterable[str] = (),
        max_failures: int | None = None,
        force: bool = False,
    ) -> Json:
        """Submits the tasks of a finished job that failed or never ran, and returns the new job.

        They keep their numbers and lines, and all else that no keyword replaces. Variables that
        were erased come from this process. Unless `force` is set, they must be as the job had them,
        and any job that this one had to run after, and that failed, must have been retried.
        """
        from rackbank.clients.work.sweeps import restore_environment

        found, spec = self._follow(job, "spec")
        job = found["id"]
        if spec is None:
            raise Failure(
                f"only {found['user']} may retry job {job}, and only if the members that store it "
                "are of release 0.6 or later"
            )
        if found["state"] not in FINAL_STATES:
            raise Failure(f"job {job} is still {found['state']}; `wait` for it, or `cancel` it")
        results = {each.task: each.succeeded for each in self._results(job)}
        done = {task for task, has_succeeded in results.items() if has_succeeded}
        selected = sweeps.unpack_numbers(spec["selected"], spec["tasks"]).decode()
        if not (left := [n for n, bit in enumerate(selected) if bit == "1" and n not in done]):
            raise Failure(f"every task of job {job} has succeeded, so there is nothing to retry")
        need, command = spec.pop("requires", None) or spec["need"], TaskCommand(*spec["command"])
        need["size"] = arguments.check_size(cpus, memory, Resources(*need["size"]))
        warnings: list[str] = []
        environment = restore_environment(job, command.environment, force=force)
        command = command._replace(environment=environment)
        if time_limit is not None:
            command = command._replace(time_limit_s=arguments.check_time_limit(time_limit))
        if retries is not None:
            spec["retries"] = check_integer("retries", retries, 0, limits.RETRIES_MAX)
        if spec.get("inputs"):
            from rackbank.clients.work.inputs import refresh_inputs

            warnings += refresh_inputs(self.folder, spec, left)
        spec |= {"need": need, "command": command, "retry_of": job}
        spec["selected"] = sweeps.pack_numbers(left, spec["tasks"])
        awaited = () if after or results else spec["after"]  # No task runs before they succeed.
        spec["after"] = self._still_awaited(job, awaited, force=force)
        return self._submit(spec | _conditions(after, max_failures), warnings)

    def latest(
        self, limit: int = 100, *, user: str | None = None, failed: bool = False
    ) -> list[Json]:
        """Returns the unfinished jobs and the most recently finished, the oldest first.

        `user` is a name or a uid. `failed` selects jobs that failed, or have a task that did.
        """
        return list(self._list(limit, user, failed=failed)["jobs"])

    def leases(self, limit: int = 100, *, user: str | None = None) -> list[Json]:
        """Returns the leases of each `Request`, `Framework` and Dask cluster that is open."""
        return list(self._list(limit, user, failed=False).get("leases", ()))

    def status(self, job: str) -> Json:
        """Returns a job. For its owner, it also has the `command` and the `directory`."""
        found, spec = self._follow(job, "command")
        if spec is None:
            return found
        argv, _, directory, *_ = spec["command"]
        return found | {"command": [*map(os.fsdecode, argv)], "directory": os.fsdecode(directory)}

    def failures(self, job: str) -> list[Json]:
        """Returns how each failed task ended, in order. With `each`, the owner gets its `line`."""
        _, spec = self._follow(job, "spec")
        failures = []
        for each in self._results(job):
            if not each.succeeded:
                line = sweeps.line_of(spec["lines"], each.task) if spec and spec["lines"] else None
                failures.append(asdict(each) | {"line": line and os.fsdecode(line)})
        return sorted(failures, key=lambda each: each["task"])

    def wait(
        self, job: str, timeout: Duration | None = None, progress: ProgressCallback | None = None
    ) -> Json:
        """Returns the job once it has finished, even if it failed; or raises `TimeoutError`."""
        timeout_s = arguments.timeout_seconds(timeout)
        deadline = time.monotonic() + (math.inf if timeout_s is None else timeout_s)
        for reply in self._poll(job, None, follow=True, until=deadline):
            if progress:
                progress(reply["job"])
            if reply["job"]["state"] in FINAL_STATES:
                break
            if time.monotonic() >= deadline:
                raise TimeoutError(f"job {job} is still {reply['job']['state']}")
        return dict(reply["job"])

    def logs(
        self, job: str, *, follow: bool = False, progress: ProgressCallback | None = None
    ) -> Iterator[Output | Result]:
        """Yields the tasks' output and results so far; with `follow`, until the job finishes.

        In a job that speculates, an attempt's output comes only when the attempt has ended, and is
        dropped if another attempt won.
        """
        buffered: dict[int, list[Output]] = {}
        for number, reply in enumerate(self._poll(job, 0, follow=follow)):
            if progress and number == 0:
                progress(reply["job"])
            speculates = reply["job"].get("speculate")
            for _, entry in journal.entries(reply["data"]):
                if isinstance(entry, journal.UpdatesReceived):
                    yield from _log_items(entry, buffered if speculates else None)
            if progress:
                progress(reply["job"])

    def cancel(self, job: str) -> Json:
        """Cancels a job, and returns it once its tasks have ended. A finished job is unchanged."""
        return ask_about_jobs(self.folder, "CancelJob", job=_parse_id(job))

    def _submit(self, spec: Json, warnings: list[str]) -> Json:
        if any(spec.get(key) for key in ("lines", "selected", "after", "max_failures")):
            spec["requires"] = spec.pop("need")  # So that an agent of release 0.5 refuses it.
        return ask_about_jobs(self.folder, "Submit", plan=spec) | {"warnings": warnings}

    def _list(self, limit: int, user: str | None, *, failed: bool) -> Json:
        check_integer("the limit", limit, 1, limits.UNFINISHED_JOBS_MAX)
        name = "" if user is None else os.fsencode(str(user)).decode(errors="replace")[:256]
        ask = partial(
            ask_about_jobs, self.folder, "ListJobs", user=name, failed=failed, is_paged=True
        )
        page = reply = ask(limit=limit)
        jobs = {job["id"]: job for job in page["jobs"]}
        while cursor := page.pop("cursor", None):
            page = ask(limit=limit - len(jobs), cursor=cursor)
            jobs |= {job["id"]: job for job in page["jobs"]}
        reply["jobs"] = [  # Release 0.5 ignores the filters.
            job
            for job in sorted(jobs.values(), key=lambda job: (job["submitted_at"], job["id"]))
            if name in ("", job["user"]) or name.isdecimal()
            if not failed or job["failed"] or job["state"] == "failed"
        ]
        return reply

    def _follow(self, job: str, detail: str) -> tuple[Json, Json | None]:
        """A job, and as much of its spec as `detail` asks for, if the caller owns it."""
        reply = ask_about_jobs(self.folder, "Follow", job=_parse_id(job), detail=detail)
        if "job" not in reply:
            raise Failure(_no_replica(job, reply))
        return dict(reply["job"]), reply.get("spec")

    def _results(self, job: str) -> Iterator[Result]:
        return (each for each in self.logs(job) if isinstance(each, Result) and each.counts)

    def _still_awaited(self, retrying: str, jobs: Sequence[str], *, force: bool) -> list[str]:
        """The dependencies of a retry. One that has failed gives way to its own latest retry."""
        known = (
            {each["id"]: each for each in self.latest(limits.UNFINISHED_JOBS_MAX)} if jobs else {}
        )
        retried = {each.get("retry_of"): job for job, each in known.items()}
        awaited = []
        for first in jobs:
            job = first
            while job in retried:
                job = retried[job]
            if job in known and known[job]["state"] not in ("failed", "cancelled"):
                awaited.append(job)
            elif job in known and not force:
                end = "failed" if known[job]["state"] == "failed" else "was cancelled"
                raise Failure(
                    f"job {retrying} must run after job {job}, which {end}; `rackbank retry {job}` "
                    "first, or name another with --after, or do without it with --force"
                )
            elif not force:
                raise Failure(
                    f"job {retrying} must run after job {job}, and no member knows how that ended; "
                    "name another with --after, or do without it with --force"
                )
        return awaited

    def _poll(
        self, job: str, offset: int | None, *, follow: bool, until: float = math.inf
    ) -> Iterator[Json]:
        """Polls a job. Each reply has its state, and the next part of its journal from `offset`.

        With an `offset` of None, the journal isn't read.
        """
        job, last, answered_at = _parse_id(job), None, time.monotonic()
        while True:
            asked_at = time.monotonic()
            try:
                wait = follow and last is not None and asked_at + _LONG_POLL_S < until
                reply = ask_about_jobs(self.folder, "Follow", job=job, offset=offset, wait=wait)
            except Failure:
                if not (follow and last) or time.monotonic() - answered_at > AGENT_RETURN_TIMEOUT_S:
                    raise
                time.sleep(10 * _POLL_S)
                continue
            answered_at = time.monotonic()
            if "job" not in reply:
                if not (follow and last):
                    raise Failure(_no_replica(job, reply))
                waiting = {"state": "waiting", "running": 0, "reason": _no_replica(job, reply)}
                yield {"job": last | waiting, "data": b""}
                continue
            last = reply["job"]
            yield reply
            offset = None if offset is None else offset + len(reply["data"])
            if offset is None or offset >= reply["committed"]:
                if not follow or last["state"] in FINAL_STATES:
                    return
                if (last["waiting"] and last["running"]) or asked_at + _LONG_POLL_S >= until:
                    time.sleep(max(0.0, asked_at + _POLL_S - time.monotonic()))


def _log_items(
    entry: journal.UpdatesReceived, buffered: dict[int, list[Output]] | None
) -> Iterator[Output | Result]:
    """Converts a journal entry to output and results.

    If `buffered` is given, each attempt's output waits there until the attempt has ended.
    """
    for item in entry.items:
        if isinstance(item, TaskOutput):
            output = Output(item.task, item.attempt, entry.node, item.stream, item.data)
            if buffered is None:
                yield output
            else:
                buffered.setdefault(item.attempt, []).append(output)
        elif isinstance(item, journal.JobNote):
            yield Output(-1, 0, entry.node, 2, f"rackbank: {item.text}\n".encode())
        else:
            earlier = buffered.pop(item.ended.attempt, []) if buffered else []
            if not isinstance(item, journal.AttemptSuperseded):
                yield from earlier
                yield result_of(item.ended, entry.node, counts=isinstance(item, journal.TaskResult))


def _conditions(after: str | Iterable[str], max_failures: int | None) -> Json:
    """The fields of a spec that say when a job starts and when it stops, if they are given."""
    texts = (text.strip().removeprefix("afterok:") for text in arguments.as_list(after))
    jobs = [*dict.fromkeys(_parse_id(job) for text in texts for job in re.split("[,:]", text))]
    check_integer("the number of jobs to wait for", len(jobs), 0, limits.DEPENDENCIES_MAX)
    fields: Json = {"after": jobs} if jobs else {}
    if max_failures is not None:
        fields["max_failures"] = check_integer("max_failures", max_failures, 1, limits.TASKS_MAX)
    return fields


def _parse_id(text: str) -> str:
    if not re.fullmatch(r"[0-9a-f]{10}", job := str(text).strip().lower()):
        raise BadInput(f"{quoted(text)} is not a job's id; `rackbank jobs` lists them")
    return job


def _no_replica(job: str, reply: Json) -> str:
    """The message for a job none of whose replicas answers."""
    return f"none of the members that store job {job} answers ({listed(reply['holders'])})"
