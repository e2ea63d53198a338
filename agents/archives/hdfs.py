"""Files in HDFS, through WebHDFS, which are only read."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from rackbank.agents.archives import Look, Refusal
from rackbank.agents.storage.webhdfs import Unavailable, WebHdfs, split_url
from rackbank.topology.text.inputs import RackbankError


def _look_of(status: Any) -> Look:
    version = f"{status['length']}:{status.get('modificationTime')}:{status.get('fileId')}"
    return Look(status["length"], version, version)


@contextlib.contextmanager
def _asking(url: str) -> Iterator[tuple[WebHdfs, str]]:
    try:
        yield WebHdfs([url]), split_url(url)[1]
    except RackbankError as error:
        raise Refusal(str(error), is_lasting=not isinstance(error, Unavailable)) from None


class Hdfs:
    def __init__(self, patience_s: float) -> None:
        self._patience_s = patience_s

    def look(self, source: str) -> Look:
        with _asking(source) as (hdfs, path):
            status = hdfs.status_of(path)
        if status["type"] != "FILE":
            raise Refusal("it is no ordinary file", is_lasting=True)
        for _ in self.read(source, 0, min(1, status["length"])):  # Anyone may see a status.
            pass
        return _look_of(status)

    def files(self, source: str) -> Iterator[tuple[str, Look]]:
        with _asking(source) as (hdfs, top):
            for path, status in hdfs.files(top):
                yield hdfs.url_of(path), _look_of(status)

    def read(self, source: str, start: int, length: int) -> Iterator[bytes]:
        from rackbank.agents.archives.web import body_chunks, open_url

        with _asking(source) as (hdfs, path):
            url = hdfs.request_to_open(path, start, length)
        with open_url(url, self._patience_s) as response:
            yield from body_chunks(response, 0, length)

    def write(self, target: str, pieces: Iterable[bytes]) -> None:
        raise Refusal("WebHDFS is only read; use a mount, or hdfs://", is_lasting=True)
