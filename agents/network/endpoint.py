"""A member's one address: its two sockets, and the keys that they share."""

import errno
import os
import secrets

from rackbank.agents.daemon.logs import log
from rackbank.agents.network.datagrams import Datagrams, Drops
from rackbank.agents.network.exchanges import Exchanges
from rackbank.agents.network.faults import Faults
from rackbank.hierarchy.signed.keyring import Keyring
from rackbank.hierarchy.wire.sealing import BOOT_ID_BYTES, ClusterKey, Sealer
from rackbank.topology.text.inputs import Failure


class Endpoint:
    def __init__(
        self, address: str, folder_key: ClusterKey, keyring: Keyring, faults: Faults | None = None
    ) -> None:
        self._folder_key = folder_key
        self._sealer = Sealer(keyring.beside(folder_key), secrets.token_bytes(BOOT_ID_BYTES))
        self.drops = Drops()
        if folder_key.id in keyring.retired:
            log.warning("folder_key_retired", remedy="copy the operator's cluster.key here")
        try:
            self.datagrams = Datagrams(address, self._sealer, self.drops, faults)
            self.exchanges = Exchanges(address, self._sealer, self.drops, faults)
        except OSError as error:
            raise Failure(cannot_listen(address, error)) from None

    def use(self, keyring: Keyring) -> None:
        self._sealer.use(keyring.beside(self._folder_key))


def cannot_listen(address: str, error: OSError) -> str:
    if error.errno == errno.EADDRINUSE:
        return f"{address} is in use; stop what listens there, or choose another with --address"
    reason = os.strerror(error.errno or 0)
    return f"can't listen on {address} ({reason}); give one of this machine's with --address"
