"""The flags that say which topology a command is about."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from rackbank.clients.cli.options import cluster_option, topology_label_option
from rackbank.clients.cli.output import warn

if TYPE_CHECKING:
    from rackbank.clients import Locations, Topology

select_option = click.option("--select", metavar="NAME", help="One topology of a topology.yaml.")
node_option = click.option(
    "--node", metavar="NAME", help="Which member, if this machine runs several."
)
_SOURCE_OPTIONS = (
    click.option("--topology", "file", metavar="FILE", help="Use this file, and no cluster."),
    topology_label_option,
    select_option,
    click.option("--settings", metavar="FILE", help="Default: the cluster's locations.toml."),
    cluster_option,
)


def source_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the flags that choose a topology. They reach the command as `**source`."""
    for option in reversed(_SOURCE_OPTIONS):
        command = option(command)
    return command


def _read_topology_file(file: str, labels: tuple[str, ...], select: str | None) -> "Topology":
    from rackbank.clients import read_topology

    topology = read_topology(file, labels=labels, select=select)
    warn(*topology.warnings)
    return topology


def open_locations(source: dict[str, Any]) -> "Locations":
    """The `Locations` for a command's flags: of a topology file, or else of the cluster."""
    from rackbank.clients import Locations

    file = source.get("file")
    topology = (
        None if file is None else _read_topology_file(file, source["labels"], source["select"])
    )
    return Locations(source["folder"], topology=topology, settings=source.get("settings"))
