"""HDFS through its REST interface, as Hadoop's "WebHDFS REST API" page describes it.

An old name node refuses GETFILEBLOCKLOCATIONS and LISTSTATUS_BATCH as bad values of `op`, and is
then sent GET_BLOCK_LOCATIONS and LISTSTATUS. A standby name node answers with a StandbyException.
`web.py` is imported only for a request, since httpx is slow to import.
"""

import contextlib
import getpass
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, urlencode, urlsplit

from rackbank.agents.storage.remote import FileStat
from rackbank.common.errors import BadInput, Failure, OperationError, RackbankError, quoted
from rackbank.common.sizes import checked_range
from rackbank.scheduling.staging.inputs import NAME_NODES_VARIABLE
from rackbank.topology.blocks import REPLICATED, Block, ByteRange, NoSuchFile, normalize_path
from rackbank.topology.hdfs import erasure_encoding, parse_block_locations, remote_exception

if TYPE_CHECKING:
    import httpx

SCHEMES = {"webhdfs": "http", "swebhdfs": "https", "http": "http", "https": "https"}
TOKEN_VARIABLE = "RACKBANK_HDFS_TOKEN"
TIMEOUT_S = 30.0
REPLY_BYTES_MAX = 256 * 1024 * 1024
ENTRIES_MAX = 1_000_000
"""The most files and folders that are listed beneath one path."""
REQUESTS_AT_ONCE = 8
_DEFAULT_PORTS = {"webhdfs": 9870, "swebhdfs": 9871}
_OLDER_OPS = {"GETFILEBLOCKLOCATIONS": "GET_BLOCK_LOCATIONS", "LISTSTATUS_BATCH": "LISTSTATUS"}
_PREFIX = "/webhdfs/v1"
_FAILOVER_PART = 0.25
"""The part of the timeout after which a silent name node is passed over, if there is another."""
_TRANSIENT_EXCEPTIONS = (
    *("StandbyException", "RetriableException", "SafeModeException", "BlockMissingException"),
    *("ObserverRetryOnActiveException", "ConnectException", "ConnectTimeoutException"),
    *("SocketException", "SocketTimeoutException", "NoRouteToHostException", "EOFException"),
    "IOException",
)
"""WebHDFS gives every one of these the status 403, which would otherwise be a lasting refusal."""


class NameNodeUnavailable(Failure):
    """A name node is down or on standby, so another one should be tried."""

    def __init__(self, text: str, retry_after_s: float = 0.0) -> None:
        super().__init__(text)
        self.retry_after_s = retry_after_s


class _UnknownOperation(Failure):
    """The name node refused the request's `op`, perhaps because it is too old."""


def split_url(url: str) -> tuple[str, str]:
    """The name node's own URL, and the path in HDFS. The path is taken as typed, not unquoted."""
    scheme, _, rest = url.partition("://")
    authority, slash, path = rest.partition("/")
    try:
        parts = urlsplit(f"//{authority}")
        is_valid = parts.hostname and parts.netloc == authority and authority.isascii()
        port = "" if parts.port or scheme not in _DEFAULT_PORTS else f":{_DEFAULT_PORTS[scheme]}"
    except ValueError:
        is_valid = False
    if not is_valid or scheme not in SCHEMES or "@" in authority:
        raise BadInput(f"{quoted(url)} won't do; write a name node as webhdfs://HOST:9870")
    # A gateway such as Knox puts a path of its own in front.
    gateway, found, beyond = (slash + path).partition(_PREFIX)
    is_rest_url = found and scheme.startswith("http")
    base = f"{SCHEMES[scheme]}://{authority}{port}{gateway if is_rest_url else ''}"
    return base, (beyond.partition("?op=")[0] if is_rest_url else slash + path) or "/"


class WebHdfsClient:
    """A client of HDFS's name nodes, which lists files and the nodes that hold their blocks."""

    def __init__(
        self, name_nodes: Sequence[str], user: str | None = None, timeout_s: float = TIMEOUT_S
    ) -> None:
        """`name_nodes` are URLs: one, or each of a highly available set."""
        self.name_nodes = [*dict.fromkeys(split_url(url)[0] for url in name_nodes)]
        """The one that answered last is first."""
        self._timeout_s = timeout_s
        self.skips: Callable[[str], bool] = lambda _path: False
        """Picks the files and folders that are left out when a folder is listed."""
        self.entries_max = ENTRIES_MAX
        self._unknown_ops: set[str] = set()
        if token := os.environ.get(TOKEN_VARIABLE):
            self._identity = {"delegation": token}
        else:
            self._identity = {"user.name": user or os.environ.get("HADOOP_USER_NAME") or _login()}

    def get_block_info(self, file: str, byte_range: ByteRange | None = None) -> list[Block]:
        path, (start, end) = normalize_path(file), checked_range(byte_range)
        try:
            files = list(self.files(path))
            with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
                found = pool.map(lambda each: self._blocks(each[0], each[1], start, end), files)
                return sorted(block for of_file in found for block in of_file)
        except (KeyError, TypeError, ValueError, AttributeError):
            base = self.name_nodes[0]
            raise Failure(f"{base} doesn't answer as WebHDFS does; check the URL") from None

    def status_of(self, path: str) -> Any:
        return self._get(path, "GETFILESTATUS")["FileStatus"]

    def url_of(self, path: str) -> str:
        """The path's URL at the name node that answered last. `split_url` is the inverse."""
        return f"{self.name_nodes[0]}{_PREFIX}{path}"

    def read(self, path: str, start: int, length: int) -> Iterator[bytes]:
        from rackbank.agents.storage.web import body_chunks

        with self._ask_active(path, {"op": "OPEN", "offset": start, "length": length}) as response:
            yield from body_chunks(response, 0, length)

    def files(self, path: str) -> Iterator[tuple[str, Any]]:
        """The file, or each file beneath the folder, with its WebHDFS `FileStatus`."""
        pending, seen, limit = [(path, self.status_of(path))], 0, self.entries_max
        while pending:
            path, status = pending.pop()
            if status["type"] == "FILE":
                yield path, status
            for child in self._children(path) if status["type"] == "DIRECTORY" else ():
                if (seen := seen + 1) > limit:
                    raise Failure(f"that is more than {limit:,} files; ask for less at a time")
                inner = f"{path.rstrip('/')}/{child['pathSuffix']}"
                if child["pathSuffix"] and not self.skips(inner):
                    pending.append((inner, child))

    def _children(self, folder: str) -> Iterator[Any]:
        after: dict[str, str] = {}
        while True:
            try:
                reply = self._get(folder, "LISTSTATUS_BATCH", **after)
            except NoSuchFile:
                return  # The folder was removed after its parent was listed.
            unpaged = {"partialListing": reply, "remainingEntries": 0}  # From an old name node.
            listing = reply.get("DirectoryListing", unpaged)
            page = listing["partialListing"]["FileStatuses"]["FileStatus"]
            yield from page
            if not (page and listing["remainingEntries"]):
                return
            if after == (after := {"startAfter": page[-1]["pathSuffix"]}):
                raise ValueError("the listing doesn't advance")

    def _blocks(self, path: str, status: Any, start: int, end: int) -> list[Block]:
        if (end := min(end, status["length"])) <= start:
            return []
        is_coded = status.get("ecPolicy") or status.get("ecBit")
        encoding = erasure_encoding(status.get("ecPolicy", "")) if is_coded else REPLICATED
        try:
            reply = self._get(path, "GETFILEBLOCKLOCATIONS", offset=start, length=end - start)
        except NoSuchFile:
            return []
        found = parse_block_locations(reply, path, encoding)
        return [block for block in found if block.overlaps(start, end)]

    def _get(self, path: str, op: str, **parameters: object) -> Any:
        if op in _OLDER_OPS and op not in self._unknown_ops:
            try:
                return self._get_from_active(path, {"op": op, **parameters})
            except _UnknownOperation:
                self._unknown_ops.add(op)
        return self._get_from_active(path, {"op": _OLDER_OPS.get(op, op), **parameters})

    def _get_from_active(self, path: str, parameters: dict[str, object]) -> Any:
        with self._ask_active(path, parameters) as response:
            reply = _json_of(response, self.name_nodes[0])
        if (exception := remote_exception(reply)) or reply is None:
            raise _failure(self.name_nodes[0], path, 200, exception)
        return reply

    @contextlib.contextmanager
    def _ask_active(self, path: str, parameters: dict[str, object]) -> Iterator["httpx.Response"]:
        """The successful response of the first name node that is active, with its body unread."""
        from rackbank.agents.storage.web import http_get, retry_after_s

        reasons, bases, asked_s = [], self.name_nodes, 0.0
        query = urlencode(parameters | self._identity, quote_via=quote)
        for base in bases:
            # OPEN follows a stat, and goes on to a data node, which deserves the whole timeout.
            is_patient = base == bases[-1] or parameters["op"] == "OPEN"
            timeout_s = self._timeout_s * (1 if is_patient else _FAILOVER_PART)
            has_answered = False
            try:
                with http_get(f"{base}{_PREFIX}{quote(path)}?{query}", timeout_s) as response:
                    if (status := response.status_code) not in (200, 206):
                        asked_s = max(asked_s, retry_after_s(response.headers))
                        exception = remote_exception(_json_of(response, base))
                        raise _failure(base, path, status, exception)
                    self.name_nodes, has_answered = sorted(bases, key=base.__ne__), True
                    yield response
                    return
            except NameNodeUnavailable as error:
                reasons.append(str(error))
            except OSError as error:
                reasons.append(f"{base} didn't answer ({error.strerror or type(error).__name__})")
            if has_answered:
                break
        remedy = "name the active name node, by its HTTP port"
        raise NameNodeUnavailable(f"{'; '.join(reasons)}; {remedy}", asked_s)


def _json_of(response: "httpx.Response", base: str) -> Any:
    body = bytearray()
    for chunk in response.iter_raw():
        body += chunk
        if len(body) > REPLY_BYTES_MAX:
            raise Failure(f"{base} sent more than {REPLY_BYTES_MAX >> 20}M; ask for less at a time")
    try:
        return json.loads(body)
    except (ValueError, RecursionError):
        return None


def _failure(base: str, path: str, status: int, exception: tuple[str, str] | None) -> Failure:
    from rackbank.agents.storage.web import is_transient

    name, message = exception or (f"HTTP {status}", "not a WebHDFS reply")
    if name == "FileNotFoundException":
        return NoSuchFile(f"{base} has no {quoted(path)}; check the path")
    # A standby can't check a token, and says so inside a SecurityException.
    if name in _TRANSIENT_EXCEPTIONS or "StandbyException" in message or is_transient(status):
        return NameNodeUnavailable(f"{base} isn't active ({name})")
    if status == 400 or name in ("UnsupportedOperationException", "QueryParamException"):
        return _UnknownOperation(f"{base} refused the request ({name}: {message}); check the URL")
    remedy = "check the URL, and the name node's log"
    if status == 401 or name == "InvalidToken":
        remedy = f"Kerberos isn't spoken here, so put a delegation token in ${TOKEN_VARIABLE}"
    elif status == 403:
        remedy = "ask as a user that may read it, with $HADOOP_USER_NAME"
    return Failure(f"{base}: {quoted(path)}: {name}: {message}; {remedy}")


def _login() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return str(os.getuid())


def _stat_of(status: Any) -> FileStat:
    version = f"{status['length']}:{status.get('modificationTime')}:{status.get('fileId')}"
    return FileStat(status["length"], version, version)


def name_nodes_for(url: str, sets: Iterable[Sequence[str]] = ()) -> list[str]:
    """A URL's name node, then those that stand in for it by the sets or by the environment."""
    listed = (each.split(",") for each in os.environ.get(NAME_NODES_VARIABLE, "").split())
    base, known = split_url(url)[0], ([split_url(n)[0] for n in each] for each in (*sets, *listed))
    return [base, *next((each for each in known if base in each), ())]


@contextlib.contextmanager
def hdfs_errors() -> Iterator[None]:
    """Turns a client's errors into `OperationError`."""
    try:
        yield
    except NameNodeUnavailable as error:
        raise OperationError(str(error), retry_after_s=error.retry_after_s) from None
    except RackbankError as error:
        raise OperationError(str(error), is_permanent=True) from None


class HdfsStorage:
    """Files in one HDFS as `RemoteStorage`. They can only be read."""

    def __init__(self, timeout_s: float, client: WebHdfsClient | None = None) -> None:
        self._timeout_s, self._client = timeout_s, client

    @contextlib.contextmanager
    def _open(self, url: str) -> Iterator[tuple[WebHdfsClient, str]]:
        """The client is made on first use, when a storage proxy has the job's environment."""
        with hdfs_errors():
            self._client = self._client or WebHdfsClient(name_nodes_for(url), None, self._timeout_s)
            yield self._client, split_url(url)[1]

    def stat(self, source: str) -> FileStat:
        with self._open(source) as (hdfs, path):
            status = hdfs.status_of(path)
        if status["type"] != "FILE":
            raise OperationError("it is no ordinary file", is_permanent=True)
        list(self.read(source, 0, min(1, status["length"])))  # Anyone may see a status.
        return _stat_of(status)

    def files(self, source: str) -> Iterator[tuple[str, FileStat]]:
        with self._open(source) as (hdfs, top):
            for path, status in hdfs.files(top):
                yield f"{split_url(source)[0]}{_PREFIX}{path}", _stat_of(status)

    def read(self, source: str, start: int, length: int) -> Iterator[bytes]:
        with self._open(source) as (hdfs, path):
            yield from hdfs.read(path, start, length)

    def write(self, target: str, chunks: Iterable[bytes]) -> None:
        raise OperationError("WebHDFS is only read; use a mount, or hdfs://", is_permanent=True)
