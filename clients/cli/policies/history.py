"""`rackbank history`."""

import click

from rackbank.clients.api import Cluster
from rackbank.clients.cli.completion import member_names
from rackbank.clients.cli.options import cluster_option, json_option
from rackbank.clients.cli.output import count, format_span, note, print_json, warn


@click.group()
def history() -> None:
    """Take the nodes' recorded demand elsewhere."""


@history.command()
@click.option("--since", metavar="TIME", default="7d", show_default=True, help="From this time.")
@click.option("--until", metavar="TIME", default="now", show_default=True, help="To this time.")
@click.option("--nodes", metavar="HOSTLIST", help="Default: all.", shell_complete=member_names)
@cluster_option
@json_option
def export(since: str, until: str, nodes: str | None, folder: str | None, as_json: bool) -> None:
    """Print the recorded demand and the policy in force, as a scenario for `rackbank sim`.

    Time is compressed: each 10 s of the scenario is the mean of one or more recorded minutes.

    \b
    Example:
      rackbank history export --since "yesterday 14:00" --until "yesterday 16:00" > peak.toml
    """
    from rackbank.clients.what_if import describe_length

    data = Cluster(folder).export_history(since, until, nodes)
    warn(*data["warnings"])
    if as_json:
        print_json(data)
        return
    click.echo(data["scenario"].encode(), nl=False)
    note(
        f"{count(data['nodes'], 'node')}, {format_span(data)}, in {data['duration']:,} s; "
        f"a step of the scenario is the mean of {describe_length(data['step'])}."
    )
