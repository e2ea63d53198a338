"""`rackbank completion`, and the words that it gets from the cluster."""

import click

from rackbank.clients.api import Cluster
from rackbank.topology.text.inputs import RackbankError


def class_names(context: click.Context, _parameter: click.Parameter, begun: str) -> list[str]:
    return _names(context, "shares", "classes", begun)


def member_names(context: click.Context, _parameter: click.Parameter, begun: str) -> list[str]:
    return _names(context, "status", "members", begun)


class_option = click.option(
    "--class",
    "service_class",
    required=True,
    metavar="CLASS",
    help="A leaf class.",
    shell_complete=class_names,
)


def _names(context: click.Context, question: str, key: str, begun: str) -> list[str]:
    try:
        rows = getattr(Cluster(context.params.get("folder")), question)()[key]
    except RackbankError:
        return []
    return [row["name"] for row in rows if row["name"].startswith(begun)]
