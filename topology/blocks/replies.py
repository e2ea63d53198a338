"""WebHDFS's replies about blocks.

GETFILEBLOCKLOCATIONS gives `BlockLocations`. Older releases have only GET_BLOCK_LOCATIONS, which
gives `LocatedBlocks`. Neither names the file.
"""

from typing import Any

from rackbank.topology.blocks.index import REPLICATED, Block
from rackbank.topology.layout import without_port


def blocks_in(reply: Any, file: str, encoding: str = REPLICATED) -> list[Block]:
    """The blocks in a WebHDFS reply. Raises `ValueError` if the reply is of neither known kind.

    GETFILEBLOCKLOCATIONS returns `BlockLocations`. Older Hadoop releases have only
    GET_BLOCK_LOCATIONS, which returns `LocatedBlocks`. Neither names the file.
    """
    try:
        if "LocatedBlocks" in reply:
            located = (reply["LocatedBlocks"] or {}).get("locatedBlocks") or []
            entries = [
                (
                    each["startOffset"],
                    each["block"]["numBytes"],
                    [node.get("hostName") or node["ipAddr"] for node in each["locations"] or ()],
                    each.get("isCorrupt"),
                )
                for each in located
            ]
        else:
            entries = [
                (
                    each["offset"],
                    each["length"],
                    each.get("hosts") or each["names"],
                    each.get("corrupt"),
                )
                for each in reply["BlockLocations"]["BlockLocation"]
            ]
        return [
            Block(
                file,
                _byte_count(offset),
                _byte_count(length),
                encoding,
                () if corrupt else _nodes(hosts),
            )
            for offset, length, hosts, corrupt in entries
        ]
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError("not a list of blocks") from error


def remote_exception(reply: Any) -> tuple[str, str] | None:
    """If a WebHDFS reply is an error: the exception's name and its message's first line."""
    exception = reply.get("RemoteException") if isinstance(reply, dict) else None
    if not isinstance(exception, dict):
        return None
    message = str(exception.get("message") or "").partition("\n")[0][:300]
    return str(exception.get("exception"))[:100], "".join(filter(str.isprintable, message))


def _byte_count(value: object) -> int:
    if type(value) is not int or value < 0:
        raise TypeError(value)
    return value


def _nodes(hosts: list[str]) -> tuple[str, ...]:
    if not isinstance(hosts, list):
        raise TypeError(hosts)
    return tuple(dict.fromkeys(without_port(host.strip()) for host in hosts))
