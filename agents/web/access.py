"""Access control for the agent's HTTP server: the address that it listens on, and its token."""

import base64
import errno
import hashlib
import hmac
import ipaddress
import re
import socket
from pathlib import Path

from starlette.requests import Request

from rackbank.agents.logs import log
from rackbank.agents.web.queries import HttpError
from rackbank.common.errors import BadInput, Failure
from rackbank.common.text import read_text
from rackbank.topology.address import parse_address, split_address

TOKEN_CHARS_MIN, TOKEN_CHARS_MAX = 16, 1024
_MAKE_TOKEN = "make one with `(umask 077; openssl rand -hex 32 > FILE)`"


class HttpAccess:
    """Opens the listening socket, and checks each request's Host header and token.

    Without a token, the server may listen only on loopback.
    """

    def __init__(self, address: str, token_file: Path | None) -> None:
        """`address` is HOST:PORT. Nothing is bound until `listen`."""
        self.address = address
        self._host, port = split_address(address)
        try:
            resolved = socket.getaddrinfo(self._host, port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            raise BadInput(
                f"--http: {self._host} doesn't resolve; give one of this machine's addresses"
            ) from None
        self._family, self._socket_address = resolved[0][0], resolved[0][4]
        self._token_digest = None if token_file is None else _digest(_read_token(token_file))
        if not (self._token_digest or _is_loopback(str(self._socket_address[0]))):
            raise BadInput(
                f"--http {address} can be reached from other machines, so it needs a token; "
                f"{_MAKE_TOKEN} and add --http-token-file FILE, or give just a port"
            )

    def listen(self) -> socket.socket:
        try:
            return socket.create_server(self._socket_address, family=self._family, backlog=128)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise Failure(f"--http: {self.address} is in use; choose another port") from None
            raise Failure(
                f"--http: can't listen on {self.address} ({error.strerror}); give one of this "
                "machine's addresses, and a port above 1023"
            ) from None

    def check_host(self, request: Request) -> None:
        """Stops DNS rebinding: a web page can point its own name at loopback, but sends that name.

        With a token any name will do, as a browser sends the token only to the site where it was
        typed.
        """
        if self._token_digest:
            return
        try:
            host = parse_address(request.headers.get("host", ""), 80)[0].lower()
        except BadInput:
            host = ""
        if host not in ("localhost", self._host.lower()) and not _is_loopback(host):
            raise HttpError(
                403,
                "the Host header doesn't name loopback; use 127.0.0.1 or localhost, or start "
                "the agent with --http-token-file",
            )

    def check_token(self, request: Request) -> None:
        # Digests are compared, so that the time taken doesn't reveal the token's length either.
        expected, header = self._token_digest, request.headers.get("authorization", "")
        if expected and not hmac.compare_digest(expected, _digest(_token_in(header))):
            raise HttpError(
                401,
                "the token is missing or wrong; send it as a bearer token, or as the password "
                "of any user",
                {"www-authenticate": 'Basic realm="rackbank", Bearer realm="rackbank"'},
            )


def _token_in(header: str) -> str:
    """The bearer token, or the password of basic authentication, in an Authorization header."""
    scheme, _, value = header.partition(" ")
    if scheme.lower() == "basic":
        try:
            return base64.b64decode(value).decode().partition(":")[2]
        except ValueError:
            return ""
    return value.strip() if scheme.lower() == "bearer" else ""


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()


def _read_token(path: Path) -> str:
    token = read_text(path).strip()
    if not re.fullmatch(rf"[!-~]{{{TOKEN_CHARS_MIN},{TOKEN_CHARS_MAX}}}", token):
        raise BadInput(
            f"{path}: a token is one word of {TOKEN_CHARS_MIN} to {TOKEN_CHARS_MAX:,} ASCII "
            f"characters; {_MAKE_TOKEN}"
        )
    if path.stat().st_mode & 0o004:
        log.warning("http_token_readable_by_all", file=str(path), remedy="chmod o-r it")
    return token


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
