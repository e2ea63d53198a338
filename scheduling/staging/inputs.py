"""What a task reads. Runners and clients handle these too, so this imports next to nothing."""

from collections.abc import Mapping
from typing import NamedTuple

UNVERSIONED = "once:"
"""Starts the version of a URL whose server tells of no changes. A copy serves only its own job."""
_ACCESS_PREFIXES = ("AWS_", "AZURE_", "FSSPEC_", "GCSFS_", "GOOGLE_", "HADOOP_", "KRB5", "SSL_")
_ACCESS_NAMES = ("HOME", "USER", "RACKBANK_HDFS_TOKEN")
_ACCESS_BYTES_MAX = 64 << 10


class TaskInput(NamedTuple):
    """A file, or one block of it."""

    source: str
    """An absolute path, or a URL."""
    length: int = 0
    version: str = ""
    """As it was at submission, where that could be seen."""
    offset: int | None = None
    """None for a whole file."""
    homes: tuple[str, ...] = ()
    """The hosts whose own disks have it."""
    is_registered: bool = False
    """Whether only its homes can open it."""
    cached_on: tuple[str, ...] = ()
    """At submission."""

    @property
    def redacted(self) -> str:
        """Without the parts of a URL that may be secret."""
        if not is_url(self.source):
            return self.source
        scheme, _, rest = self.source.partition("://")
        authority, slash, path = rest.partition("?")[0].partition("#")[0].partition("/")
        return f"{scheme}://{authority.rpartition('@')[2]}{slash}{path}"


class StagingRequest(NamedTuple):
    """What the node must see to before a task may start."""

    input: TaskInput | None
    access: dict[str, str]
    has_output: bool = False


class StagingResult(NamedTuple):
    """The node's answer to a `StagingRequest`."""

    variables: dict[str, str]
    fault: str = ""
    is_nodes_fault: bool = False
    """Then the task is lost, and so tried elsewhere."""


def is_url(source: str) -> bool:
    return not source.startswith("/")


def access_variables(environment: Mapping[bytes, bytes]) -> dict[str, str]:
    """The variables that say how to reach an archive, and as whom."""
    access, room = {}, _ACCESS_BYTES_MAX
    for raw_name, value in environment.items():
        name = raw_name.decode(errors="replace")
        is_proxy = name.lower().endswith("_proxy")
        if is_proxy or name in _ACCESS_NAMES or name.startswith(_ACCESS_PREFIXES):
            room -= len(name) + len(value)
            access.update({name: value.decode(errors="replace")} if room >= 0 else {})
    return access


def location_path(source: str) -> str:
    """The path under which the data location service lists its cached copies."""
    return "/" + TaskInput(source).redacted.replace("://", "/", 1) if is_url(source) else source
