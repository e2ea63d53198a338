"""`rackbank shares`."""

import click

from rackbank.clients.api import Cluster
from rackbank.clients.cli.completion import member_names
from rackbank.clients.cli.options import cluster_option, json_option
from rackbank.clients.cli.output import (
    OBSERVING,
    indented,
    modes_in_words,
    note,
    print_json,
    print_table,
    printable,
    warn,
)
from rackbank.common.aliases import Json
from rackbank.topology.text.inputs import listed


@click.command()
@click.option(
    "--of",
    "--rack",
    "--node",
    default="/",
    metavar="DOMAIN|NODE",
    shell_complete=member_names,
    help="A rack or row such as /dc1/r7, or a node. Default: the cluster.",
)
@click.option("--by", type=click.Choice(["rack", "node"]), help="Break them down.")
@cluster_option
@json_option
def shares(of: str, by: str | None, folder: str | None, as_json: bool) -> None:
    """Show each class's target, usage and demand.

    Figures are CPUs over the last period. THROTTLED is the seconds per second for which a `max`
    held the class back, summed over CPUs. In a rack or on a node, TARGET is the class's target
    for the cluster, spread by its demand.

    \b
    Example:
      rackbank shares --of /r1 --by node
    """
    cluster = Cluster(folder)
    data = cluster.breakdown(by, of) if by else cluster.shares(of)
    if as_json:
        print_json(data)
    elif by:
        _print_breakdown(data)
    else:
        _print_shares(data)
    if data.get("unreached"):
        warn(f"the manager of {listed(data['unreached'])} didn't answer, so that is left out")


def unmanaged_in_words(data: Json) -> str:
    named = (f"{printable(e['name'])} {e['usage']:,.2f}" for e in data.get("unmanaged", ()))
    return ", ".join(named)


def _print_shares(data: Json) -> None:
    rows = [[indented(e["name"]), *_share_cells(e, data["capacity"])] for e in data["classes"]]
    print_table(["CLASS", *_SHARE_COLUMNS], rows, "<>>>>")
    where = "" if data.get("of", "/") == "/" else f"{printable(data['of'])}: "
    click.echo(f"\n{where}capacity {data['capacity']:,.2f} CPUs, mode {modes_in_words(data)}")
    if unmanaged := unmanaged_in_words(data):
        click.echo(f"unmanaged, beside that: {unmanaged}")
    if data["mode"] == "observe" and not data["nodes_by_mode"]:
        note(OBSERVING)


def _print_breakdown(data: Json) -> None:
    rows = []
    for row in data["rows"]:
        for name in sorted(row["usage"]) or ["-"]:
            figures = {key.lower(): row[key.lower()].get(name, 0.0) for key in _SHARE_COLUMNS}
            rows.append(
                [
                    row["name"],
                    f"{row['capacity']:,.2f}",
                    name,
                    *_share_cells(figures, row["capacity"]),
                ]
            )
    print_table([data["by"].upper(), "CAPACITY", "CLASS", *_SHARE_COLUMNS], rows, "<><>>>>")


_SHARE_COLUMNS = "TARGET", "USAGE", "DEMAND", "THROTTLED"


def _share_cells(each: Json, capacity: float) -> list[str]:
    return [
        *(f"{each[key]:,.2f} {each[key] / (capacity or 1):6.1%}" for key in ("target", "usage")),
        f"{each['demand']:,.2f}",
        f"{each['throttled']:,.2f}" if each["throttled"] else "-",
    ]
