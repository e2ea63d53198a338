"""Checks that the member can listen, and can reach its cluster."""

import socket

import trio

from rackbank.agents.doctor.findings import Finding, failed, ok, warning
from rackbank.agents.doctor.probing import Outcome, probe
from rackbank.agents.doctor.subject import Subject
from rackbank.agents.folders import CONFIGURATION
from rackbank.agents.network.addresses import family_of, is_loopback, resolve_seeds
from rackbank.agents.network.endpoint import cannot_listen
from rackbank.agents.state import peek_at_keyring
from rackbank.topology.address import split_address
from rackbank.topology.text.inputs import Failure

_REMEDIES = {
    Outcome.NO_DATAGRAMS: "let UDP through the firewalls, on the same port as TCP",
    Outcome.NO_STREAMS: "let TCP through the firewalls, on the same port as UDP",
    Outcome.OTHER_KEY: "copy the operator's cluster folder here again",
    Outcome.REFUSES: "start the agent there, or correct the seed's port",
    Outcome.SILENT: "see that it is up, and that firewalls pass its port for both UDP and TCP",
    Outcome.UNRESOLVED: f"correct the name in {CONFIGURATION}, or give an address",
}


def ports(subject: Subject) -> Finding | None:
    if subject.running:
        return ok(f"the agent listens on {subject.own_address}")
    if subject.greeting:
        return None
    address = subject.own_address
    try:
        with socket.socket(family_of(address), socket.SOCK_DGRAM) as datagrams:
            datagrams.bind(split_address(address))
        socket.create_server(split_address(address), family=family_of(address)).close()
    except OSError as error:
        raise Failure(cannot_listen(address, error)) from None
    if is_loopback(address) and subject.address is None:
        return warning(
            f"{address} is free, but no other machine can reach it", "give another with --address"
        )
    return ok(f"{address} is free, for UDP and TCP")


def seeds(subject: Subject) -> Finding:
    if not subject.seeds:
        return warning(
            "there are none, so this member finds no other by itself",
            f"list some in {CONFIGURATION}, or give --join",
        )
    own = subject.own_address
    resolved = resolve_seeds(subject.seeds, subject.folder.configuration.port, own)
    others = {seed: addresses for seed, addresses in resolved.items() if own not in addresses}
    if not others:
        return ok("this member is the only one")
    outcomes = trio.run(_probe_all, subject, others)
    troubles = {seed: outcomes[seed] for seed in others if outcomes[seed] is not Outcome.ANSWERS}
    if not troubles:
        return ok(f"reached {', '.join(others)}, on UDP and TCP")
    text = ", ".join(f"{seed} {outcome.value}" for seed, outcome in troubles.items())
    remedy = "; ".join(dict.fromkeys(_REMEDIES[outcome] for outcome in troubles.values()))
    is_seed = len(others) < len(resolved)
    has_company = any(
        each["state"] == "alive" and split_address(each["address"])[0] != split_address(own)[0]
        for each in subject.status["members"]
    )
    can_join = is_seed or has_company or len(troubles) < len(others)
    return (warning if can_join else failed)(text, remedy)


async def _probe_all(subject: Subject, resolved: dict[str, list[str]]) -> dict[str, Outcome]:
    """For each seed, the best that any of its addresses does."""
    folder_key = subject.folder.cluster_key()
    keys = peek_at_keyring(subject.state, folder_key.cluster_id).beside(folder_key)
    outcomes = dict.fromkeys(resolved, Outcome.UNRESOLVED)

    async def note(seed: str, address: str) -> None:
        outcome = await probe(address, subject.own_address, keys)
        outcomes[seed] = min(outcomes[seed], outcome, key=list(Outcome).index)

    async with trio.open_nursery() as nursery:
        for seed, addresses in resolved.items():
            for address in addresses:
                nursery.start_soon(note, seed, address)
    return outcomes
