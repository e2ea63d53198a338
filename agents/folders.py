"""The paths of the cluster folder and the agents' sockets, and helpers for writing files."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from rackbank.common.errors import BadInput, Failure, RackbankError, quoted
from rackbank.common.text import parse_toml, read_text

SYSTEM_CLUSTER = Path("/etc/rackbank")
SYSTEM_STATE = Path("/var/lib/rackbank")
SYSTEM_SOCKETS = Path("/run/rackbank")
CONFIGURATION = "cluster.toml"
LOCATIONS = "locations.toml"
DEV_PLAN = "dev.json"
DEV_MEMBERS = "members"
DEV_VMS = "vms"
DEFAULT_PERIOD_S = 0.5
PERIOD_S_MIN, PERIOD_S_MAX = 0.05, 60.0
CLUSTER_ID_PATTERN = r"^[0-9a-f]{16}$"
_SOCKET_PATH_BYTES_MAX = 100


def chosen_cluster(given: str | os.PathLike[str] | None) -> Path | None:
    """The cluster folder that `--cluster` names, or else the environment, if either does."""
    chosen = given or os.environ.get("RACKBANK_CLUSTER")
    return Path(chosen).absolute() if chosen else None


def user_state_folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "rackbank"


def default_dev_cluster() -> Path:
    return user_state_folder() / "dev"


def find_cluster(given: str | os.PathLike[str] | None) -> Path:
    if chosen := chosen_cluster(given):
        return chosen
    dev = default_dev_cluster()
    return dev if not SYSTEM_CLUSTER.exists() and dev.exists() else SYSTEM_CLUSTER


def read_configuration(folder: Path) -> dict[str, object]:
    path = folder / CONFIGURATION
    with contextlib.suppress(PermissionError):  # Reading the file reports this error.
        if not path.exists():
            raise BadInput(
                f"{folder} is not a cluster folder, as it has no {CONFIGURATION}; name one with "
                "--cluster, or make one with `rackbank init` or `rackbank dev up`"
            )
    return parse_toml(read_text(path), str(path))


def socket_folders(folder: Path) -> list[Path]:
    """Where this cluster's local agents put their sockets, in order of preference."""
    cluster_id = read_configuration(folder).get("id")
    if not isinstance(cluster_id, str) or not re.match(CLUSTER_ID_PATTERN, cluster_id):
        raise BadInput(
            f"{folder / CONFIGURATION}: id: missing or changed; copy the file again from a member"
        )
    if (folder / DEV_PLAN).exists():
        return [folder / "run"]
    folders = [SYSTEM_SOCKETS / cluster_id]
    if runtime := os.environ.get("XDG_RUNTIME_DIR"):
        folders.append(Path(runtime, "rackbank", cluster_id))
    return [*folders, folder / "run"]


@contextlib.contextmanager
def open_folder(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def short_path(path: Path) -> Iterator[str]:
    """Yields a name for a Unix socket that fits in an address, however deep the socket lies."""
    if len(os.fsencode(path)) <= _SOCKET_PATH_BYTES_MAX:
        yield str(path)
        return
    with open_folder(path.parent) as folder:
        yield f"/proc/self/fd/{folder}/{path.name}"


def socket_name(member: str) -> str:
    if len(member) <= 64:
        return f"{member}.sock"
    import hashlib

    return f"{member[:48]}-{hashlib.sha256(member.encode()).hexdigest()[:15]}.sock"


def parse_cgroup_path(text: str) -> str:
    if not text.startswith("/") or ".." in text.split("/") or not text.isprintable():
        raise BadInput(f"{quoted(text)} won't do; write it as /proc/PID/cgroup does")
    return "/" + "/".join(part for part in text.split("/") if part not in ("", "."))


def folder_error(path: Path, error: OSError, flag: str) -> RackbankError:
    """The error for an unusable folder. A file in its place is the user's mistake."""
    is_file = isinstance(error, NotADirectoryError | FileExistsError)
    cause = "a file is in the way" if is_file else error.strerror
    return (BadInput if is_file else Failure)(f"{path}: {cause}; choose another folder with {flag}")


def write_file(path: Path, content: str | bytes, mode: int = 0o644) -> None:
    """Writes atomically: after a crash at any moment, the file is either unchanged or complete."""
    temp = path.with_name(f".{path.name}.new")
    try:
        with os.fdopen(os.open(temp, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
            os.fchmod(file.fileno(), mode)
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        temp.replace(path)
    except OSError as error:
        error.filename = str(path)
        raise
    finally:
        with contextlib.suppress(OSError):
            temp.unlink()
    with open_folder(path.parent) as folder:
        os.fsync(folder)


def file_identity(path: Path) -> tuple[int, int] | None:
    """A value that changes whenever the file is rewritten. None if there is no file."""
    with contextlib.suppress(FileNotFoundError):
        return (status := path.stat()).st_ino, status.st_mtime_ns
    return None


def is_present(path: Path) -> bool:
    """Like `Path.exists`, which in later Pythons takes any error to mean that there is no file."""
    with contextlib.suppress(NotADirectoryError):
        return file_identity(path) is not None
    return False


def files_in(folder: Path, pattern: str) -> list[Path]:
    """Like a sorted `Path.glob`, which in later Pythons takes any error to mean an empty folder."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return sorted(path for path in folder.iterdir() if path.match(pattern))
    return []


def remove_temp_files(folder: Path) -> None:
    """Removes what `write_file` left in a crash. Nothing may be writing in the folder."""
    for temp in folder.glob(".*.new"):
        with contextlib.suppress(OSError):
            temp.unlink()
