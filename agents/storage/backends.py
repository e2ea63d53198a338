"""Picks the `RemoteStorage` for a path or URL, with fsspec for all unfamiliar kinds of URL."""

import contextlib
import datetime
import os
import time
from collections.abc import Iterable, Iterator
from typing import Any

from rackbank.agents.storage import remote
from rackbank.agents.storage.remote import FileStat, RemoteStorage
from rackbank.common.errors import OperationError

_VERSION_KEYS = ("ETag", "etag", "generation", "mtime", "LastModified", "last_modified", "modify")


def remote_storage_for(source: str, timeout_s: float) -> RemoteStorage:
    """The backend for a path or URL. The HTTP client is imported only if it is needed."""
    if source.startswith("/"):
        return remote.MountedStorage()
    if remote.is_hdfs(source):
        from rackbank.agents.storage.webhdfs import HdfsStorage

        return HdfsStorage(timeout_s)
    if source.startswith(("http://", "https://")):
        from rackbank.agents.storage.web import HttpStorage

        return HttpStorage(timeout_s)
    return FsspecStorage(source)


def _stat_of(details: dict[str, Any]) -> FileStat:
    version = ":".join(str(details[key]) for key in _VERSION_KEYS if details.get(key))[:500]
    if not isinstance(details.get("size"), int):
        raise OperationError("its server doesn't say how large it is", is_permanent=True)
    changed = details.get("mtime") or details.get("last_modified")
    changed = changed.timestamp() if isinstance(changed, datetime.datetime) else changed
    is_coarse = isinstance(changed, int | float) and changed % 1 == 0
    is_recent = bool(is_coarse and changed and time.time() - changed < remote.RECENT_S)
    # FTP's time is text, in the server's zone, so its age isn't known.
    is_recent |= "modify" in details
    return FileStat(details["size"], version, f"{details['size']}:{version}", is_recent)


class FsspecStorage:
    """Files at any URL that fsspec can open, such as s3:// and gs://."""

    def __init__(self, url: str) -> None:
        """Imports the plugin that the URL needs, and opens nothing."""
        scheme = url.partition("://")[0]
        try:
            import fsspec

            fsspec.get_filesystem_class(scheme)
        except ValueError:
            raise OperationError(f"fsspec knows no {scheme}://", is_permanent=True) from None
        except ImportError as error:
            remedy = "pip install 'rackbank[data]'" if error.name == "fsspec" else error
            reason = f"{scheme}:// needs a package: {remedy}"
            raise OperationError(reason, is_permanent=True) from None

    def stat(self, source: str) -> FileStat:
        system, path = self._open(source)
        if (details := system.info(path))["type"] != "file":
            raise OperationError("it is no ordinary file", is_permanent=True)
        if (stat := _stat_of(details)).length:
            system.cat_file(path, 0, 1)  # Being allowed to list a file doesn't imply reading it.
        return stat

    def files(self, source: str) -> Iterator[tuple[str, FileStat | OperationError]]:
        system, top = self._open(source)
        if system.info(top)["type"] != "directory":
            yield source, self.stat(source)
            return
        for path in system.find(top):
            # Each file is queried alone, since a listing may format its version differently.
            file = source.rstrip("/") + path.removeprefix(top.rstrip("/"))
            try:
                with remote.as_operation_errors(), contextlib.suppress(FileNotFoundError):
                    system.invalidate_cache()
                    if (details := system.info(path))["type"] == "file":
                        yield file, _stat_of(details)
            except OperationError as error:
                yield file, error

    def read(self, source: str, start: int, length: int) -> Iterator[bytes]:
        system, path = self._open(source)
        with system.open(path, "rb") as file:
            file.seek(start)
            yield from remote.read_chunks(file, length)

    def write(self, target: str, chunks: Iterable[bytes]) -> None:
        system, path = self._open(target)
        folder, _, name = path.rpartition("/")
        system.makedirs(folder, exist_ok=True)
        temp = f"{folder}/.{name}.{os.urandom(6).hex()}.part"
        try:
            with system.open(temp, "wb") as file:
                for chunk in chunks:
                    file.write(chunk)
            system.mv(temp, path)
        except BaseException:
            with contextlib.suppress(Exception):
                system.rm_file(temp)
            raise

    def _open(self, url: str) -> tuple[Any, str]:
        import fsspec.config
        import fsspec.core

        # A proxy imports fsspec before it becomes the user, so reload the settings as the user.
        fsspec.config.conf.clear()
        folder = os.environ.get("FSSPEC_CONFIG_DIR") or os.path.expanduser("~/.config/fsspec")  # noqa: PTH111
        fsspec.config.set_conf_files(folder, fsspec.config.conf)
        fsspec.config.set_conf_env(fsspec.config.conf)
        system, path = fsspec.core.url_to_fs(url)
        system.invalidate_cache()
        return system, path
