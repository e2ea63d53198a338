"""`rackbank adopt`."""

import click

from rackbank.clients.api import Cluster
from rackbank.clients.cli.completion import member_names
from rackbank.clients.cli.options import CGROUP, cluster_option, json_option
from rackbank.clients.cli.output import print_json, print_table, warn
from rackbank.common.aliases import Json


@click.group()
def adopt() -> None:
    """See which existing work the policy takes on."""


@adopt.command()
@click.argument("file", required=False)
@click.option(
    "--nodes",
    metavar="HOSTLIST",
    help="Ask these nodes, or '*' for all. Default: this one.",
    shell_complete=member_names,
)
@click.option("--under", type=CGROUP, help="Look only beneath this cgroup.")
@cluster_option
@json_option
def plan(
    file: str | None, nodes: str | None, under: str | None, folder: str | None, as_json: bool
) -> None:
    """List each unit's class, and what can't be governed and why. It changes nothing.

    It goes by the policy in force, or by FILE, which needs no cluster.

    \b
    Example:
      rackbank adopt plan policy.toml
    """
    data = Cluster(folder).adoption_plan(file, nodes, under)
    warn(*data["warnings"])
    if as_json:
        print_json(data)
        return
    units = sorted(data["units"], key=lambda unit: (unit["class"] is None, unit["class"] or ""))
    first = 0 if nodes else 1
    rows = [_row(unit)[first:] for unit in units]
    print_table(["NODE", "CLASS", "CPUS", "CGROUP", "WHY"][first:], rows, "<<><<"[first:])


def _row(unit: Json) -> list[str]:
    usage = "-" if unit["usage"] is None else f"{unit['usage']:.2f}"
    return [unit["node"], unit["class"] or "(unmanaged)", usage, unit["cgroup"], unit["reason"]]
