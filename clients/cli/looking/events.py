"""`rackbank events`."""

from datetime import datetime

import click

from rackbank.clients.api import EVENTS_MAX, Cluster
from rackbank.clients.cli.options import cluster_option, json_option
from rackbank.clients.cli.output import print_json, print_table, warn
from rackbank.common.aliases import Json


@click.command()
@click.option("--since", metavar="TIME", help="Such as 2h, or yesterday 14:05.")
@click.option(
    "--limit",
    type=click.IntRange(1, EVENTS_MAX),
    help="The latest so many. Default: 50, or all since.",
)
@cluster_option
@json_option
def events(since: str | None, limit: int | None, folder: str | None, as_json: bool) -> None:
    """List joins, deaths, takeovers, and changes of policy, mode and keys, with who made them.

    \b
    Example:
      rackbank events --since 2h
    """
    data = Cluster(folder).events(since, limit or (50 if since is None else EVENTS_MAX))
    if not data["whole"]:
        warn("the root didn't answer, so these are only the events that this member knows of")
    if as_json:
        print_json(data)
        return
    rows = [[moment(each), each["kind"], each["by"], each["text"]] for each in data["events"]]
    print_table(["TIME", "KIND", "BY", "WHAT"], rows, "<<<<")


def moment(event: Json) -> str:
    return f"{datetime.fromtimestamp(event['time']).astimezone():%Y-%m-%d %H:%M:%S %Z}"
