"""Commands about where hosts and data are.

`distance`, `distances` and `nearest` measure how far apart hosts are. `locate` and `blocks` are
about files' blocks, `guests` registers VMs and containers, and `watch` reports what moves.
"""

import json
import math
from typing import TYPE_CHECKING, Any

import click

from rackbank.agents.locations import answers
from rackbank.clients.cli import options, output
from rackbank.clients.cli.output import counted, note, print_json, print_result, printable, warn
from rackbank.common.errors import BadInput
from rackbank.common.serialization import as_dict
from rackbank.common.sizes import parse_range, parse_size

if TYPE_CHECKING:
    from rackbank.clients import Locations, Storage


select_option = click.option("--select", metavar="NAME", help="One topology of a topology.yaml.")
_node_option = click.option(
    "--node", metavar="NAME", help="Which member, if this machine runs several."
)
source_options = options.combine(
    options.file_option("--topology", "file", help="Use this file, and no cluster."),
    options.topology_label_option,
    select_option,
    options.file_option("--settings", help="Default: the cluster's locations.toml."),
    options.cluster_option,
)
"""Adds the flags that choose a topology. They reach the command as `**source`."""

PRINTED_HOSTS_MAX = 2000
_Names = tuple[str, ...]

_metric_option = click.option(
    "--metric",
    default="hops",
    show_default=True,
    metavar="NAME",
    help="hops, latency (seconds there and back), bandwidth (bits a second), or your own.",
)


def open_locations(source: dict[str, Any]) -> "Locations":
    """The `Locations` for a command's flags: of a topology file, or else of the cluster."""
    from rackbank.clients import Locations, read_topology

    topology = None
    if source.get("file") is not None:
        topology = read_topology(source["file"], labels=source["labels"], select=source["select"])
        warn(*topology.warnings)
    return Locations(source["folder"], topology=topology, settings=source.get("settings"))


@click.command()
@click.argument("a")
@click.argument("b")
@_metric_option
@source_options
@options.json_option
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
@options.json_option
def distances(hosts: _Names, metric: str, as_json: bool, **source: Any) -> None:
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
    named_rows = zip(matrix.hosts, matrix.rows, strict=True)
    cells = [[name, *map(_format_distance, row)] for name, row in named_rows]
    output.print_table(["FROM", *matrix.hosts], cells, "<" + ">" * len(cells))


@click.command()
@click.argument("candidates", nargs=-1, required=True)
@click.option("--to", required=True, metavar="HOST")
@_metric_option
@source_options
@options.json_option
def nearest(candidates: _Names, to: str, metric: str, as_json: bool, **source: Any) -> None:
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


@click.command()
@click.argument("path")
@click.option("--range", "span", metavar="START:END", help="In bytes, END left out, as in 0:64M.")
@options.file_option("--from", "origin", help="A saved listing, or webhdfs://HOST:PORT.")
@source_options
@options.json_option
def locate(path: str, span: str | None, origin: str | None, as_json: bool, **source: Any) -> None:
    """List the blocks of a file, or of each file in a folder, and the nodes that hold them.

    PATH may also be webhdfs://HOST:PORT/PATH. That needs no cluster, and nor does --from. For any
    other URL, it lists the copies in nodes' caches.

    \b
    Example:
      rackbank locate /data/crawl --from fsck.txt --range 0:256M
    """
    from rackbank.agents.storage.remote import is_hdfs
    from rackbank.scheduling.staging.inputs import location_path

    byte_range = None if span is None else parse_range(span)
    if "://" in path and not (origin or is_hdfs(path)):
        path = location_path(path)
    storage, path = _storage_and_path(origin, path)
    if storage and source["file"] is None:
        blocks = storage.get_block_info(path, byte_range)
    else:
        locations = open_locations(source)
        blocks = locations.get_block_info(path, byte_range, storage=storage)
        warn(*locations.warnings)
    if as_json:
        print_json(answers.blocks(blocks))
        return
    rows = [
        [b.file, str(b.offset), str(b.length), b.encoding, " ".join(b.nodes) or "-"] for b in blocks
    ]
    output.print_table(["FILE", "OFFSET", "LENGTH", "ENCODING", "NODES"], rows, "<>><<")


@click.group()
def blocks() -> None:
    """Tell the cluster what is on this machine's disks."""


@blocks.command("add")
@click.argument("path")
@click.option("--as", "name", metavar="PATH", help="What to call it. Default: its path here.")
@click.option("--offset", metavar="SIZE", help="It is just the part of that file from here on.")
@click.option("--block-size", metavar="SIZE", help="Default: each file is one block.")
@click.option("--encoding", default="replicated", show_default=True, help='Or as in "3 of 5".')
@_node_option
@options.cluster_and_json
def add_blocks(path: str, folder: str | None, as_json: bool, **flags: Any) -> None:
    """Register a file, or each file in a folder. Do it again after one changes.

    \b
    Example:
      rackbank blocks add /scratch/crawl --as /data/crawl --block-size 64M
    """
    for name in ("offset", "block_size"):
        flags[name] = None if flags[name] is None else parse_size(flags[name])
    data = open_locations({"folder": folder}).add_blocks(path, **flags)
    added = f"{counted(data['blocks'], 'block')} of {counted(data['files'], 'file')}"
    print_result(data, f"Registered {added} on {data['node']}.", as_json)


@blocks.command("remove")
@click.argument("path")
@_node_option
@options.cluster_and_json
def remove_blocks(path: str, node: str | None, as_json: bool, **source: Any) -> None:
    """Take back what this machine has registered of a file or a folder. No file is touched.

    \b
    Example:
      rackbank blocks remove /data/crawl
    """
    data = open_locations(source).remove_blocks(path, node=node)
    print_result(data, f"Took back {counted(data['blocks'], 'block')} on {data['node']}.", as_json)


def _storage_and_path(origin: str | None, path: str) -> tuple["Storage | None", str]:
    """The storage that `--from` or a WebHDFS URL names, if any, and the path within it."""
    from rackbank.clients import open_storage

    url = origin or ("" if path.startswith("/") else path)
    if "://" in url:
        from rackbank.agents.storage.webhdfs import split_url

        if origin is None:
            origin, path = url, split_url(url)[1]
        elif split_url(url)[1] != "/":
            raise BadInput("--from takes just the name node; give the path in HDFS as PATH")
    return None if origin is None else open_storage(origin), path


@click.group()
def guests() -> None:
    """Tell the cluster of VMs and containers. Each is half a hop from its host."""


@guests.command("add")
@click.argument("name")
@click.option(
    "--alias", "aliases", multiple=True, metavar="HOST", help="Its address, or another name."
)
@_node_option
@options.cluster_and_json
def add_guest(name: str, aliases: _Names, node: str | None, as_json: bool, **source: Any) -> None:
    """Register a guest on this machine. One that was elsewhere has moved here.

    \b
    Example:
      rackbank guests add vm7 --alias 10.8.0.7
    """
    data = open_locations(source).add_guest(name, aliases, node=node)
    print_result(data, f"{name} is a guest of {data['host']}.", as_json)


@guests.command("remove")
@click.argument("name")
@options.cluster_and_json
def remove_guest(name: str, as_json: bool, **source: Any) -> None:
    """Take a guest off whichever host has it. Nothing is stopped.

    \b
    Example:
      rackbank guests remove vm7
    """
    data = open_locations(source).remove_guest(name)
    print_result(data, f"{name} is no longer a guest of {data['host']}.", as_json)


@guests.command("list")
@options.cluster_and_json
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
        output.print_table(["GUEST", "HOST", "LOCATION", "ALIASES"], rows, "<<<<")


@click.command()
@click.argument("path", required=False)
@click.option(
    "--every",
    type=options.number(0.1, 86400),
    default=5,
    show_default=True,
    help="Seconds between readings of HDFS, a listing or a server.",
)
@click.option("--count", "limit", type=click.IntRange(1), help="Exit after so many.")
@options.cluster_option
@options.flag("--json", "as_json", help="Print a line of JSON for each.")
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
