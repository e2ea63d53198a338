"""`rackbank completion`, and the words that it gets from the cluster."""

import click

from rackbank.clients.api import Cluster
from rackbank.topology.text.inputs import RackbankError


def class_names(context: click.Context, _parameter: click.Parameter, prefix: str) -> list[str]:
    return _complete_from_cluster(context, "shares", "classes", prefix)


def member_names(context: click.Context, _parameter: click.Parameter, prefix: str) -> list[str]:
    return _complete_from_cluster(context, "status", "members", prefix)


class_option = click.option(
    "--class",
    "service_class",
    required=True,
    metavar="CLASS",
    help="A leaf class.",
    shell_complete=class_names,
)


def _complete_from_cluster(context: click.Context, method: str, key: str, prefix: str) -> list[str]:
    """Names for shell completion, from the rows under `key` that a method of `Cluster` returns."""
    try:
        rows = getattr(Cluster(context.params.get("folder")), method)()[key]
    except RackbankError:
        return []
    return [row["name"] for row in rows if row["name"].startswith(prefix)]
