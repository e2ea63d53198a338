"""`rackbank explain`."""

import click

from rackbank.clients.api import Cluster
from rackbank.clients.cli.completion import class_names
from rackbank.clients.cli.looking.past import explain_past
from rackbank.clients.cli.options import cluster_option, json_option
from rackbank.clients.cli.output import print_json, printable


@click.command()
@click.argument("service_class", metavar="CLASS", shell_complete=class_names)
@click.option("--at", metavar="TIME", help='A minute of the last week: 2h, or "yesterday 14:05".')
@click.option("--node", metavar="NAME", help="The node whose history to read.")
@cluster_option
@json_option
def explain(
    service_class: str, at: str | None, node: str | None, folder: str | None, as_json: bool
) -> None:
    """Say what limits a class, and what would help.

    With --node and --at, show who had that node's CPU then, and how long the class waited.

    \b
    Example:
      rackbank explain research
    """
    if at is not None or node is not None:
        explain_past(folder, service_class, node, "now" if at is None else at, as_json)
        return
    data = Cluster(folder).explain(service_class)
    if as_json:
        print_json(data)
    else:
        click.echo(printable(data["text"]))
