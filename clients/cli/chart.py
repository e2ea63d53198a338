"""`rackbank chart`, the commands that the Helm chart's pods run. Users never need them."""

from pathlib import Path

import click

from rackbank.agents.folders import find_cluster
from rackbank.clients.cli import options
from rackbank.clients.cli.output import note, warn
from rackbank.common.errors import Failure, listed

_folder_argument = click.argument("path", type=click.Path(path_type=Path))


@click.group(hidden=True)
def chart() -> None:
    """Do what the Helm chart's pods do."""


@chart.command()
@_folder_argument
def check(path: Path) -> None:
    """Check the policy and the mode that the chart has mounted at PATH.

    \b
    Example:
      rackbank chart check /etc/rackbank-chart
    """
    from rackbank.agents.kubernetes.chart import read_values

    read_values(path)
    click.echo("The policy and the mode are valid.")


@chart.command()
@_folder_argument
@click.option("--timeout", type=click.FloatRange(0), default=600, help="In seconds. Default: 600.")
@options.cluster_option
def apply(path: Path, timeout: float, folder: str | None) -> None:
    """Sign the policy and the mode at PATH, and publish them through this node's agent.

    \b
    Example:
      rackbank chart apply /etc/rackbank-chart
    """
    from rackbank.clients.chart import apply_values

    data = apply_values(path, find_cluster(folder), timeout, lambda why: note(f"Waiting: {why}"))
    warn(*data["warnings"])
    click.echo(f"Policy version {data['version']} is in force, in mode {data['mode']}.")


@chart.command()
@_folder_argument
def restore(path: Path) -> None:
    """Put back the original weights and quotas that the state folder at PATH lists.

    Unlike `release`, it lets the next agent govern the node.

    \b
    Example:
      rackbank chart restore /var/lib/rackbank
    """
    from rackbank.agents.adoption.release import NodeRelease

    if faults := NodeRelease(path).restore().faults:
        raise Failure(f"some settings weren't restored: {listed(faults)}")
