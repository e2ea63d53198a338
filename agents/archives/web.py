"""Files on a web server, which are only read."""

import base64
import encodings.idna  # noqa: F401  # A proxy can't count on importing it later.
import re
import string
import urllib.error
import urllib.request
from collections.abc import Iterable, Iterator
from http.client import HTTPResponse
from urllib.parse import quote, unquote, urlsplit

from rackbank.agents.archives import Look, Refusal, pieces_of
from rackbank.agents.storage.webhdfs import web_opener

_PASSING_STATUSES = (408, 425, 429)


class _Identity(urllib.request.BaseHandler):
    """Goes along with a redirect only within its own origin."""

    def __init__(self, origin: str, authorization: str) -> None:
        self._origin, self._authorization = origin, authorization

    def http_request(self, request: urllib.request.Request) -> urllib.request.Request:
        if f"{request.full_url}/".startswith(self._origin):
            request.add_unredirected_header("Authorization", self._authorization)
        return request

    https_request = http_request


def open_url(url: str, patience_s: float, span: str = "") -> HTTPResponse:
    """`span` is a range of bytes, as HTTP writes it."""
    parts, opener = urlsplit(url), web_opener()
    identity, _, host = parts.netloc.rpartition("@")
    path, query = (quote(each, safe=string.punctuation) for each in (parts.path, parts.query))
    request = urllib.request.Request(parts._replace(netloc=host, path=path, query=query).geturl())
    if span:
        request.add_header("Range", f"bytes={span}")
    if identity:
        secret = base64.b64encode(unquote(identity).encode()).decode()
        opener.add_handler(_Identity(f"{parts.scheme}://{host}/", f"Basic {secret}"))
    try:
        response: HTTPResponse = opener.open(request, timeout=patience_s)
    except urllib.error.HTTPError as error:
        error.close()
        if span and error.code == 416:  # An empty file has no first byte.
            return open_url(url, patience_s)
        is_lasting = error.code < 500 and error.code not in _PASSING_STATUSES
        raise Refusal(f"HTTP {error.code} {error.reason}", is_lasting=is_lasting) from None
    except urllib.error.URLError as error:
        raise error.reason if isinstance(error.reason, OSError) else error from None
    return response


class Web:
    def __init__(self, patience_s: float) -> None:
        self._patience_s = patience_s

    def look(self, source: str) -> Look:
        """By asking for its first byte, since a signed URL is often good for GET alone."""
        with open_url(source, self._patience_s, "0-0") as response:
            headers = response.headers
        size = headers.get("Content-Range" if response.status == 206 else "Content-Length", "")
        if not (found := re.search(r"(?:^|/)([0-9]{1,18})\s*$", size)):
            raise Refusal("its server doesn't say how large it is", is_lasting=True)
        version = (headers.get("ETag") or headers.get("Last-Modified") or "")[:500]
        return Look(int(found[1]), version, f"{found[1]}:{version}")

    def files(self, source: str) -> list[tuple[str, Look]]:
        return [(source, self.look(source))]

    def read(self, source: str, start: int, length: int) -> Iterator[bytes]:
        with open_url(source, self._patience_s, f"{start}-" if start else "") as response:
            if response.status != 206:
                for _ in pieces_of(response, start):
                    pass
            yield from pieces_of(response, length)

    def write(self, target: str, pieces: Iterable[bytes]) -> None:
        raise Refusal("a web server can't be written to", is_lasting=True)
