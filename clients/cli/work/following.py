"""`rackbank wait` and `logs`."""

import json

import click

from rackbank.clients.cli import options
from rackbank.clients.cli.output import count, print_json, printable
from rackbank.clients.cli.work.showing import ProgressLine, stream
from rackbank.clients.work.jobs import Jobs, Output
from rackbank.common.aliases import Json
from rackbank.common.serialization import as_dict, tag_of
from rackbank.topology.text.inputs import BadInput, Failure

tag_option = click.option("--tag", is_flag=True, help="Start each line with its task's number.")


def exit_as(job: Json) -> None:
    if job["state"] == "cancelled":
        raise Failure(f"job {job['id']} was cancelled")
    if job["state"] == "failed":
        failed = f"{job['failed']:,} of {count(job['tasks'], 'task')} failed; "
        several = failed if job["tasks"] > 1 and job["failed"] else ""
        raise Failure(f"job {job['id']}: {several}{printable(job['failure'])}")


@click.command()
@click.argument("job", metavar="ID")
@click.option("--timeout", type=options.DURATION, help="Give up after this long. The job goes on.")
@options.cluster_option
@options.json_option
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
    exit_as(ended)


@click.command()
@click.argument("job", metavar="ID")
@click.option("-f", "--follow", is_flag=True, help="Go on until the job has finished.")
@click.option("--task", type=click.IntRange(0), metavar="N", help="Only this task's.")
@tag_option
@options.cluster_option
@click.option("--json", "as_json", is_flag=True, help="Print output and results as JSON lines.")
def logs(
    job: str, follow: bool, task: int | None, tag: bool, folder: str | None, as_json: bool
) -> None:
    """Print what a job's tasks have printed, each stream to its own.

    \b
    Example:
      rackbank logs -f $(rackbank submit --class batch --tasks 3 -- hostname)
    """
    if task is not None and task >= (tasks := Jobs(folder).status(job)["tasks"]):
        raise BadInput(f"--task: the job has {count(tasks, 'task')}, numbered from 0")
    if not as_json:
        stream(Jobs(folder), job, follow=follow, tag=tag, task=task)
        return
    for each in Jobs(folder).logs(job, follow=follow):
        if task in (None, each.task):
            line = {"kind": tag_of(type(each)).lower(), **as_dict(each)}
            if isinstance(each, Output):
                line["text"] = line.pop("data").decode(errors="surrogateescape")
            click.echo(json.dumps(line))
