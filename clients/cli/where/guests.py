"""`rackbank guests`."""

from typing import Any

import click

from rackbank.clients.cli.options import cluster_option, json_option
from rackbank.clients.cli.output import print_json, print_result, print_table
from rackbank.clients.cli.where.sources import node_option, open_locations


@click.group()
def guests() -> None:
    """Tell the cluster of VMs and containers. Each is half a hop from its host."""


@guests.command("add")
@click.argument("name")
@click.option(
    "--alias", "aliases", multiple=True, metavar="HOST", help="Its address, or another name."
)
@node_option
@cluster_option
@json_option
def add_guest(
    name: str, aliases: tuple[str, ...], node: str | None, as_json: bool, **source: Any
) -> None:
    """Register a guest on this machine. One that was elsewhere has moved here.

    \b
    Example:
      rackbank guests add vm7 --alias 10.8.0.7
    """
    data = open_locations(source).add_guest(name, aliases, node=node)
    print_result(data, f"{name} is a guest of {data['host']}.", as_json)


@guests.command("remove")
@click.argument("name")
@cluster_option
@json_option
def remove_guest(name: str, as_json: bool, **source: Any) -> None:
    """Take a guest off whichever host has it. Nothing is stopped.

    \b
    Example:
      rackbank guests remove vm7
    """
    data = open_locations(source).remove_guest(name)
    print_result(data, f"{name} is no longer a guest of {data['host']}.", as_json)


@guests.command("list")
@cluster_option
@json_option
def list_guests(as_json: bool, **source: Any) -> None:
    """List the guests of live members.

    \b
    Example:
      rackbank guests list
    """
    found = [host for host in open_locations(source).topology().hosts.values() if host.guest_of]
    if as_json:
        keys = "name", "host", "location", "aliases"
        entries = ((h.name, h.machine, h.location, h.aliases) for h in found)
        print_json({"guests": [dict(zip(keys, entry, strict=True)) for entry in entries]})
    else:
        rows = [[h.name, h.machine, h.location, " ".join(h.aliases)] for h in found]
        print_table(["GUEST", "HOST", "LOCATION", "ALIASES"], rows, "<<<<")
