"""Commands that start and follow jobs: `run`, `submit`, `jobs`, `wait`, `logs` and `cancel`."""

import contextlib
import json
import os
import signal
import threading
import time
from typing import Any

import click

from rackbank.clients.cli import options, output
from rackbank.clients.cli.job_output import ProgressLine, print_job_output
from rackbank.clients.cli.output import note, print_json, print_table, printable, warn
from rackbank.clients.work.jobs import Jobs, Output
from rackbank.common.aliases import Json
from rackbank.common.errors import BadInput, Failure, RackbankError
from rackbank.common.serialization import as_dict, tag_of
from rackbank.scheduling import limits
from rackbank.scheduling.resources import format_bytes

_tag_option = options.flag("--tag", help="Start each line with its task's number.")

_PLACES = "a hostlist, or a domain such as /dc1/r7"
_job_options = options.combine(
    options.class_option,
    options.count_option("--tasks", limits.TASKS_MAX, default=1, help="In all, or for each input."),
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
    click.option(
        "--time-limit", type=options.DURATION, help="For each attempt: seconds, or such as 2h."
    ),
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
        several = failed if job["tasks"] > 1 and job["failed"] else ""
        raise Failure(f"job {job['id']}: {several}{printable(job['failure'])}")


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
    job = Jobs(folder).submit(**flags)
    output.print_result(job, job["id"], as_json)
    warn(*job["warnings"])
    if (stored := len(job["holders"])) < limits.REPLICAS:
        warn(f"only {output.counted(stored, 'member')} could store it, so it needs them all")


@click.command()
@click.argument("job", metavar="[ID]", required=False)
@options.count_option("--limit", limits.UNFINISHED_JOBS_MAX, default=100)
@options.cluster_and_json
def jobs(job: str | None, limit: int, folder: str | None, as_json: bool) -> None:
    """List the jobs that wait or run, and the latest that have finished; or show one.

    \b
    Example:
      rackbank jobs
    """
    found = Jobs(folder).latest(limit) if job is None else [Jobs(folder).status(job)]
    if as_json:
        print_json({"jobs": found})
        return
    if not found:
        note("There are no jobs. Start one with `rackbank run` or `rackbank submit`.")
        return
    header = ["ID", "NAME", "USER", "CLASS", "STATE", "DONE", "FAILED", "RUNNING", "AGE", "WHY"]
    print_table(header, [_job_row(each) for each in found], "<<<<<>>>><")
    if len(found) == limit and job is None:
        note(f"These are only {limit:,}; see more with --limit.")
    if job is not None:
        (one,) = found
        master = f", with its master on {one['master']}" if one["master"] else ""
        click.echo(f"\nStored on {printable(', '.join(one['holders']) + master)}.")
        if one["peak_bytes"]:
            used = f"{one['cpu_s']:,.1f} CPU-seconds, and up to {format_bytes(one['peak_bytes'])}"
            click.echo(f"Tasks that have ended used {used}.")


def _job_row(job: Json) -> list[str]:
    return [
        *(job[key] for key in ("id", "name", "user", "class", "state")),
        f"{job['succeeded'] + job['failed']}/{job['tasks']}",
        str(job["failed"]),
        str(job["running"]),
        _format_age(time.time() - job["submitted_at"]),
        job["reason"] or job["failure"],
    ]


def _format_age(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f}{unit}"
    return f"{max(0, seconds):.0f}s"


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
    if task is not None and task >= (tasks := Jobs(folder).status(job)["tasks"]):
        raise BadInput(f"--task: the job has {output.counted(tasks, 'task')}, numbered from 0")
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
