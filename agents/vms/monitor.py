"""All that rackbank asks of a virtual machine monitor, once `inside/` has started it."""

import socket
from collections.abc import Callable
from typing import Protocol

import trio


class Monitor(Protocol):
    """Each method raises `Failed`."""

    has_shut_down: bool
    """Whether it ended in good order."""

    def __init__(self, stream: trio.SocketStream, on_running: Callable[[bool], None]) -> None: ...

    async def listen(self) -> None:
        """Returns when the monitor has ended. The other methods work only meanwhile."""

    async def greet(self) -> dict[str, str]:
        """It comes first. Returns the traits that another instance would have to be given."""

    async def settle(self, *, running: bool) -> None:
        """Gives up any transfer, takes the disk, and leaves the guest running or paused."""

    async def send_guest(self, channel: socket.socket, *, is_live: bool) -> None:
        """Returns once all is written. The guest is then stopped, and the disk let go."""

    async def receive_guest(self, channel: socket.socket) -> None:
        """Returns once all is loaded. The guest doesn't run, and the disk isn't taken yet."""

    async def press_power(self) -> None: ...

    async def call(self, text: str) -> object:
        """A user's own command, in the monitor's language."""

    async def quit(self) -> None: ...
