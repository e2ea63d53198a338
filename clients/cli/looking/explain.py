"""`rackbank explain`."""

import click

from rackbank.clients.api import Cluster
from rackbank.clients.cli.completion import class_names
from rackbank.clients.cli.options import cluster_option, json_option
from rackbank.clients.cli.output import print_json, print_result, print_table, printable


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
        _explain_past(folder, service_class, node, "now" if at is None else at, as_json)
        return
    data = Cluster(folder).explain(service_class)
    print_result(data, printable(data["text"]), as_json)


def _explain_past(
    folder: str | None, service_class: str, node: str | None, at: str, as_json: bool
) -> None:
    data = Cluster(folder).explain_at(service_class, node, at)
    if as_json:
        print_json(data)
        return
    click.echo(printable(data["text"]))
    rows = [
        [
            each["name"],
            f"{each['usage']:.3f}",
            f"{each['demand']:.3f}",
            f"{each['weight']:.0%}" if each["weight"] else "-",
            f"{each['waited']:.1f} s",
        ]
        for each in data["classes"]
    ]
    rows += [
        [f"(unmanaged) {each['name']}", f"{each['usage']:.3f}", "-", "-", "-"]
        for each in data["unmanaged"]
    ]
    if rows:
        click.echo()
        print_table(["CLASS", "USAGE", "DEMAND", "WEIGHT", "WAITED"], rows, "<>>>>")
