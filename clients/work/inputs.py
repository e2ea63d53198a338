"""Resolves the paths and URLs that a user names into a job's inputs and output folder.

An input is a whole file, or one block of a file where the blocks' locations are known. Each input
lists the nodes that store or cache it, so that the scheduler can place its tasks nearby. This code
runs in the submitting process, with the user's own permissions.
"""

import itertools
import os
import posixpath
import re
import secrets
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import unquote

import msgpack

from rackbank.agents.locations.service import Locations
from rackbank.agents.network.local_client import ask, is_gone
from rackbank.agents.storage.backends import remote_storage_for
from rackbank.agents.storage.blocks import CentralServer, RegisteredBlocks
from rackbank.agents.storage.remote import FileStat, as_operation_errors, is_hdfs
from rackbank.agents.storage.webhdfs import WebHdfsClient, split_url
from rackbank.clients.work.arguments import Argument, check_integer
from rackbank.common.aliases import Json
from rackbank.common.errors import BadInput, Failure, OperationError, listed, quoted
from rackbank.scheduling.limits import INPUTS_BYTES_MAX, INPUTS_MAX, TASKS_MAX
from rackbank.scheduling.staging.inputs import UNVERSIONED, TaskInput, is_url, location_path
from rackbank.topology.blocks import (
    PATH_BYTES_MAX,
    REPLICATED,
    Block,
    BlockIndex,
    NoSuchFile,
    Storage,
    normalize_path,
)
from rackbank.topology.inventory import CACHED

_Sources = Argument | Iterable[Argument]
STORAGE_TIMEOUT_S = 30.0
_SIBLINGS_MAX = 16
"""With more inputs than this in one folder, the cluster is asked about the folder, once."""
_HINTS_MAX = 8
"""How many caching nodes an input lists. The root soon learns of the rest from the nodes."""


def normalize_source(given: Argument) -> str:
    """Converts what a user typed to a normalized absolute path, or a URL."""
    text = os.fsdecode(given)
    if not (found := re.match(r"([A-Za-z][A-Za-z0-9+.-]*)://", text)):
        if not text:
            raise BadInput("an empty name is no path or URL; check the variable that it came from")
        above, dots, rest = f"{Path(text).absolute()}/".rpartition("/../")
        # After a symbolic link, ".." means the parent of the link's target.
        return normalize_path(f"{os.path.realpath(above + dots)}/{rest}" if dots else rest)
    scheme, rest = found[1].lower(), text[found.end() :]
    if scheme == "file":
        return normalize_path(unquote(rest.removeprefix("localhost")))
    if not (rest.isprintable() and len(text.encode()) <= PATH_BYTES_MAX):
        raise BadInput(f"a URL is printable text of up to {PATH_BYTES_MAX:,} bytes; check it")
    return f"{scheme}://{rest}"


def add_data(
    folder: Path, spec: Json, inputs: _Sources | None, output: Argument | None, *, unchecked: bool
) -> list[str]:
    """Adds the inputs and the output folder to a job's spec. Returns any warnings."""
    if output is not None:
        spec["output"] = _check_output(output, unchecked=unchecked)
    if inputs is None:
        return []
    given = [inputs] if isinstance(inputs, str | bytes | os.PathLike) else list(inputs)
    if not given:
        raise BadInput("the list of inputs is empty; give at least one, or None")
    resolver = _InputResolver(folder)
    spec["inputs"] = resolver.resolve(given, unchecked=unchecked)
    spec["tasks"] *= len(spec["inputs"])
    check_integer("the number of tasks for all inputs", spec["tasks"], 1, TASKS_MAX)
    return resolver.warnings


def _check_output(given: Argument, *, unchecked: bool) -> str:
    target = normalize_source(given)
    if is_url(target):
        if is_hdfs(target) or target.startswith(("http://", "https://")):
            raise BadInput("outputs can't be written by HTTP; give a path, or such as s3://bucket")
        if target.startswith("memory://"):
            raise BadInput("memory:// would lose every output; give a path, or such as s3://bucket")
        try:
            if not unchecked:
                remote_storage_for(target, STORAGE_TIMEOUT_S)
        except OperationError as error:
            raise BadInput(f"outputs can't be written there: {error}") from None
    elif not unchecked:
        nearest = next(p for p in (Path(target), *Path(target).parents) if os.path.lexists(p))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
            raise BadInput(f"outputs need a folder, and {nearest} is none that you may write in")
    return target


class _InputResolver:
    """Expands one job's sources into inputs, and collects warnings about those it can't read."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._locations = folder, Locations(folder)
        self._indexes: dict[str, BlockIndex] = {}
        self._siblings = Counter[str]()
        self._problems: list[str] = []
        self._unreadable_count = 0
        self.warnings: list[str] = []

    def resolve(self, given: Iterable[Argument], *, unchecked: bool) -> list[TaskInput]:
        """A source that can't be read here fails only its own tasks, unless none can be read."""
        sources, inputs = [*map(normalize_source, given)], list[TaskInput]()
        self._siblings.update(posixpath.dirname(location_path(source)) for source in sources)
        for source in sources:
            try:
                inputs += itertools.islice(self._inputs_at(source), INPUTS_MAX + 1)
            except OperationError as error:
                inputs.append(self._unreadable(source, error))
            if len(inputs) > INPUTS_MAX:
                raise BadInput(f"a job has up to {INPUTS_MAX:,} inputs; split it into several")
        if inputs and self._unreadable_count == len(inputs) and not unchecked:
            remedy = "if only the nodes reach it, say so with --unchecked"
            if not (is_url(sources[0]) or os.path.lexists(sources[0])):
                remedy = f"if it is only on some nodes' disks, run `rackbank blocks add`; {remedy}"
            raise BadInput(f"{self._problems[0]}; {remedy}")
        if not inputs:
            shown = listed([TaskInput(source).redacted for source in sources])
            raise BadInput(f"there is no file in {shown}")
        if len(msgpack.packb(inputs)) > INPUTS_BYTES_MAX:
            limit = f"{INPUTS_BYTES_MAX >> 20}M"
            raise BadInput(f"the inputs' names and places take over {limit}; split the job")
        self.warnings += [] if unchecked else self._problems
        self._warn_of_missing_members(inputs)
        return inputs

    def _unreadable(self, source: str, error: OperationError) -> TaskInput:
        """The input for a source that can't be read from this machine.

        A URL gets a unique version. Its server may not report changes, and then a copy cached for
        another job could be stale.
        """
        self._unreadable_count += 1
        self._problems.append(f"input {TaskInput(source).redacted}: {error}")
        return TaskInput(source, version=_unique_version() if is_url(source) else "")

    def _inputs_at(self, source: str) -> Iterator[TaskInput]:
        """Yields the inputs for one file, or for each file beneath a folder."""
        storage = None if is_url(source) else self._configured_storage(source)
        if isinstance(storage, WebHdfsClient):
            storage.status_of(source)  # Finds the active name node.
            source = storage.url_of(source)
        elif is_hdfs(source):
            storage = WebHdfsClient([source])
            source = storage.url_of(normalize_path(split_url(source)[1]))
        known = self._cluster_blocks(source)
        registered = _by_file(each for each in known if each.encoding != CACHED)
        cached = {each[:3]: each.nodes[:_HINTS_MAX] for each in known if each.encoding == CACHED}
        inputs = [each for blocks in registered.values() for each in _registered_inputs(blocks)]
        try:
            with as_operation_errors():
                files = remote_storage_for(source, STORAGE_TIMEOUT_S).files(source)
                stats = dict(itertools.islice(files, INPUTS_MAX + 1))
        except OperationError as error:
            if not inputs:
                raise
            if os.path.isdir(source):  # noqa: PTH112  # Path.is_dir raises if access is denied.
                self._problems.append(f"only the registered files in {source} are read: {error}")
            stats = {}
        stored = self._storage_blocks(source, storage) if stats else {}
        for file, stat in stats.items():
            if not is_url(file) and file.encode(errors="replace").decode() != file:
                raise BadInput(f"{quoted(file)} isn't named in UTF-8; rename it")
            if file in registered:
                continue
            if isinstance(stat, OperationError):
                inputs.append(self._unreadable(normalize_source(file), stat))
            else:
                blocks = stored.get(split_url(file)[1] if is_hdfs(file) else file, [])
                inputs += _remote_inputs(normalize_source(file), stat, blocks)
        for each in sorted(inputs, key=lambda each: (each.source, each.offset or 0)):
            extent = location_path(each.source), each.offset or 0, each.length
            yield each._replace(cached_on=cached.get(extent, ()))

    def _configured_storage(self, path: str) -> Storage | None:
        """The path's storage in locations.toml, unless that is a central server, near no node."""
        storage = self._locations._configured_storage(path)
        return None if isinstance(storage, CentralServer) else storage

    def _cluster_blocks(self, source: str) -> list[Block]:
        """The blocks of a source that members have registered or cached."""
        path = location_path(source)
        folder = posixpath.dirname(path)
        asked = folder if self._siblings[folder] > _SIBLINGS_MAX else path
        if asked not in self._indexes:
            registered = RegisteredBlocks(self._folder)
            try:
                blocks = registered.get_block_info(asked)
            except NoSuchFile:
                blocks = []
            if not registered.is_complete and any(each.encoding != CACHED for each in blocks):
                raise Failure(
                    f"some members didn't answer, so blocks of {quoted(path)} may be missing; "
                    "try again in a moment"
                )
            self._indexes[asked] = BlockIndex("", blocks)
        found = self._indexes[asked].overlapping(path, 0, 2**62)
        return [each for each in found if each.encoding == CACHED or not is_url(source)]

    def _storage_blocks(self, source: str, storage: Storage | None) -> dict[str, list[Block]]:
        """The blocks of a source, by file, as HDFS or a listing reports them."""
        if storage is None:
            return {}
        path = split_url(source)[1] if is_url(source) else source
        try:
            return _by_file(self._locations.get_block_info(path, storage=storage))
        except NoSuchFile:
            return {}

    def _warn_of_missing_members(self, inputs: list[TaskInput]) -> None:
        if any(each.is_registered for each in inputs):
            members = ask(self._folder, "GetStatus")["members"]
            if gone := [each["name"] for each in members if is_gone(each)]:
                self.warnings.append(f"blocks that only {listed(gone)} had are left out")


def _by_file(blocks: Iterable[Block]) -> dict[str, list[Block]]:
    files: dict[str, list[Block]] = {}
    for block in blocks:
        files.setdefault(block.file, []).append(block)
    return files


def _tiling(blocks: list[Block]) -> list[Block] | None:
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


def _registered_inputs(blocks: list[Block]) -> list[TaskInput]:
    """The inputs for a file whose blocks are registered on nodes' disks."""
    file, whole = blocks[0].file, [each for each in blocks if each.encoding == REPLICATED]
    if not whole:
        raise BadInput(f"{quoted(file)} is registered in coded parts, which tasks can't be given")
    if (tiles := _tiling(whole)) is None:
        raise Failure(f"no live member has a part of {quoted(file)}; see `rackbank locate`")
    return [each._replace(is_registered=True) for each in _block_inputs(file, "", tiles)]


def _unique_version() -> str:
    return UNVERSIONED + secrets.token_hex(8)


def _remote_inputs(source: str, stat: FileStat, blocks: list[Block]) -> list[TaskInput]:
    """The inputs for a file in remote storage: one for each block, or else the whole file."""
    version = stat.version or _unique_version()
    tiles = _tiling(blocks) if blocks else None
    if not tiles or tiles[-1].offset + tiles[-1].length != stat.length:  # A listing may be old.
        return [TaskInput(source, stat.length, version)]
    return _block_inputs(source, version, tiles)


def _block_inputs(source: str, version: str, tiles: list[Block]) -> list[TaskInput]:
    offsets = [tile.offset for tile in tiles] if len(tiles) > 1 else [None]
    return [
        TaskInput(source, tile.length, version, offset, tile.nodes * (tile.encoding == REPLICATED))
        for tile, offset in zip(tiles, offsets, strict=True)
    ]
