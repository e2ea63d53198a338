"""Turns one file and its blocks into task inputs. `agents/storage/splits.py` has the rules.

An input's `homes` are the nodes that store its bytes.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby

from rackbank.agents.storage.splits import is_splittable
from rackbank.common.errors import BadInput, Failure, quoted
from rackbank.scheduling.staging.inputs import SNIFFED_BYTES, SplitVersion, TaskInput
from rackbank.topology.blocks import REPLICATED, Block

_HOMES_MAX = 3
_LATER_PARTS_MAX = 4
"""How many other nodes' parts of a file one line may span. Each makes every input larger."""


def tiling(blocks: list[Block]) -> list[Block] | None:
    """Picks blocks that cover a file exactly once. Nodes may have divided it in different ways."""
    reached: dict[int, Block | None] = {0: None}
    for block in sorted(blocks, key=lambda each: (each.offset, -len(each.nodes))):
        if block.offset in reached:
            reached.setdefault(block.offset + block.length, block)
    end, tiles = max(block.offset + block.length for block in blocks), []
    if end not in reached:
        return None
    while tile := reached[end]:
        tiles.append(tile)
        end = tile.offset
    return tiles[::-1]


def block_inputs(source: str, version: str, tiles: list[Block]) -> list[TaskInput]:
    """An input for each block, cut at its exact bytes."""
    offsets = [tile.offset for tile in tiles] if len(tiles) > 1 else [None]
    return [
        TaskInput(source, tile.length, version, offset, tile.nodes * (tile.encoding == REPLICATED))
        for tile, offset in zip(tiles, offsets, strict=True)
    ]


def whole_file(blocks: list[TaskInput]) -> TaskInput:
    """One input for all of a file's blocks. Its homes are the nodes with most of its bytes."""
    held = Counter[str]()
    for block in blocks:
        held.update(dict.fromkeys(block.homes, block.length))
    homes = tuple(name for name, _ in held.most_common(_HOMES_MAX))
    return blocks[0]._replace(length=sum(each.length for each in blocks), offset=None, homes=homes)


def at_line_ends(
    blocks: list[TaskInput], line_starts: Mapping[TaskInput, int | None]
) -> list[TaskInput]:
    """Gives each block the lines that start in it. `line_starts` has the first of those."""
    end, pieces = sum(each.length for each in blocks), []
    for block in reversed(blocks):
        start = end if (first := line_starts[block]) is None else first
        pieces.append(block._replace(offset=start, length=end - start))
        end = start
    return pieces[::-1]


def registered_inputs(blocks: list[Block], *, exact: bool) -> list[TaskInput]:
    """The inputs for a file on nodes' disks. Only its homes can open it, so they find its lines."""
    file, whole = blocks[0].file, [each for each in blocks if each.encoding == REPLICATED]
    if not whole:
        raise BadInput(f"{quoted(file)} is registered in coded parts, which tasks can't be given")
    if (tiles := tiling(whole)) is None:
        raise Failure(f"no live member has a part of {quoted(file)}; see `rackbank locate`")
    inputs = [each._replace(is_registered=True) for each in block_inputs(file, "", tiles)]
    if exact or len(inputs) == 1:
        return inputs
    homes = tuple(name for name in tiles[0].nodes if all(name in each.nodes for each in tiles))
    if not is_splittable(file):
        inputs = [whole_file(inputs)]
    length = tiles[-1].offset + tiles[-1].length
    if homes:
        return [each._replace(version=str(SplitVersion(length)), homes=homes) for each in inputs]
    if is_splittable(file):
        return list(_in_parts(inputs, length))
    return [_with_others(inputs[0], length, (name for each in tiles for name in each.nodes))]


def _in_parts(blocks: list[TaskInput], file_length: int) -> Iterator[TaskInput]:
    """Tells each block's task who has the file's start, the byte before it, and the lines after."""
    parts = [list(run) for _, run in groupby(blocks, lambda each: each.homes)]
    first = {n: None for each in blocks if (each.offset or 0) < SNIFFED_BYTES for n in each.homes}
    for index, part in enumerate(parts):
        near = parts[max(0, index - 1) : index + 1 + _LATER_PARTS_MAX]
        names = [*first, *(name for each in near for name in each[0].homes)]
        yield from (_with_others(block, file_length, names) for block in part)


def _with_others(file: TaskInput, file_length: int, names: Iterable[str]) -> TaskInput:
    others = tuple(name for name in dict.fromkeys(names) if name not in file.homes)
    return file._replace(version=str(SplitVersion(file_length, others)))
