"""The network of a pair of guests, and method calls over it."""

import contextlib
import socket
from multiprocessing.managers import BaseManager
from pathlib import Path

from tests.guest.system import eventually, run

PORT = 5000


class _Link(BaseManager):
    """Carries method calls over the cable."""


def plug_in(addresses):
    """Gives this guest its address from a table by host name, and lets it look the others up."""
    run("modprobe", "virtio_net")
    run("busybox", "ip", "address", "add", f"{addresses[socket.gethostname()]}/24", "dev", "eth0")
    run("busybox", "ip", "link", "set", "eth0", "up")
    with Path("/etc/hosts").open("a") as hosts:
        hosts.writelines(f"{address} {name}\n" for name, address in addresses.items())


def serve(target):
    _Link.register("target", lambda: target)
    _Link(("", PORT), b"rig").get_server().serve_forever()


def connect(address):
    """Returns a proxy of what the guest at that address serves."""

    def has_connected():
        with contextlib.suppress(OSError):
            link.connect()
            return True
        return False

    _Link.register("target")
    link = _Link((address, PORT), b"rig")
    eventually(has_connected, seconds=1200)
    return link.target()
