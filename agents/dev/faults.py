"""The faults that `rackbank dev` injects into a dev cluster. Scenarios have the same faults."""

import signal
import time

from rackbank.agents import json_files
from rackbank.agents.dev.cluster import DevCluster, interruptible, uninterruptible
from rackbank.agents.network.faults import FAULTS, RELOAD_S, FaultsFile, read_faults
from rackbank.agents.network.local_client import ask
from rackbank.common.errors import BadInput, Failure, quoted, suggestion
from rackbank.common.serialization import as_dict
from rackbank.topology.hostlist import target_domain, target_members
from rackbank.topology.location import domains


class FaultInjector:
    """Kills, pauses, starts and cuts off members. A fault returns the members that it affected.

    A target is a hostlist, a domain or a domain's manager, as in a scenario.
    """

    def __init__(self, cluster: DevCluster) -> None:
        self._cluster = cluster
        self._members = {member.name: member for member in cluster.plan().members}

    def end(self, target: str, number: signal.Signals) -> list[str]:
        names = self._running(target)
        self._cluster.end(names, number)
        return names

    def start(self, target: str, *, wipe: bool, location: str | None) -> None:
        """Starts the target's stopped members. It is an error if all are running."""
        names = self._resolve(target)
        for name in [each for each in names if not self._cluster.pid(each)] or names[:1]:
            self._cluster.start(name, wipe=wipe, location=location)

    def pause(self, target: str, seconds: float) -> list[str]:
        names = self._running(target)
        with interruptible():
            try:
                self._cluster.signal(names, signal.SIGSTOP)
                time.sleep(seconds)
            finally:
                with uninterruptible():
                    self._cluster.signal(names, signal.SIGCONT)
        return names

    def cut(self, target: str, to: str | None = None, *, both_ways: bool = False) -> list[str]:
        """Drops what the target sends to `to`, or to everyone else."""
        names = self._resolve(target)
        others = self._resolve(to) if to else [name for name in self._members if name not in names]
        if not any(source != other for source in names for other in others):
            if to:
                raise BadInput(f"both ends of the cut are {names[0]}; name another with --to")
            raise BadInput(f"{quoted(target)} leaves nobody to be cut off from; name fewer")
        faults = read_faults(self._cluster.folder)
        for sources, targets in [(names, others), (others, names)][: 1 + both_ways]:
            addresses = {self._members[name].address for name in targets}
            for source in (self._members[name].address for name in sources):
                faults.cuts[source] = sorted({*faults.cuts.get(source, ()), *addresses} - {source})
        self._apply(faults)
        return names

    def set_loss(self, part: float) -> None:
        self._apply(FaultsFile(read_faults(self._cluster.folder).cuts, part))

    def heal(self) -> None:
        self._apply(FaultsFile())

    def _apply(self, faults: FaultsFile) -> None:
        json_files.save(self._cluster.folder / FAULTS, as_dict(faults))
        time.sleep(RELOAD_S)

    def _running(self, target: str) -> list[str]:
        if not (names := [name for name in self._resolve(target) if self._cluster.pid(name)]):
            raise Failure(f"{quoted(target)} isn't running; start it with `rackbank dev start`")
        return names

    def _resolve(self, target: str) -> list[str]:
        locations = {name: member.location for name, member in self._members.items()}
        known = sorted({domain for each in locations.values() for domain in domains(each)})
        if (domain := target_domain(target)) not in (None, *known):
            raise BadInput(f"there is no domain {quoted(domain)}; {suggestion(str(domain), known)}")
        names = target_members(target, locations, self._managers_of)
        if not names and domain is None:
            raise BadInput(f"{quoted(target)} names nobody; write a hostlist such as r1n[1-2]")
        for name in names:
            self._cluster.member(name)
        return names

    def _managers_of(self, domain: str) -> list[str]:
        managers = ask(self._cluster.folder, "GetStatus")["managers"]
        if names := [each["member"] for each in managers if each["domain"] == domain]:
            return names
        raise Failure(f"{domain} has no manager just now; try again in a few seconds")
