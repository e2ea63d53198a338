"""A blocking client that reads the Kubernetes API. See "API Concepts" in its reference.

Every call raises `Failure`, or `BadInput` for wrong credentials, in one line that names the cause.
"""

import contextlib
import json
import random
import socket
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass

from rackbank import __version__
from rackbank.agents.kubernetes.access import ApiAccess
from rackbank.agents.processes.procfs import plain_text
from rackbank.common.aliases import Json
from rackbank.common.errors import Failure

# httpx would load its own command, and with it Rich and Pygments.
sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
import httpx  # noqa: E402

PAGE_ITEMS = 50
PAGES_MAX = 10_000
REPLY_BYTES_MAX = 128 * 1024 * 1024
"""Above a full page of objects of 1.5M, the most that etcd stores by default."""
_RETRY_AFTER_S_MAX = 300
_KEEPALIVE = (
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 15),
    (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 5),
    (socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 3),
)
"""TCP keepalive, so that a watch of a server that has vanished fails within 30 s."""


class ApiRefused(Failure):
    """The API server answered with an error."""

    def __init__(self, status: int, message: str, retry_after_s: float = 0.0) -> None:
        remedy = {401: "; renew the credentials", 403: "; grant that right"}.get(status, "")
        super().__init__(f"the API server answered {status}: {plain_text(message[:400])}{remedy}")
        self.status, self.retry_after_s = status, retry_after_s


@dataclass(frozen=True)
class ApiClient:
    """Makes each request on a connection of its own, with the credentials of that moment."""

    access: ApiAccess
    timeout_s: float = 70.0
    """For a whole reply. The server gives up after 60 s, and then says why."""
    watch_s: float = 120.0
    """A watch is renewed after one to two times this, which detects a proxy that has hung."""

    def get(self, path: str, **query: str | int) -> Json:
        data = bytearray()
        for chunk in self._chunks(path, query, self.timeout_s):
            data += chunk
            _check_size(data)
        return _parse(data)

    def pages(self, path: str, version: str = "", **query: str | int) -> Iterator[Json]:
        """The pages of a list, which all show it as it was at one moment, not before `version`.

        Given a version, even 0, the server may answer from its cache. Otherwise it may read all
        the cluster's pods from etcd, to select one node's.
        """
        query["limit"] = PAGE_ITEMS
        start = {"resourceVersion": version or "0", "resourceVersionMatch": "NotOlderThan"}
        for _ in range(PAGES_MAX):
            page = self.get(path, **(query if "continue" in query else query | start))
            items = page.get("items", 0)
            if not (isinstance(page.get("metadata"), dict) and isinstance(items, list | None)):
                raise _malformed()
            yield page
            token = page["metadata"].get("continue")
            if not token:
                return
            if token == query.get("continue"):
                break
            query["continue"] = token
        raise Failure("the API server's list never ends; check any proxy in front of it")

    def watch(self, path: str, version: str, **query: str | int) -> Iterator[tuple[str, Json]]:
        """Each change since a version, as its type and object, until the server ends the watch."""
        seconds = max(1, round(self.watch_s * random.uniform(1, 2)))
        query |= {"watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": seconds}
        query["resourceVersion"], rest = version, bytearray()
        for chunk in self._chunks(path, query, seconds + self.timeout_s / 4):
            rest += chunk
            _check_size(rest)
            if b"\n" not in chunk:
                continue
            *lines, rest = rest.split(b"\n")
            for event in map(_parse, filter(bytearray.strip, lines)):
                if not isinstance(item := event.get("object"), dict):
                    raise _malformed()
                if event.get("type") == "ERROR":
                    raise ApiRefused(item.get("code", 500), str(item.get("message")))
                yield str(event.get("type")), item

    def _chunks(self, path: str, query: Json, limit_s: float) -> Iterator[bytes]:
        to = self.access.read()
        headers = {"Accept": "application/json", "User-Agent": f"rackbank/{__version__}"}
        headers |= {"Authorization": f"Bearer {to.token}"} if to.token else {}
        timeout = httpx.Timeout(limit_s, connect=min(self.timeout_s, 20.0)).as_dict()
        extensions = {"timeout": timeout, "sni_hostname": to.server_name}
        deadline = time.monotonic() + limit_s
        try:
            url = httpx.URL(to.server + path, params=query)
            request = httpx.Request("GET", url, headers=headers, extensions=extensions)
            with httpx.HTTPTransport(
                to.tls, proxy=to.proxy, socket_options=_KEEPALIVE
            ) as transport:
                response = transport.handle_request(request)
                if not response.is_success:
                    raise _refusal(response)
                for chunk in response.iter_bytes():
                    yield chunk
                    if time.monotonic() > deadline:
                        raise httpx.ReadTimeout("")
        except httpx.TimeoutException:
            raise Failure(f"the API server {to.server} is silent, or too slow") from None
        except (httpx.LocalProtocolError, UnicodeError):  # Their text would quote the token.
            raise Failure("the token for the API server is malformed; replace it") from None
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, OSError) as error:
            raise Failure(f"the API server {to.server} can't be reached ({error})") from None


def _refusal(response: httpx.Response) -> ApiRefused:
    message, wait = response.reason_phrase, response.headers.get("Retry-After", "")
    with contextlib.suppress(Failure, KeyError):
        message = str(_parse(next(response.iter_bytes(65536), b""))["message"])
    wait_s = min(int(wait[:9]), _RETRY_AFTER_S_MAX) if wait.isdecimal() else 0
    return ApiRefused(response.status_code, message, wait_s)


def _parse(data: bytes | bytearray) -> Json:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(data), dict):
            return value
    raise _malformed()


def _check_size(data: bytearray) -> None:
    if len(data) > REPLY_BYTES_MAX:
        raise Failure(f"the API server's reply is above the limit of {REPLY_BYTES_MAX >> 20}M")


def _malformed() -> Failure:
    return Failure("the API server's reply isn't Kubernetes' JSON; check the server's address")
