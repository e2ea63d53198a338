"""`rackbank members`."""

import click

from rackbank.clients.api import Cluster
from rackbank.clients.cli.options import cluster_option, json_option
from rackbank.clients.cli.output import print_result
from rackbank.topology.text.inputs import listed


@click.group()
def members() -> None:
    """Tidy the list of members."""


@members.command()
@click.argument("targets", metavar="NAMES|DOMAIN...", nargs=-1, required=True)
@cluster_option
@json_option
def forget(targets: tuple[str, ...], folder: str | None, as_json: bool) -> None:
    """Stop listing members that are dead or have left.

    NAMES is a hostlist. A domain stands for all in it that are gone, so / is every one. A member
    that is forgotten can still join again; to keep it out, rotate the cluster key.

    \b
    Example:
      rackbank members forget n[101-104]
    """
    data = Cluster(folder).forget(*targets)
    names = listed(data["forgotten"]) or "nobody, as nobody there is gone"
    print_result(data, f"Forgot {names}.", as_json)
