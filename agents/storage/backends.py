"""Files at any other URL that fsspec can open, such as s3:// and gs://."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any

from rackbank.agents.storage.remote import (
    FileStat,
    MountedStorage,
    OperationError,
    RemoteStorage,
    as_operation_errors,
    is_hdfs,
    read_chunks,
)

_VERSION_KEYS = ("ETag", "etag", "generation", "mtime", "LastModified", "last_modified", "modify")


def remote_storage_for(source: str, patience_s: float) -> RemoteStorage:
    """The backend for a path or URL. The HTTP client is imported only if it is needed."""
    if source.startswith("/"):
        return MountedStorage()
    if is_hdfs(source):
        from rackbank.agents.storage.webhdfs import HdfsStorage

        return HdfsStorage(patience_s)
    if source.startswith(("http://", "https://")):
        from rackbank.agents.storage.web import HttpStorage

        return HttpStorage(patience_s)
    return FsspecStorage(source)


def _look_of(details: dict[str, Any]) -> FileStat:
    version = ":".join(str(details[key]) for key in _VERSION_KEYS if details.get(key))[:500]
    if not isinstance(details.get("size"), int):
        raise OperationError("its server doesn't say how large it is", is_lasting=True)
    return FileStat(details["size"], version, f"{details['size']}:{version}")


class FsspecStorage:
    def __init__(self, url: str) -> None:
        """It imports what the URL needs, and opens nothing."""
        scheme = url.partition("://")[0]
        try:
            import fsspec

            fsspec.get_filesystem_class(scheme)
        except ValueError:
            raise OperationError(f"fsspec knows no {scheme}://", is_lasting=True) from None
        except ImportError as error:
            remedy = "pip install 'rackbank[data]'" if error.name == "fsspec" else error
            raise OperationError(
                f"{scheme}:// needs a package: {remedy}", is_lasting=True
            ) from None

    def stat(self, source: str) -> FileStat:
        system, path = self._open(source)
        if (details := system.info(path))["type"] != "file":
            raise OperationError("it is no ordinary file", is_lasting=True)
        if (look := _look_of(details)).length:
            system.cat_file(path, 0, 1)  # Those who may list a file may not all read it.
        return look

    def files(self, source: str) -> Iterator[tuple[str, FileStat | OperationError]]:
        system, top = self._open(source)
        if system.info(top)["type"] != "directory":
            yield source, self.stat(source)
            return
        for path in system.find(top):
            # Asked one by one, as a listing may word a version otherwise.
            file = source.rstrip("/") + path.removeprefix(top.rstrip("/"))
            try:
                with as_operation_errors(), contextlib.suppress(FileNotFoundError):
                    if (details := self._fresh_details(system, path))["type"] == "file":
                        yield file, _look_of(details)
            except OperationError as refusal:
                yield file, refusal

    def read(self, source: str, start: int, length: int) -> Iterator[bytes]:
        system, path = self._open(source)
        with system.open(path, "rb") as file:
            file.seek(start)
            # Its files have a `read1` in name only.
            yield from read_chunks(SimpleNamespace(read=file.read), length)

    def write(self, target: str, pieces: Iterable[bytes]) -> None:
        system, path = self._open(target)
        folder, _, name = path.rpartition("/")
        system.makedirs(folder, exist_ok=True)
        draft = f"{folder}/.{name}.{os.urandom(6).hex()}.part"
        try:
            with system.open(draft, "wb") as file:
                for piece in pieces:
                    file.write(piece)
            system.mv(draft, path)
        except BaseException:
            with contextlib.suppress(Exception):
                system.rm_file(draft)
            raise

    def _fresh_details(self, system: Any, path: str) -> Any:
        system.invalidate_cache()
        return system.info(path)

    def _open(self, url: str) -> tuple[Any, str]:
        import fsspec.config
        import fsspec.core

        # A proxy imported fsspec before it was the user, so it has read another's settings.
        fsspec.config.conf.clear()
        folder = os.environ.get("FSSPEC_CONFIG_DIR") or os.path.expanduser("~/.config/fsspec")  # noqa: PTH111
        fsspec.config.set_conf_files(folder, fsspec.config.conf)
        fsspec.config.set_conf_env(fsspec.config.conf)
        system, path = fsspec.core.url_to_fs(url)
        system.invalidate_cache()
        return system, path
