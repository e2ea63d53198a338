"""`rackbank locate` and `blocks`."""

from typing import TYPE_CHECKING, Any

import click

from rackbank.agents.locations import answers
from rackbank.clients.cli.options import cluster_option, json_option
from rackbank.clients.cli.output import count, print_json, print_result, print_table, warn
from rackbank.clients.cli.where.sources import node_option, open_locations, source_options
from rackbank.topology.text.inputs import BadInput
from rackbank.topology.text.sizes import parse_range, parse_size

if TYPE_CHECKING:
    from rackbank.clients import Storage


@click.command()
@click.argument("path")
@click.option("--range", "span", metavar="START:END", help="In bytes, END left out, as in 0:64M.")
@click.option("--from", "origin", metavar="FILE", help="A saved listing, or webhdfs://HOST:PORT.")
@source_options
@json_option
def locate(path: str, span: str | None, origin: str | None, as_json: bool, **source: Any) -> None:
    """List the blocks of a file, or of each file in a folder, and the nodes that hold them.

    PATH may also be webhdfs://HOST:PORT/PATH. That needs no cluster, and nor does --from. For any
    other URL, it lists the copies in nodes' caches.

    \b
    Example:
      rackbank locate /data/crawl --from fsck.txt --range 0:256M
    """
    from rackbank.agents.archives import is_hdfs
    from rackbank.scheduling.staging.inputs import located_as

    byte_range = None if span is None else parse_range(span)
    if "://" in path and not (origin or is_hdfs(path)):
        path = located_as(path)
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
    print_table(["FILE", "OFFSET", "LENGTH", "ENCODING", "NODES"], rows, "<>><<")


@click.group()
def blocks() -> None:
    """Tell the cluster what is on this machine's disks."""


@blocks.command("add")
@click.argument("path")
@click.option("--as", "name", metavar="PATH", help="What to call it. Default: its path here.")
@click.option("--offset", metavar="SIZE", help="It is just the part of that file from here on.")
@click.option("--block-size", metavar="SIZE", help="Default: each file is one block.")
@click.option("--encoding", default="replicated", show_default=True, help='Or as in "3 of 5".')
@node_option
@cluster_option
@json_option
def add_blocks(
    path: str,
    name: str | None,
    offset: str | None,
    block_size: str | None,
    encoding: str,
    node: str | None,
    as_json: bool,
    **source: Any,
) -> None:
    """Register a file, or each file in a folder. Do it again after one changes.

    \b
    Example:
      rackbank blocks add /scratch/crawl --as /data/crawl --block-size 64M
    """
    start, size = (None if text is None else parse_size(text) for text in (offset, block_size))
    data = open_locations(source).add_blocks(
        path, name=name, offset=start, block_size=size, encoding=encoding, node=node
    )
    files = count(data["files"], "file")
    print_result(
        data, f"Registered {count(data['blocks'], 'block')} of {files} on {data['node']}.", as_json
    )


@blocks.command("remove")
@click.argument("path")
@node_option
@cluster_option
@json_option
def remove_blocks(path: str, node: str | None, as_json: bool, **source: Any) -> None:
    """Take back what this machine has registered of a file or a folder. No file is touched.

    \b
    Example:
      rackbank blocks remove /data/crawl
    """
    data = open_locations(source).remove_blocks(path, node=node)
    print_result(data, f"Took back {count(data['blocks'], 'block')} on {data['node']}.", as_json)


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
