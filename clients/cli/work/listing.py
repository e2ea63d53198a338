"""`rackbank jobs` and `rackbank cancel`."""

import time

import click

from rackbank.clients.cli import options
from rackbank.clients.cli.output import note, print_json, print_table, printable
from rackbank.clients.work.jobs import Jobs
from rackbank.common.aliases import Json
from rackbank.scheduling.limits import UNFINISHED_JOBS_MAX
from rackbank.scheduling.resources import bytes_in_words

_CANCELLED_AT_ONCE = 16


@click.command()
@click.argument("job", metavar="[ID]", required=False)
@click.option("--limit", type=click.IntRange(1, UNFINISHED_JOBS_MAX), default=100, metavar="N")
@options.cluster_option
@options.json_option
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
    print_table(header, [_row(each) for each in found], "<<<<<>>>><")
    if len(found) == limit and job is None:
        note(f"These are only {limit:,}; see more with --limit.")
    if job is not None:
        (one,) = found
        master = "" if not one["master"] else f", with its master on {one['master']}"
        click.echo(f"\nHeld by {printable(', '.join(one['holders']) + master)}.")
        if one["peak_bytes"]:
            peak = bytes_in_words(one["peak_bytes"])
            click.echo(
                f"Tasks that have ended used {one['cpu_s']:,.1f} CPU-seconds, and up to {peak}."
            )


def _row(job: Json) -> list[str]:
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
@click.argument("ids", metavar="ID...", nargs=-1, required=True)
@options.cluster_option
@options.json_option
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
    with ThreadPoolExecutor(_CANCELLED_AT_ONCE) as pool:
        # Cancel waiting jobs first, or they would start in the room that the others leave.
        idle = [job for job in running if not running[job]]
        results = dict(zip(idle, pool.map(client.cancel, idle), strict=True))
        busy = [job for job in running if running[job]]
        results |= dict(zip(busy, pool.map(client.cancel, busy), strict=True))
    ended = [results[job] for job in running]
    if as_json:
        print_json({"jobs": ended})
    for each in ended:
        if each["state"] != "cancelled":
            note(f"Job {each['id']} had already {each['state']}.")
