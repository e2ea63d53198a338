"""`rackbank run` and `rackbank submit`."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable
from typing import Any

import click

from rackbank.clients.cli import options
from rackbank.clients.cli.completion import class_option
from rackbank.clients.cli.output import count, note, print_result, warn
from rackbank.clients.cli.work.following import exit_as, tag_option
from rackbank.clients.cli.work.showing import stream
from rackbank.clients.work.jobs import Jobs
from rackbank.scheduling.limits import COPIES, LEASES_MAX, RETRIES_MAX, TASKS_MAX
from rackbank.topology.text.inputs import RackbankError

_PLACES = "a hostlist, or a domain such as /dc1/r7"
_JOB_FLAGS = [
    class_option,
    click.option(
        "--tasks",
        type=click.IntRange(1, TASKS_MAX),
        default=1,
        metavar="N",
        help="In all, or for each input.",
    ),
    click.option(
        "--input",
        "inputs",
        multiple=True,
        metavar="PATH_OR_URL",
        callback=lambda _context, _option, given: given or None,
        help="A file, or a folder of them. Tasks run near theirs, and read $RACKBANK_INPUT.",
    ),
    click.option(
        "--output",
        metavar="PATH_OR_URL",
        help="A folder for what each task writes to $RACKBANK_OUTPUT.",
    ),
    click.option(
        "--speculate",
        is_flag=True,
        help="Run a straggler a second time elsewhere; the first to finish counts.",
    ),
    click.option(
        "--cpus",
        type=options.Number(0.001, 1e6),
        help="For each task. Default: one, or a whole node where nodes are smaller.",
    ),
    click.option(
        "--memory", metavar="SIZE", help="Each task's limit. Default: in proportion to its CPUs."
    ),
    click.option(
        "--retries",
        type=click.IntRange(0, RETRIES_MAX),
        default=0,
        metavar="N",
        help="For each task that fails. Being preempted or lost with a node uses none.",
    ),
    click.option(
        "--time-limit", type=options.DURATION, help="For each attempt: seconds, or such as 2h."
    ),
    click.option(
        "--parallel",
        type=click.IntRange(1, LEASES_MAX),
        metavar="N",
        help="At most so many at once.",
    ),
    click.option("--together", is_flag=True, help="Start all at once, close together, or none."),
    click.option("--prefer", multiple=True, metavar="PLACE", help=f"Try here first: {_PLACES}."),
    click.option("--only", multiple=True, metavar="PLACE", help="Run nowhere else."),
    options.node_label_option,
    click.option("--name", help="For `jobs` to show. Default: the program's."),
    click.option("--chdir", "directory", metavar="DIR", help="Where tasks run. Default: here."),
    click.option(
        "--unchecked", is_flag=True, help="The program, directory or data is only on the nodes."
    ),
    options.cluster_option,
    click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED),
]


def _job_command(function: Callable[..., None]) -> click.Command:
    """Makes a command that takes all the flags of a job, as `run` and `submit` do."""
    for flag in reversed(_JOB_FLAGS):
        function = flag(function)
    return click.command(context_settings={"allow_interspersed_args": False})(function)


@_job_command
@tag_option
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
        ended = stream(jobs, job, follow=True, tag=tag)
    except OSError:  # Its output has nowhere to go.
        jobs.cancel(job)
        raise
    if interrupt.was_received:
        raise click.Abort
    exit_as(ended)


class _InterruptHandler:
    """Handles interrupts of `run`.

    The first signal cancels the job, whose remaining output is still shown. The second ends the
    command.
    """

    def __init__(self) -> None:
        self._received = threading.Event()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._on_signal)

    @property
    def was_received(self) -> bool:
        return self._received.is_set()

    def cancel_on_signal(self, jobs: Jobs, job: str) -> None:
        """Starts a thread that cancels the job once a signal has been received."""

        def cancel() -> None:
            self._received.wait()
            with contextlib.suppress(OSError):  # The terminal may have gone.
                note(f"rackbank: cancelling job {job}")
            try:
                jobs.cancel(job)
            except RackbankError as error:
                warn(f"job {job} may go on: {error}")
                os.kill(os.getpid(), signal.SIGTERM)

        threading.Thread(target=cancel, daemon=True).start()

    def _on_signal(self, *_: object) -> None:
        if self.was_received:
            raise KeyboardInterrupt
        self._received.set()


@_job_command
@options.json_option
def submit(folder: str | None, as_json: bool, **flags: Any) -> None:
    """Store a job for the cluster to run, and print its id.

    \b
    Example:
      rackbank submit --class batch --tasks 100 -- sleep 1
    """
    job = Jobs(folder).submit(**flags)
    print_result(job, job["id"], as_json)
    warn(*job["warnings"])
    if len(job["holders"]) < COPIES:
        warn(f"only {count(len(job['holders']), 'member')} could store it, so it needs them all")
