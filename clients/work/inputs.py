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
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar
from urllib.parse import unquote

import msgpack

from rackbank.agents.locations.service import Locations
from rackbank.agents.network.local_client import ask, is_gone
from rackbank.agents.storage import splits, webhdfs
from rackbank.agents.storage.backends import remote_storage_for
from rackbank.agents.storage.blocks import CentralServer, RegisteredBlocks
from rackbank.agents.storage.remote import FileStat, RemoteStorage, as_operation_errors, is_hdfs
from rackbank.agents.storage.webhdfs import NameNodeUnavailable, WebHdfsClient, split_url
from rackbank.clients.work import splitting
from rackbank.clients.work.arguments import Argument, check_integer
from rackbank.common.aliases import Json
from rackbank.common.errors import BadInput, Failure, OperationError, listed, quoted
from rackbank.scheduling.limits import INPUTS_BYTES_MAX, INPUTS_MAX, TASKS_MAX
from rackbank.scheduling.staging.inputs import (
    NAME_NODES_VARIABLE,
    UNVERSIONED,
    TaskInput,
    is_url,
    location_path,
    server_of,
)
from rackbank.topology.blocks import (
    PATH_BYTES_MAX,
    Block,
    BlockIndex,
    NoSuchFile,
    Storage,
    normalize_path,
)
from rackbank.topology.inventory import CACHED

_Sources = Argument | Iterable[Argument]
_Stats = dict[str, FileStat | OperationError]
_Result = TypeVar("_Result")
STORAGE_TIMEOUT_S = 30.0
OUTAGE_S = 20.0
"""How long one submission waits, in all, for storage that is down."""
_PAUSE_S = 1.0
_SETTLE_WAITS_MAX = 3
"""How often one submission waits for the second of a file's last change to pass."""
_TOO_MANY = f"a job has up to {INPUTS_MAX:,} inputs; split it into several"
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
    folder: Path,
    spec: Json,
    inputs: _Sources | None,
    output: Argument | None,
    *,
    unchecked: bool,
    exact_blocks: bool = False,
) -> list[str]:
    """Adds the inputs and the output folder to a job's spec. Returns any warnings."""
    if output is not None:
        spec["output"] = _check_output(output, unchecked=unchecked)
    if inputs is None:
        return []
    given = [inputs] if isinstance(inputs, str | bytes | os.PathLike) else list(inputs)
    if not given:
        raise BadInput("the list of inputs is empty; give at least one, or None")
    resolver = _InputResolver(folder, unchecked=unchecked, exact_blocks=exact_blocks)
    spec["inputs"] = resolver.resolve(given)
    if sets := " ".join(sorted(resolver.name_node_sets)):
        variables = spec["command"].environment | {NAME_NODES_VARIABLE.encode(): sets.encode()}
        spec["command"] = spec["command"]._replace(environment=variables)
    spec["tasks"] *= len(spec["inputs"])
    check_integer("the number of tasks for all inputs", spec["tasks"], 1, TASKS_MAX)
    return resolver.warnings


def refresh_inputs(folder: Path, spec: Json, tasks: Iterable[int]) -> list[str]:
    """Lets a retry of these tasks read files that were mended meanwhile. Returns any warnings.

    A file is left as it was if it is split, or if any of its tasks has succeeded, since the tasks
    would then see different versions of it.
    """
    resolver = _InputResolver(folder, unchecked=True, exact_blocks=False)
    spec["inputs"] = inputs = [TaskInput(*each) for each in spec["inputs"]]
    tasks_each, changed = spec["tasks"] // len(inputs), []
    for number, count in Counter(task // tasks_each for task in tasks).items():
        if count == tasks_each and (old := inputs[number]).offset is None:
            inputs[number] = new = resolver.present_version(old)
            if new != old and old.version and not old.version.startswith(UNVERSIONED):
                changed.append(old.redacted)
    return [f"the retry reads the present version of {listed(changed)}"] if changed else []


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

    def __init__(self, folder: Path, *, unchecked: bool, exact_blocks: bool) -> None:
        self._folder, self._locations = folder, Locations(folder)
        self._unchecked, self._exact_blocks = unchecked, exact_blocks
        self._outage_left_s = 0.0 if unchecked else OUTAGE_S
        self._settle_waits_left = _SETTLE_WAITS_MAX
        self._servers_down: set[str] = set()
        self._hidden: dict[str, None] = {}
        self.name_node_sets: set[str] = set()
        self._indexes: dict[str, BlockIndex] = {}
        self._siblings = Counter[str]()
        self._problems: list[str] = []
        self._unreadable_count = 0
        self.warnings: list[str] = []

    def resolve(self, given: Iterable[Argument]) -> list[TaskInput]:
        """A source that can't be read here fails only its own tasks, unless none can be read."""
        sources, inputs = [*map(normalize_source, given)], list[TaskInput]()
        self._siblings.update(posixpath.dirname(location_path(source)) for source in sources)
        for source in sources:
            try:
                inputs += itertools.islice(self._inputs_at(source), INPUTS_MAX + 1)
            except OperationError as error:
                inputs.append(self._unreadable(source, error))
            if len(inputs) > INPUTS_MAX:
                raise BadInput(_TOO_MANY)
        if inputs and self._unreadable_count == len(inputs) and not self._unchecked:
            remedy = "if only the nodes reach it, say so with --unchecked"
            if not (is_url(sources[0]) or os.path.lexists(sources[0])):
                remedy = f"if it is only on some nodes' disks, run `rackbank blocks add`; {remedy}"
            raise BadInput(f"{self._problems[0]}; {remedy}")
        hidden = 'Hadoop leaves out names that start with "_" or "."'
        if not inputs:
            shown = listed([TaskInput(source).redacted for source in sources])
            raise BadInput(f"there is no file in {shown}" + f"; {hidden}" * bool(self._hidden))
        if len(msgpack.packb(inputs)) > INPUTS_BYTES_MAX:
            limit = f"{INPUTS_BYTES_MAX >> 20}M"
            raise BadInput(f"the inputs' names and places take over {limit}; split the job")
        self.warnings += [] if self._unchecked else self._problems
        if unusual := [quoted(n) for n in self._hidden if not n.endswith(("/_SUCCESS", ".crc"))]:
            self.warnings.append(f"{hidden}, so there is no task for {listed(unusual)}")
        self._warn_of_missing_members(inputs)
        return inputs

    def present_version(self, file: TaskInput) -> TaskInput:
        """A whole file's input as it would be now, or as it was if that can't be seen from here."""
        source = file.source
        if file.version.startswith(UNVERSIONED):
            return TaskInput(source, version=_unique_version())
        if file.is_registered or not file.version or server_of(file) in self._servers_down:
            return file
        try:
            stat = self._list(remote_storage_for(source, STORAGE_TIMEOUT_S), source).get(source)
        except OperationError as error:
            if not error.is_permanent:  # Each further file would wait for the timeout.
                self._servers_down.add(server_of(file))
            return file
        if not isinstance(stat, FileStat) or stat.version == file.version:
            return file
        return _remote_inputs(source, stat, [])[0]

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
        remote: RemoteStorage | None = None
        if isinstance(storage, WebHdfsClient) or is_hdfs(source):
            source, storage, remote = self._open_hdfs(source, storage)
        known = self._cluster_blocks(source)
        registered = _by_file(each for each in known if each.encoding != CACHED)
        cached = {each[:3]: each.nodes[:_HINTS_MAX] for each in known if each.encoding == CACHED}
        inputs: list[TaskInput] = []
        for blocks in registered.values():
            inputs += splitting.registered_inputs(blocks, exact=self._exact_blocks)
        try:
            remote = remote or remote_storage_for(source, STORAGE_TIMEOUT_S)
            stats = self._list(remote, source)
        except OperationError as error:
            if not inputs:
                raise
            if os.path.isdir(source):  # noqa: PTH112  # Path.is_dir raises if access is denied.
                self._problems.append(f"only the registered files in {source} are read: {error}")
            stats = {}
        if storage or source.startswith(("hdfs://", "viewfs://")):
            stats = {f: stat for f, stat in stats.items() if not self._is_hidden_in(source, f)}
        stored = self._with_retries(lambda: self._storage_blocks(source, storage)) if stats else {}
        to_cut: list[list[TaskInput]] = []
        for file, stat in stats.items():
            if not is_url(file) and file.encode(errors="replace").decode() != file:
                raise BadInput(f"{quoted(file)} isn't named in UTF-8; rename it")
            if file in registered:
                continue
            if isinstance(stat, OperationError):
                inputs.append(self._unreadable(normalize_source(file), stat))
            else:
                blocks = stored.get(split_url(file)[1] if is_hdfs(file) else file, [])
                pieces = _remote_inputs(normalize_source(file), stat, blocks)
                if self._exact_blocks or len(pieces) == 1:
                    inputs += pieces
                elif splits.is_splittable(file):
                    to_cut.append(pieces)
                else:
                    inputs.append(splitting.whole_file(pieces))
        inputs += self._cut_at_line_ends(remote, to_cut) if remote and to_cut else []
        for each in sorted(inputs, key=lambda each: (each.source, each.offset or 0)):
            extent = location_path(each.source), each.offset or 0, each.length
            yield each._replace(cached_on=cached.get(extent, ()))

    def _with_retries(self, action: Callable[[], _Result]) -> _Result:
        """Repeats an action while its storage is down, until the time for outages is used up."""
        while True:
            began_at = time.monotonic()
            try:
                return action()
            except (OperationError, NameNodeUnavailable) as error:
                if getattr(error, "is_permanent", False) or self._outage_left_s <= 0:
                    raise
                asked_s = min(error.retry_after_s, self._outage_left_s)
            time.sleep(max(_PAUSE_S, asked_s))
            self._outage_left_s -= time.monotonic() - began_at

    def _open_hdfs(self, source: str, mapped: Storage | None) -> tuple[str, Storage, RemoteStorage]:
        """The source's URL, and the clients that find its blocks and that read it."""
        if isinstance(mapped, WebHdfsClient):
            self._with_retries(lambda: mapped.status_of(source))  # Finds the active name node.
            path, client = source, WebHdfsClient(mapped.name_nodes)
            mapped.skips = self._is_hidden
        else:
            settings, path = self._locations._settings, normalize_path(split_url(source)[1])
            sets = settings.name_node_sets if settings else ()
            client = WebHdfsClient(webhdfs.name_nodes_for(source, sets))
        client.skips = self._is_hidden
        if len(client.name_nodes) > 1:
            self.name_node_sets.add(",".join(sorted(client.name_nodes)))
        return client.url_of(path), mapped or client, webhdfs.HdfsStorage(STORAGE_TIMEOUT_S, client)

    def _is_hidden(self, path: str) -> bool:
        if is_hidden := splits.is_hidden(posixpath.basename(path)):
            self._hidden[path] = None
        return is_hidden

    def _is_hidden_in(self, folder: str, file: str) -> bool:
        parts = file.removeprefix(folder).strip("/").split("/")
        paths = itertools.accumulate(parts, posixpath.join, initial=folder)
        return any(map(self._is_hidden, itertools.islice(paths, 1, None)))

    def _list(self, remote: RemoteStorage, source: str) -> _Stats:
        """The files at a source, each with a version that any later change will alter.

        A version in whole seconds can't show another change within its own second. So it counts
        only once that second has passed, or else a copy could be stale for later jobs.
        """

        def listing() -> _Stats:
            with as_operation_errors():
                return dict(itertools.islice(remote.files(source), INPUTS_MAX + 1))

        def recent(stats: _Stats) -> dict[str, FileStat]:
            return {f: s for f, s in stats.items() if isinstance(s, FileStat) and s.is_recent}

        stats, settled = self._with_retries(listing), {}
        if self._settle_waits_left and any(each.version for each in recent(stats).values()):
            self._settle_waits_left -= 1
            time.sleep(1.0)
            stats, settled = self._with_retries(listing), stats
        unsettled = ((f, stat) for f, stat in recent(stats).items() if stat != settled.get(f))
        return stats | {file: stat._replace(version="") for file, stat in unsettled}

    def _cut_at_line_ends(
        self, remote: RemoteStorage, files: list[list[TaskInput]]
    ) -> Iterator[TaskInput]:
        """Reads the start of each block. A file that can't be read from here is left whole."""
        starts: dict[TaskInput, int | None] = {}
        faults: dict[str, OperationError] = {}

        def probe(block: TaskInput) -> None:
            start = block.offset or 0
            try:
                with as_operation_errors():
                    if block not in starts and block.source not in faults:
                        end = start + block.length
                        starts[block] = splits.first_line_start(remote, block.source, start, end)
            except OperationError as error:
                if not error.is_permanent:
                    raise
                faults[block.source] = error

        def probe_all() -> None:
            with ThreadPoolExecutor(webhdfs.REQUESTS_AT_ONCE) as pool:
                list(pool.map(probe, itertools.chain(*files)))

        if sum(map(len, files)) > INPUTS_MAX:
            raise BadInput(_TOO_MANY)
        try:
            self._with_retries(probe_all)
        except OperationError as error:
            faults = {blocks[0].source: error for blocks in files} | faults
        for blocks in files:
            if all(each in starts for each in blocks):
                yield from splitting.at_line_ends(blocks, starts)
            else:
                cause = f"its lines can't be found from here: {faults[blocks[0].source]}"
                self.warnings.append(f"input {blocks[0].redacted} isn't split, as {cause}")
                yield splitting.whole_file(blocks)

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


def _unique_version() -> str:
    return UNVERSIONED + secrets.token_hex(8)


def _remote_inputs(source: str, stat: FileStat, blocks: list[Block]) -> list[TaskInput]:
    """The inputs for a file in remote storage: one for each block, or else the whole file."""
    version = stat.version or _unique_version()
    tiles = splitting.tiling(blocks) if blocks else None
    if not tiles or tiles[-1].offset + tiles[-1].length != stat.length:  # A listing may be old.
        return [TaskInput(source, stat.length, version)]
    return splitting.block_inputs(source, version, tiles)
