"""Parses and formats network addresses: `10.0.0.1:7440`, `[fd00::1]:7440` or `head1:7440`."""

import contextlib
import ipaddress
import re

from rackbank.common.errors import BadInput, quoted

DEFAULT_PORT = 7440
_FORMS = "HOST:PORT or [IPV6]:PORT, with a port from 1 to 65535"
_HOST_AND_PORT = re.compile(r"(?:\[([^\]]+)\]|([A-Za-z0-9_.-]{1,253}))(?::([0-9]{1,5}))?")


def parse_address(text: str, default_port: int) -> tuple[str, int]:
    """The host and port that a user wrote. An IPv6 address needs brackets only before a port."""
    text = text.strip()
    if _is_ipv6(text):
        return text, default_port
    if match := _HOST_AND_PORT.fullmatch(text):
        port = int(match[3] or default_port)
        if 0 < port < 65536 and (_is_host(match[2]) if match[2] else _is_ipv6(match[1])):
            return match[1] or match[2], port
    raise BadInput(f"{quoted(text)} is not an address; write HOST, {_FORMS}")


def check_address(text: str) -> str:
    """Returns the text unchanged, if it is a valid address."""
    parse_address(text, 1)
    return text


def parse_listen_address(text: str) -> str:
    """Parses `[HOST:]PORT` and returns HOST:PORT. A port alone means loopback."""
    with contextlib.suppress(BadInput):
        host, port = parse_address(f"127.0.0.1:{text}" if text.isdigit() else text, 0)
        if port:
            return join_address(host, port)
    raise BadInput(f"{quoted(text)} won't do; write PORT, {_FORMS}")


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_address(address: str) -> tuple[str, int]:
    """The inverse of `join_address`."""
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def _is_ipv6(text: str) -> bool:
    return _ip_version(text) == 6 and "%" not in text  # A zone means nothing to another machine.


def _is_host(text: str) -> bool:
    return _ip_version(text) == 4 if text.replace(".", "").isdigit() else bool(text.strip("."))


def _ip_version(text: str) -> int | None:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(text).version
    return None
