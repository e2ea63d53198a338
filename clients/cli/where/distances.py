"""`rackbank distance`, `distances` and `nearest`."""

import math
from typing import Any

import click

from rackbank.agents.locations import answers
from rackbank.clients.cli.options import json_option
from rackbank.clients.cli.output import print_json, print_result, print_table, warn
from rackbank.clients.cli.where.sources import open_locations, source_options
from rackbank.topology.text.inputs import BadInput

PRINTED_HOSTS_MAX = 2000

_metric_option = click.option(
    "--metric",
    default="hops",
    show_default=True,
    metavar="NAME",
    help="hops, latency (seconds there and back), bandwidth (bits a second), or your own.",
)


@click.command()
@click.argument("a")
@click.argument("b")
@_metric_option
@source_options
@json_option
def distance(a: str, b: str, metric: str, as_json: bool, **source: Any) -> None:
    """Print how far it is from A to B, each a host or a guest, by name or address.

    \b
    Example:
      rackbank distance r1n1 r2n1
    """
    value = open_locations(source).get_metric(a, b, metric)
    print_result(answers.distance(a, b, metric, value), _format_distance(value), as_json)


@click.command()
@click.argument("hosts", nargs=-1)
@_metric_option
@source_options
@json_option
def distances(hosts: tuple[str, ...], metric: str, as_json: bool, **source: Any) -> None:
    """Print how far each row's host is from each column's. HOSTS are hostlists; by default, all.

    \b
    Example:
      rackbank distances --metric latency r1n[1-2] r2n1
    """
    locations = open_locations(source)
    names = answers.hosts_in(hosts) if hosts else list(locations.topology().hosts)
    if len(names) > PRINTED_HOSTS_MAX:
        raise BadInput(f"up to {PRINTED_HOSTS_MAX:,} hosts are printed; name fewer, or use Python")
    matrix = locations.get_all_metrics(names, metric)
    if as_json:
        rows = [[*map(answers.finite, row)] for row in matrix.rows]
        print_json({"metric": metric, "hosts": matrix.hosts, "rows": rows})
        return
    cells = [
        [name, *map(_format_distance, row)]
        for name, row in zip(matrix.hosts, matrix.rows, strict=True)
    ]
    print_table(["FROM", *matrix.hosts], cells, "<" + ">" * len(cells))


@click.command()
@click.argument("candidates", nargs=-1, required=True)
@click.option("--to", required=True, metavar="HOST")
@_metric_option
@source_options
@json_option
def nearest(
    candidates: tuple[str, ...], to: str, metric: str, as_json: bool, **source: Any
) -> None:
    """List CANDIDATES, which are hostlists, by their distance to a host, the nearest first.

    \b
    Example:
      rackbank nearest r1n2 r2n[1-2] --to r1n1 | head -1
    """
    locations = open_locations(source)
    ranked = locations.nearest(answers.hosts_in(candidates), to, metric)
    warn(*locations.warnings)
    text = "\n".join(f"{name} {_format_distance(value)}" for name, value in ranked)
    print_result(answers.nearest(to, metric, ranked), text, as_json)


def _format_distance(value: float) -> str:
    if math.isnan(value):
        return "-"
    return f"{value:.0f}" if abs(value) >= 1e6 else f"{value:.9f}".rstrip("0").rstrip(".")
