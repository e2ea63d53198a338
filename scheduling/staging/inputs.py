"""Describes what a task reads. Runners and clients use these types, so this imports very little."""

import posixpath
import re
from collections.abc import Mapping
from typing import NamedTuple

UNVERSIONED = "once:"
"""Starts the version of a URL whose server gives none. A copy then serves only its own job."""
PART = "part"
"""The version of a range of a registered file, of which a home gives as much as it has."""
SNIFFED_BYTES = 1 << 20
"""How much of a registered file's start shows whether it is text."""
CUT_SHORT = "it ended after"
"""Starts the error of a read that its server began and didn't finish."""
NAME_NODES_VARIABLE = "HADOOP_RACKBANK_NAME_NODES"
"""Lists the name nodes that stand in for each other: commas within a set, and spaces between."""
_ACCESS_PREFIXES = ("AWS_", "AZURE_", "FSSPEC_", "GCSFS_", "GOOGLE_", "HADOOP_", "KRB5", "SSL_")
_ACCESS_NAMES = ("HOME", "USER", "RACKBANK_HDFS_TOKEN")
_ACCESS_BYTES_MAX = 64 << 10


class TaskInput(NamedTuple):
    """A file, or one block of a file, that tasks read."""

    source: str
    """An absolute path, or a URL."""
    length: int = 0
    version: str = ""
    """The file's version at submission, if it could be seen then."""
    offset: int | None = None
    """None for a whole file."""
    homes: tuple[str, ...] = ()
    """The hosts that hold the original on their own disks. Each is called a *home* of the file."""
    is_registered: bool = False
    """Whether only its homes can open the file, as after `rackbank blocks add`."""
    cached_on: tuple[str, ...] = ()
    """The nodes that had a cached copy at submission."""

    @property
    def redacted(self) -> str:
        """The source, without the parts of a URL that may be secret."""
        if not is_url(self.source):
            return self.source
        scheme, _, rest = self.source.partition("://")
        authority, slash, path = rest.partition("?")[0].partition("#")[0].partition("/")
        return f"{scheme}://{authority.rpartition('@')[2]}{slash}{path}"


class SplitVersion(NamedTuple):
    """A `TaskInput.version` that marks the input as one of several blocks of a registered file.

    The task then reads the lines that start in its block. `str` and `parse` convert the text.
    """

    file_length: int
    others: tuple[str, ...] = ()
    """If no node has the whole file: those that may have bytes which the input's homes lack."""

    def __str__(self) -> str:
        return " ".join(("split", str(self.file_length), *self.others))

    @staticmethod
    def parse(version: str) -> "SplitVersion | None":
        found = re.fullmatch("split ([0-9]{1,18})( .*)?", version)
        return SplitVersion(int(found[1]), tuple((found[2] or "").split())) if found else None


class PartScan(NamedTuple):
    """The result of reading into a `PART`: where its first line ends, and whether it is binary."""

    line_length: int
    """The bytes up to and including its first line feed, or 0 if it has none."""
    has_nul: bool
    """Whether there is a NUL among its first `SNIFFED_BYTES`."""


class StagingRequest(NamedTuple):
    """What the node must prepare before a task may start."""

    input: TaskInput | None
    access: dict[str, str]
    has_output: bool = False


class StagingResult(NamedTuple):
    """The node's answer to a `StagingRequest`: the task's extra environment, or a fault."""

    variables: dict[str, str]
    fault: str = ""
    is_node_fault: bool = False
    """If set, the attempt counts as lost, and the task is tried on another node."""


def server_of(file: TaskInput) -> str:
    """A URL's scheme and host. A path's first two folders stand for its mount."""
    place = file.redacted if is_url(file.source) else posixpath.dirname(file.source)
    return "/".join(place.split("/")[:3])


def is_url(source: str) -> bool:
    return not source.startswith("/")


def access_variables(environment: Mapping[bytes, bytes]) -> dict[str, str]:
    """The environment variables that say how to reach remote storage, and as whom."""
    access, room = {}, _ACCESS_BYTES_MAX
    for raw_name, value in environment.items():
        name = raw_name.decode(errors="replace")
        is_proxy = name.lower().endswith("_proxy")
        if is_proxy or name in _ACCESS_NAMES or name.startswith(_ACCESS_PREFIXES):
            room -= len(name) + len(value)
            access.update({name: value.decode(errors="replace")} if room >= 0 else {})
    return access


def location_path(source: str) -> str:
    """The path under which the data location service lists a source's cached copies."""
    return "/" + TaskInput(source).redacted.replace("://", "/", 1) if is_url(source) else source
