"""`rackbank mode`, `drain` and `undrain`."""

import click

from rackbank.clients.api import Cluster
from rackbank.clients.cli.completion import member_names
from rackbank.clients.cli.options import cluster_option, json_option
from rackbank.clients.cli.output import modes_in_words, print_json, print_result, warn
from rackbank.common.aliases import Json
from rackbank.topology.text.inputs import BadInput

_hostlists_argument = click.argument(
    "hostlists", metavar="HOSTLIST...", nargs=-1, required=True, shell_complete=member_names
)


def _mode_names(_context: click.Context, _parameter: click.Parameter, prefix: str) -> list[str]:
    return [mode for mode in ("observe", "static", "banking") if mode.startswith(prefix)]


@click.command()
@click.argument(
    "wanted", metavar="[observe|static|banking]", required=False, shell_complete=_mode_names
)
@click.option(
    "--nodes",
    metavar="HOSTLIST",
    help="Only these. Default: every node.",
    shell_complete=member_names,
)
@cluster_option
@json_option
def mode(wanted: str | None, nodes: str | None, folder: str | None, as_json: bool) -> None:
    """Show or set what nodes do with their weights.

    `observe` only measures, and puts back what was changed. `static` gives every node the same
    plain weights. `banking` steers them, so that cluster-wide totals match the policy. A `max`
    holds in the last two. The mode survives restarts.

    \b
    Example:
      rackbank mode banking --nodes n[001-010]
    """
    if wanted is None and nodes is not None:
        raise BadInput("--nodes needs a mode to set; `rackbank status` shows each node's")
    cluster = Cluster(folder)
    data = cluster.modes() if wanted is None else cluster.set_mode(wanted, nodes)
    warn(*data.get("warnings", ()))
    if as_json:
        print_json(data)
    elif wanted is None:
        click.echo(modes_in_words(data))
    else:
        click.echo(f"The mode is {'now' if data['changed'] else 'already'} {modes_in_words(data)}.")


@click.command()
@_hostlists_argument
@cluster_option
@json_option
def drain(hostlists: tuple[str, ...], folder: str | None, as_json: bool) -> None:
    """Make members ready for maintenance.

    They refuse new work, hand their seats to others, and migrate their VMs away; this returns once
    they have. Other work there goes on, and is still governed. It lasts through restarts, until
    `undrain`.

    \b
    Example:
      rackbank drain n[007-008]
    """
    _print_drained(Cluster(folder).drain(*hostlists), as_json)


@click.command()
@_hostlists_argument
@cluster_option
@json_option
def undrain(hostlists: tuple[str, ...], folder: str | None, as_json: bool) -> None:
    """Let drained members take work again.

    \b
    Example:
      rackbank undrain n[007-008]
    """
    _print_drained(Cluster(folder).undrain(*hostlists), as_json)


def _print_drained(data: Json, as_json: bool) -> None:
    warn(*data["warnings"])
    when = "now" if data["changed"] else "as before"
    print_result(data, f"Drained {when}: {data['drained'] or 'nobody'}.", as_json)
