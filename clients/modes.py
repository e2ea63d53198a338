"""The implementation of `mode`, `drain` and `undrain`. `Cluster` imports it on first use."""

import time
from collections.abc import Container, Sequence
from dataclasses import replace
from pathlib import Path

from rackbank.agents.cluster_folder import ClusterFolder
from rackbank.agents.network.local_client import ask, await_tree
from rackbank.agents.operator import publish
from rackbank.clients.retiring import evacuate
from rackbank.common.aliases import Json
from rackbank.common.errors import BadInput, Failure, listed, quoted, suggestion
from rackbank.hierarchy.documents.modes import MODES, Mode, Modes, parse_modes
from rackbank.scheduling import DRAIN_FAILED_PREFIX, JOBS_ARE_OFF
from rackbank.topology.hostlist import compress_hostlist, expand_hostlist
from rackbank.topology.location import domains, parse_member_name

HANDOVER_PERIODS = 30
"""How long `drain` waits for drained managers to hand over their seats."""

MIGRATION_IDLE_S = 20.0
"""`drain` stops waiting for VMs after this long without a migration under way."""
_POLL_S = 0.1


def parse_mode(name: str) -> Mode:
    if mode := next((each for each in MODES if each == name), None):
        return mode
    raise BadInput(f"there is no mode {quoted(name)}; {suggestion(name, MODES)}")


class ModeEditor:
    """Reads and changes the mode document, which holds the nodes' modes and the drained members.

    Each change is signed with the operator key, and published as the document's next version.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        document = ask(folder, "GetDocuments").get("mode")
        self._modes = parse_modes(document["text"], "the mode") if document else Modes()
        self._version: int = document["version"] if document else 0
        self._warnings: list[str] = []

    @classmethod
    def after_joining(cls, folder: Path) -> "ModeEditor":
        """Waits for the local agent to join the tree, so that it has the latest document."""
        await_tree(folder)
        return cls(folder)

    def describe(self) -> Json:
        modes = self._modes
        drained = compress_hostlist(modes.drained)
        return {"mode": modes.default, "nodes_by_mode": modes.hostlists(), "drained": drained}

    def set_mode(self, mode: Mode, hostlist: str | None) -> Json:
        if hostlist is None or hostlist.strip() == "*":
            return self._publish(self._modes.everywhere(mode))
        return self._publish(self._modes.with_override(self._member_names([hostlist]), mode))

    def replace_modes(self, modes: Modes) -> Json:
        """Sets every node's mode. Version 1 is signed anew, since a chart's may differ by node."""
        wanted = replace(modes, drained=self._modes.drained)
        return self._publish(wanted, even_if_equal=self._version == 1)

    def drain(self, hostlists: Sequence[str]) -> Json:
        """Drains members, then waits for them to hand over their seats, VMs and records."""
        names = self._member_names(hostlists)
        result = self._publish(replace(self._modes, drained=self._modes.drained | names))
        period_s = ClusterFolder.open(self._folder).configuration.period
        deadline = time.monotonic() + HANDOVER_PERIODS * period_s
        while (managing := self._still_managing(names)) and time.monotonic() < deadline:
            time.sleep(period_s)
        if managing:
            result["warnings"].append(f"{listed(managing)} found nobody steady to hand over to yet")
        result["warnings"] += _wait_for_migrations(self._folder, names)
        result["warnings"] += evacuate(self._folder, names)
        return result

    def undrain(self, hostlists: Sequence[str]) -> Json:
        names = self._member_names(hostlists)
        return self._publish(replace(self._modes, drained=self._modes.drained - names))

    def _publish(self, modes: Modes, *, even_if_equal: bool = False) -> Json:
        is_change = even_if_equal or modes != self._modes
        result: Json = {"version": self._version, "changed": is_change, "warnings": []}
        if result["changed"]:
            signer = ClusterFolder.open(self._folder)
            document = signer.sign("mode", self._version + 1, modes.text())
            result |= publish(self._folder, document)
            self._modes = modes
        return self.describe() | result | {"warnings": self._warnings + result["warnings"]}

    def _member_names(self, hostlists: Sequence[str]) -> frozenset[str]:
        """Expands hostlists. Unknown names may yet join, but if all are unknown it is a mistake."""
        names = [parse_member_name(name) for each in hostlists for name in expand_hostlist(each)]
        if not names:
            raise BadInput("the hostlist is empty; name some members, as in n[1-4]")
        known = {member["name"] for member in ask(self._folder, "GetStatus")["members"]}
        known |= {*self._modes.overrides, *self._modes.drained}
        unknown = [name for name in names if name not in known]
        if unknown == names:
            remedy = suggestion(names[0], sorted(known))
            raise BadInput(f"no member is called {listed(unknown)}; {remedy}")
        if unknown:
            self._warnings.append(f"no member is called {listed(unknown)} yet")
        return frozenset(names)

    def _still_managing(self, names: frozenset[str]) -> list[str]:
        """Those of `names` that still manage a domain that an undrained member could manage."""
        status = ask(self._folder, "GetStatus")
        alive = [each for each in status["members"] if each["state"] == "alive"]
        undrained = [each for each in alive if each["name"] not in self._modes.drained]
        covered = {domain for each in undrained for domain in domains(each["location"])}
        seats = [seat for seat in status["managers"] if seat["domain"] in covered]
        return sorted({seat["member"] for seat in seats} & names)


def _wait_for_migrations(folder: Path, nodes: Container[str]) -> list[str]:
    """Waits while drained nodes migrate their VMs. Returns a warning for each VM that stays."""
    from rackbank.clients.work.vms import VirtualMachines

    deadline = time.monotonic() + MIGRATION_IDLE_S
    while True:
        try:
            vms = VirtualMachines(folder).all()
        except Failure as error:
            return [] if str(error) == JOBS_ARE_OFF else [f"its VMs can't be listed: {error}"]
        staying = [vm for vm in vms if vm["node"] in nodes and vm["pid"]]
        if any(vm["state"] == "migrating" and not vm["reason"] for vm in staying):
            deadline = time.monotonic() + MIGRATION_IDLE_S
        is_stuck = (
            vm["reason"].startswith(DRAIN_FAILED_PREFIX) or vm["state"] == "unreachable"
            for vm in staying
        )
        if all(is_stuck) or time.monotonic() > deadline:
            return [f"VM {vm['name']} hasn't left: {vm['reason'] or vm['state']}" for vm in staying]
        time.sleep(_POLL_S)
