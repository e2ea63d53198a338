"""Commands for jobs: `run`, `submit`, `jobs`, `wait`, `logs`, `cancel`, `retry`."""

import contextlib
import json
import os
import signal
import threading
from typing import Any

import click

from rackbank.clients.cli import job_tables, options, output
from rackbank.clients.cli.job_output import ProgressLine, print_job_output
from rackbank.clients.cli.output import note, print_json, printable, warn
from rackbank.clients.work.jobs import Jobs, Output
from rackbank.common.aliases import Json
from rackbank.common.errors import BadInput, Failure, RackbankError
from rackbank.common.serialization import as_dict, tag_of
from rackbank.scheduling import limits

_tag_option = options.flag("--tag", help="Start each line with its task's number.")

_PLACES = "a hostlist, or a domain such as /dc1/r7"
_time_limit_option = click.option(
    "--time-limit", metavar="TIME", help="For each attempt: seconds, 2h, HH:MM:SS or D-HH:MM:SS."
)
_after_option = click.option(
    "--after", multiple=True, metavar="ID", help="Start once this job has succeeded, or else fail."
)
_max_failures_option = options.count_option(
    "--max-failures", limits.TASKS_MAX, help="Stop the job once so many tasks have failed."
)
_job_options = options.combine(
    options.class_option,
    options.count_option("--tasks", limits.TASKS_MAX, default=1, help="In all, or for each input."),
    options.file_option(
        "--each", help="A task for each line, which replaces {} in COMMAND. - is standard input."
    ),
    click.option(
        "--input",
        "inputs",
        multiple=True,
        metavar="PATH_OR_URL",
        callback=lambda _context, _option, given: given or None,
        help="A file, or a folder of them. Tasks run near theirs, and read $RACKBANK_INPUT.",
    ),
    options.flag("--exact-blocks", help="Cut inputs at their blocks' bytes, and not at line ends."),
    click.option(
        "--output",
        metavar="PATH_OR_URL",
        help="A folder for what each task writes to $RACKBANK_OUTPUT.",
    ),
    options.flag(
        "--speculate", help="Run a straggler a second time elsewhere; the first to finish counts."
    ),
    options.cpus_option(
        help="For each task. Default: one, or a whole node where nodes are smaller."
    ),
    click.option(
        "--memory", metavar="SIZE", help="Each task's limit. Default: in proportion to its CPUs."
    ),
    options.count_option(
        "--retries",
        limits.RETRIES_MAX,
        low=0,
        default=0,
        help="For each task that fails. Being preempted or lost with a node uses none.",
    ),
    _max_failures_option,
    _time_limit_option,
    _after_option,
    options.count_option("--parallel", limits.LEASES_MAX, help="At most so many at once."),
    options.flag("--together", help="Start all at once, close together, or none."),
    click.option("--prefer", multiple=True, metavar="PLACE", help=f"Try here first: {_PLACES}."),
    click.option("--only", multiple=True, metavar="PLACE", help="Run nowhere else."),
    options.node_label_option,
    click.option("--name", help="For `jobs` to show. Default: the program's."),
    click.option("--chdir", "directory", metavar="DIR", help="Where tasks run. Default: here."),
    options.flag("--unchecked", help="The program, directory or data is only on the nodes."),
    options.cluster_option,
    click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED),
)

_CANCELLED_AT_ONCE = 16


def _raise_unless_succeeded(job: Json) -> None:
    if job["state"] == "cancelled":
        raise Failure(f"job {job['id']} was cancelled")
    if job["state"] == "failed":
        failed = f"{job['failed']:,} of {output.counted(job['tasks'], 'task')} failed; "
        if left := job["tasks"] - job["succeeded"] - job["failed"]:
            failed = f"{failed[:-2]}, so {left:,} didn't finish; "
        several = failed if job["tasks"] > 1 and job["failed"] else ""
        hint = f"; see `rackbank jobs {job['id']} --failed`, and `retry`" if several else ""
        raise Failure(f"job {job['id']}: {several}{printable(job['failure'])}{hint}")


@click.command(context_settings={"allow_interspersed_args": False})
@_job_options
@_tag_option
def run(folder: str | None, tag: bool, **flags: Any) -> None:
    """Run COMMAND as tasks on the cluster, and show their output.

    It exits with 0 if all succeed. Each task has your environment, with its number, from 0, in
    RACKBANK_TASK. An interrupt cancels the job.

    \b
    Example:
      rackbank run --class batch --tasks 4 -- printenv RACKBANK_TASK RACKBANK_NODE
    """
    if flags["each"] is not None:  # Before signals are caught, as standard input may never end.
        from rackbank.clients.work.sweeps import read_lines

        flags["each"] = read_lines(flags["each"])
    jobs, interrupt = Jobs(folder), _InterruptHandler()
    submitted = jobs.submit(**flags)
    interrupt.cancel_on_signal(jobs, job := submitted["id"])
    warn(*submitted["warnings"])
    try:
        ended = print_job_output(jobs, job, follow=True, tag=tag)
    except OSError:  # Its output has nowhere to go.
        jobs.cancel(job)
        raise
    if interrupt.received.is_set():
        raise click.Abort
    _raise_unless_succeeded(ended)


class _InterruptHandler:
    """The first signal to `run` cancels the job, whose output is still shown. The second exits."""

    def __init__(self) -> None:
        self.received = threading.Event()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._on_signal)

    def cancel_on_signal(self, jobs: Jobs, job: str) -> None:
        """Starts a thread that cancels the job once a signal has been received."""

        def cancel() -> None:
            self.received.wait()
            with contextlib.suppress(OSError):  # The terminal may have gone.
                note(f"rackbank: cancelling job {job}")
            try:
                jobs.cancel(job)
            except RackbankError as error:
                warn(f"job {job} may go on: {error}")
                os.kill(os.getpid(), signal.SIGTERM)

        threading.Thread(target=cancel, daemon=True).start()

    def _on_signal(self, *_: object) -> None:
        if self.received.is_set():
            raise KeyboardInterrupt
        self.received.set()


@click.command(context_settings={"allow_interspersed_args": False})
@_job_options
@options.json_option
def submit(folder: str | None, as_json: bool, **flags: Any) -> None:
    """Store a job for the cluster to run, and print its id.

    \b
    Example:
      rackbank submit --class batch --tasks 100 -- sleep 1
    """
    _print_submitted(Jobs(folder).submit(**flags), as_json)


@click.command()
@click.argument("job", metavar="ID")
@options.cpus_option(help="For each task, instead of the job's.")
@click.option("--memory", metavar="SIZE", help="Each task's limit, instead of the job's.")
@options.count_option("--retries", limits.RETRIES_MAX, low=0, help="For each task that fails.")
@_max_failures_option
@_time_limit_option
@_after_option
@click.option(
    "--force", is_flag=True, help="Even if your environment differs, or an --after job failed."
)
@options.cluster_and_json
def retry(job: str, folder: str | None, as_json: bool, **flags: Any) -> None:
    """Submit a job's tasks that failed or never ran, and print the new job's id.

    They keep their numbers, lines, command and environment. A flag replaces the job's own.

    \b
    Example:
      id=$(rackbank submit --class batch --tasks 3 -- false)
      rackbank wait $id || rackbank retry $id
    """
    _print_submitted(Jobs(folder).retry(job, **flags), as_json)


def _print_submitted(job: Json, as_json: bool) -> None:
    output.print_result(job, job["id"], as_json)
    warn(*job["warnings"])
    if (stored := len(job["holders"])) < limits.REPLICAS:
        warn(f"only {output.counted(stored, 'member')} could store it, so it needs them all")


@click.command()
@click.argument("job", metavar="[ID]", required=False)
@options.count_option("--limit", limits.UNFINISHED_JOBS_MAX, default=100)
@click.option("--user", metavar="NAME", help="Only this user's.")
@options.flag("--failed", help="Only jobs with failures; or with ID, list its failed tasks.")
@options.cluster_and_json
def jobs(
    job: str | None, limit: int, user: str | None, failed: bool, folder: str | None, as_json: bool
) -> None:
    """List the jobs that wait or run, the latest that have finished, and leases; or show one job.

    \b
    Example:
      rackbank jobs
    """
    client = Jobs(folder)
    if job is None:
        found = client.latest(limit, user=user, failed=failed)
        data = {"jobs": found, "leases": [] if failed else client.leases(limit, user=user)}
    elif user is not None:
        raise BadInput("--user selects among all jobs, so drop either it or the job's id")
    else:
        data = {"jobs": [client.status(job)]} | ({"failed": client.failures(job)} if failed else {})
    if as_json:
        print_json(data)
    elif job is None:
        job_tables.print_jobs(data, limit, is_filtered=failed or user is not None)
    elif failed:
        job_tables.print_failures(data["jobs"][0], data["failed"])
    else:
        job_tables.print_job(data["jobs"][0])


@click.command()
@click.argument("job", metavar="ID")
@click.option("--timeout", type=options.DURATION, help="Give up after this long. The job goes on.")
@options.cluster_and_json
def wait(job: str, timeout: float | None, folder: str | None, as_json: bool) -> None:
    """Wait for a job to finish, and exit with 0 if all its tasks succeeded.

    \b
    Example:
      rackbank wait $(rackbank submit --class batch -- sleep 2)
    """
    progress_line = ProgressLine()
    try:
        ended = Jobs(folder).wait(job, timeout, progress_line.show)
    except TimeoutError as error:
        raise Failure(str(error)) from None
    finally:
        progress_line.clear()
    if as_json:
        print_json(ended)
    _raise_unless_succeeded(ended)


@click.command()
@click.argument("job", metavar="ID")
@options.flag("-f", "--follow", help="Go on until the job has finished.")
@click.option("--task", type=click.IntRange(0), metavar="N", help="Only this task's.")
@_tag_option
@options.cluster_option
@options.flag("--json", "as_json", help="Print output and results as JSON lines.")
def logs(
    job: str, follow: bool, task: int | None, tag: bool, folder: str | None, as_json: bool
) -> None:
    """Print what a job's tasks have printed, each stream to its own.

    \b
    Example:
      rackbank logs -f $(rackbank submit --class batch --tasks 3 -- hostname)
    """
    found = {} if task is None else Jobs(folder).status(job)
    if found and task >= found["tasks"] and not found.get("retry_of"):  # A retry's have gaps.
        tasks = output.counted(found["tasks"], "task")
        raise BadInput(f"--task: the job has {tasks}, numbered from 0")
    if not as_json:
        print_job_output(Jobs(folder), job, follow=follow, tag=tag, task=task)
        return
    for each in Jobs(folder).logs(job, follow=follow):
        if task in (None, each.task):
            line = {"kind": tag_of(type(each)).lower(), **as_dict(each)}
            if isinstance(each, Output):
                line["text"] = line.pop("data").decode(errors="surrogateescape")
            click.echo(json.dumps(line))


@click.command()
@click.argument("ids", metavar="ID...", nargs=-1, required=True)
@options.cluster_and_json
def cancel(ids: tuple[str, ...], folder: str | None, as_json: bool) -> None:
    """Stop jobs, and return once their tasks have ended.

    Tasks get SIGTERM, and SIGKILL three seconds later.

    \b
    Example:
      rackbank cancel $(rackbank submit --class batch -- sleep 600)
    """
    from concurrent.futures import ThreadPoolExecutor

    client = Jobs(folder)
    running = {job: client.status(job)["running"] for job in ids}  # A bad id cancels nothing.
    results: dict[str, Json] = {}
    with ThreadPoolExecutor(_CANCELLED_AT_ONCE) as pool:
        # Cancel waiting jobs first, or they would start in the room that the others leave.
        for is_busy in (False, True):
            batch = [job for job in running if bool(running[job]) == is_busy]
            results |= zip(batch, pool.map(client.cancel, batch), strict=True)
    ended = [results[job] for job in running]
    if as_json:
        print_json({"jobs": ended})
    for each in ended:
        if each["state"] != "cancelled":
            note(f"Job {each['id']} had already {each['state']}.")
