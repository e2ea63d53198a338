"""The effects that a member gives its driver, and the relay routes that its datagrams take."""

from rackbank.hierarchy.clock import MemberClock
from rackbank.hierarchy.context import MemberSettings
from rackbank.hierarchy.events import Effect, Log, Send
from rackbank.hierarchy.tree.detours import Detours
from rackbank.hierarchy.wire.messages import Message


class MemberOutbox:
    """Collects the effects of one event, in order, until `Member.handle` returns them."""

    __slots__ = ("_address", "_effects", "loopback", "routes")

    def __init__(self, settings: MemberSettings, clock: MemberClock) -> None:
        self._address = settings.address
        self._effects: list[Effect] = []
        self.routes = Detours(clock, settings.timing.link_period_s(True))
        self.loopback: list[Message] = []
        """Messages between this member's own node and seats, which `Member` handles like any."""

    def emit(self, effect: Effect) -> None:
        self._effects.append(effect)

    def log(self, event: str, *, warning: bool = False, **fields: object) -> None:
        self._effects.append(Log(event, fields, warning))

    def send(self, address: str, message: Message) -> None:
        """Sends a datagram directly, and also by the relay route to the address if there is one."""
        if address == self._address:
            self.loopback.append(message)
        else:
            self._effects.append(Send(address, message))
            if self.routes.by_peer:
                self.send_relayed(address, message)

    def send_relayed(self, address: str, message: Message) -> None:
        self._effects += self.routes.wrap(address, message)

    def drain(self) -> list[Effect]:
        effects, self._effects = self._effects, []
        return effects
