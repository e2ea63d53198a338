"""Publishes a guest's ports on its node's address, and on no other address of the network."""

import contextlib
import os
import socket
import threading
import time

from rackbank.common.errors import OperationError

RELAYED_MAX = 256
"""How many connections are relayed at once, for all of a VM's ports. Others wait."""
_LOOPBACK = "127.0.0.1"
_slots = threading.Semaphore(RELAYED_MAX)


def publish(host: str, wanted: int) -> tuple[int, str]:
    """Returns the node's port, and the address with port at which QEMU is to listen.

    QEMU forwards only from IPv4. So this process relays from an IPv6 address to QEMU on loopback.
    """
    if ":" not in host:
        port = _free_port(host, wanted)
        return port, f"{host}:{port}"
    listener, inner = _listen(host, wanted), _free_port(_LOOPBACK, 0)
    threading.Thread(target=_accept_forever, args=(listener, inner), daemon=True).start()
    return listener.getsockname()[1], f"{_LOOPBACK}:{inner}"


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise OperationError(f"port {port} can't be published: {reason}") from None


def _free_port(host: str, wanted: int) -> int:
    with _listen(host, wanted) as probe:
        return int(probe.getsockname()[1])


def _accept_forever(listener: socket.socket, port: int) -> None:
    while _slots.acquire():
        try:
            threading.Thread(target=_relay, args=(listener.accept()[0], port), daemon=True).start()
        except (OSError, RuntimeError):  # Out of descriptors or threads, most likely.
            _slots.release()
            time.sleep(0.1)


def _relay(client: socket.socket, port: int) -> None:
    with (
        client,
        contextlib.suppress(OSError, RuntimeError),
        socket.create_connection((_LOOPBACK, port)) as qemu,
    ):
        replies = threading.Thread(target=_copy, args=(qemu, client), daemon=True)
        replies.start()
        _copy(client, qemu)
        replies.join()
    _slots.release()


def _copy(source: socket.socket, target: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            target.sendall(data)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_WR)
