"""`rackbank watch`."""

import json
from typing import Any

import click

from rackbank.clients.cli.options import Number, cluster_option
from rackbank.clients.cli.output import (
    note,
    printable,
)
from rackbank.clients.cli.where.sources import open_locations
from rackbank.common.serialization import as_dict


@click.command()
@click.argument("path", required=False)
@click.option(
    "--every",
    type=Number(0.1, 86400),
    default=5,
    show_default=True,
    help="Seconds between readings of HDFS, a listing or a server.",
)
@click.option("--count", "limit", type=click.IntRange(1), help="Exit after so many.")
@cluster_option
@click.option("--json", "as_json", is_flag=True, help="Print a line of JSON for each.")
def watch(path: str | None, every: float, limit: int | None, as_json: bool, **source: Any) -> None:
    """Print a line when a member, a guest or a block under PATH appears, moves or vanishes.

    \b
    Example:
      rackbank watch /data
    """
    moves = open_locations(source).watch(path, every_s=every)
    note("Watching.")
    for number, move in enumerate(moves, 1):
        places = " -> ".join(" ".join(each) for each in (move.before, move.after) if each)
        line = printable(f"{move.kind} {move.name} {move.change}: {places}")
        click.echo(json.dumps(as_dict(move)) if as_json else line)
        if number == limit:
            return
