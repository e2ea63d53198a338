"""HTTP downloads with httpx, and files on a web server as read-only remote storage.

httpx is slow to import, so other modules import this one only when they have a URL to fetch.
"""

import base64
import contextlib
import encodings.idna  # noqa: F401  # Loaded on first use, when a proxy may no longer read it.
import errno
import re
import ssl
import time
from collections.abc import Iterable, Iterator
from email.utils import mktime_tz, parsedate_tz
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import certifi  # noqa: F401  # httpx loads these two on first use, likewise.
import httpcore  # noqa: F401
import httpx

from rackbank.agents.storage.remote import RECENT_S, FileStat
from rackbank.common.errors import OperationError

_SCHEMES = ("http", "https")
_REDIRECTS_MAX = 10
_TRANSIENT_STATUSES = (408, 425, 429)
_PERMANENT_SERVER_STATUSES = (501, 505, 511)
_HEADERS = {"Accept-Encoding": "identity", "Connection": "close", "User-Agent": "rackbank"}
"""With "identity", lengths and ranges are those of the file itself."""


@contextlib.contextmanager
def http_get(url: str, timeout_s: float, span: str = "") -> Iterator[httpx.Response]:
    """A response of any status, with its body unread. Raises `OSError`, also while it is read.

    `span` is a range of bytes, as HTTP writes it. Redirects are followed only to HTTP and HTTPS,
    and a password in the URL is sent only to the URL's own origin.
    """
    try:
        first = target = httpx.URL(urlsplit(url).geturl())  # httpx would look up a malformed host.
        for redirects in range(_REDIRECTS_MAX + 1):
            headers = _HEADERS | ({"Range": f"bytes={span}"} if span else {})
            if first.userinfo and (target.scheme, target.netloc) == (first.scheme, first.netloc):
                secret = base64.b64encode(f"{first.username}:{first.password}".encode())
                headers["Authorization"] = f"Basic {secret.decode()}"
            timeouts = {"timeout": httpx.Timeout(timeout_s).as_dict()}
            request = httpx.Request("GET", target, headers=headers, extensions=timeouts)
            with _transport_for(target) as transport:
                response = transport.handle_request(request)
                if response.has_redirect_location and redirects < _REDIRECTS_MAX:
                    target = target.join(response.headers["Location"])
                    if target.scheme in _SCHEMES:
                        continue
                yield response
                return
    except httpx.TimeoutException:
        raise TimeoutError from None
    except (httpx.InvalidURL, httpx.UnsupportedProtocol) as error:
        raise OSError(errno.EINVAL, str(error)) from None
    except httpx.TransportError as error:
        # httpx wraps httpcore's error, which wraps the socket's.
        causes = error.__cause__.args if error.__cause__ else ()
        cause = next((each for each in causes if isinstance(each, OSError)), None)
        raise cause or ConnectionError(None, str(error)) from None


def _transport_for(url: httpx.URL) -> httpx.HTTPTransport:
    """A connection that trusts the system's certificates, and follows `http_proxy` and the like.

    `httpx.Client` would also log URLs with their secrets, keep cookies, and fail outright on an
    `all_proxy` that names a SOCKS server.
    """
    if not url.host:
        raise httpx.InvalidURL("no host given")
    proxy = None if proxy_bypass(url.netloc.decode()) else getproxies().get(url.scheme)
    if proxy and "://" not in proxy:
        proxy = f"http://{proxy}"
    if proxy and not proxy.startswith(("http://", "https://")):
        raise httpx.UnsupportedProtocol("only an HTTP proxy can be used")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if url.scheme == "https":  # Loading certificates takes longer than a nearby request does.
        context = ssl.create_default_context()
    return httpx.HTTPTransport(verify=context, proxy=proxy)


@contextlib.contextmanager
def open_url(url: str, timeout_s: float, span: str = "") -> Iterator[httpx.Response]:
    """Like `http_get`, but raises `OperationError` unless the request succeeds."""
    with http_get(url, timeout_s, span) as response:
        if response.is_success:
            yield response
            return
    if not (span and response.status_code == 416):  # An empty file has no first byte.
        is_permanent = not is_transient(status := response.status_code)
        text, pause_s = f"HTTP {status} {response.reason_phrase}", retry_after_s(response.headers)
        raise OperationError(text, is_permanent=is_permanent, retry_after_s=pause_s)
    with open_url(url, timeout_s) as response:
        yield response


def is_transient(status: int) -> bool:
    is_server_error = status >= 500 and status not in _PERMANENT_SERVER_STATUSES
    return is_server_error or status in _TRANSIENT_STATUSES


def _seconds_until(date: str, headers: httpx.Headers) -> float | None:
    """By the server's own clock, if it sent that. None if `date` is no date."""
    then, now = parsedate_tz(date), parsedate_tz(headers.get("Date", ""))
    with contextlib.suppress(ValueError, OverflowError):
        if then:
            return float(mktime_tz(then) - (mktime_tz(now) if now else time.time()))
    return None


def retry_after_s(headers: httpx.Headers) -> float:
    text = headers.get("Retry-After", "").strip()
    return float(text) if text.isdecimal() else max(0.0, _seconds_until(text, headers) or 0.0)


def _is_recent(headers: httpx.Headers) -> bool:
    """An ETag is no safer than Last-Modified, as nginx makes it of the same second and the size."""
    ahead_s = _seconds_until(headers.get("Last-Modified", ""), headers)
    return ahead_s is not None and -ahead_s < RECENT_S


def body_chunks(response: httpx.Response, start: int, length: int) -> Iterator[bytes]:
    """A range of the body as it arrives. It ends early if the server closes the connection."""
    with contextlib.suppress(httpx.RemoteProtocolError):
        for data in response.iter_raw():
            chunk, start = data[start : start + length], max(0, start - len(data))
            if chunk:
                yield chunk
            if not (length := length - len(chunk)):
                return


class HttpStorage:
    """Files on a web server, which can only be read."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s

    def stat(self, source: str) -> FileStat:
        """Requests the first byte, not HEAD, since a signed URL is often valid only for GET."""
        with open_url(source, self._timeout_s, "0-0") as response:
            headers = response.headers
        headers.encoding = "latin-1"
        size = headers.get("Content-Range" if response.status_code == 206 else "Content-Length", "")
        if not (found := re.search(r"(?:^|/)([0-9]{1,18})\s*$", size)):
            raise OperationError("its server doesn't say how large it is", is_permanent=True)
        version = (headers.get("ETag") or headers.get("Last-Modified") or "")[:500]
        return FileStat(int(found[1]), version, f"{found[1]}:{version}", _is_recent(headers))

    def files(self, source: str) -> list[tuple[str, FileStat]]:
        return [(source, self.stat(source))]

    def read(self, source: str, start: int, length: int) -> Iterator[bytes]:
        with open_url(source, self._timeout_s, f"{start}-" if start else "") as response:
            yield from body_chunks(response, 0 if response.status_code == 206 else start, length)

    def write(self, target: str, chunks: Iterable[bytes]) -> None:
        raise OperationError("a web server can't be written to", is_permanent=True)
