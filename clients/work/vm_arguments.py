"""Checks the arguments of `VirtualMachines`, and converts them to the fields of VM requests."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from rackbank.agents.folders import DEV_PLAN, DEV_VMS, user_state_folder
from rackbank.agents.network.local_client import ask
from rackbank.agents.storage.remote import OperationError
from rackbank.agents.vms.inside.disks import inspect_base
from rackbank.clients.work import arguments
from rackbank.clients.work.arguments import Argument, Memory, check_integer
from rackbank.common.aliases import Json
from rackbank.common.errors import BadInput, quoted
from rackbank.common.sizes import parse_size
from rackbank.scheduling import limits
from rackbank.scheduling.resources import format_bytes
from rackbank.topology.hostlist import count_hostlist, expand_hostlist
from rackbank.topology.location import ROOT, domains, parse_member_name

DEFAULT_MEMORY = "512M"
NAMES_MAX = limits.VMS_PER_USER_MAX
_NEAREST_MAX = 100
"""For `near_data`, only this many of the hosts that store the data are considered."""


def expand_names(hostlists: Iterable[str]) -> list[str]:
    """Expands hostlists of VM names, and drops repeats."""
    hostlists = list(hostlists)
    if not 0 < sum(map(count_hostlist, hostlists)) <= NAMES_MAX:
        raise BadInput(f"name from 1 to {NAMES_MAX:,} VMs, as in web or web[1-3]")
    names = (name for each in hostlists for name in expand_hostlist(each))
    return list(dict.fromkeys(check_text("a VM's name", name, 200) for name in names))


def new_names(cluster: Path, names: list[str], count: int | None) -> list[str]:
    """The names for new VMs, numbered if `count` is given. None may be in use by a guest."""
    if count is not None:
        if names[1:]:
            raise BadInput("a count goes with one name, to which it adds a number; drop one")
        names = [f"{names[0]}{n + 1}" for n in range(check_integer("count", count, 1, NAMES_MAX))]
    for name in names:
        if not re.fullmatch(limits.VM_NAME_PATTERN, name):
            raise BadInput(
                f"{quoted(name)} won't do as a VM's name; start with a letter, and use up to 63 "
                "letters, digits, dots, dashes and underscores"
            )
    for guest in ask(cluster, "GetGuests")["guests"]:
        for name in {guest["name"], *guest["aliases"]} & {*names}:
            raise BadInput(f"there is already a VM called {quoted(name)}; choose another name")
    return names


def resource_fields(
    service_class: str, cores: int, memory: Memory, cpus: float | None, labels: str | Iterable[str]
) -> Json:
    """The fields of a VM's spec that size its lease. Memory is rounded down to whole MiB."""
    need = arguments.resource_request(
        service_class, arguments.check_size(cpus, None), (), (), labels
    )
    count = parse_size(memory) if isinstance(memory, str) else memory
    if not (isinstance(count, int) and limits.VM_MEMORY_MIN <= count <= limits.VM_MEMORY_MAX):
        low, high = map(format_bytes, (limits.VM_MEMORY_MIN, limits.VM_MEMORY_MAX))
        raise BadInput(f"memory: {quoted(memory)} won't do; give from {low} to {high}, as in 2G")
    return {
        "service_class": need["service_class"],
        "cores": check_integer("cores", cores, 1, limits.VM_CORES_MAX),
        "memory": count >> 20 << 20,
        "millicores": need["size"].millicores,
        "labels": need["labels"],
    }


def check_text(what: str, text: str, bytes_max: int = limits.VM_TEXT_BYTES_MAX) -> str:
    encoded = text.encode(errors="replace")
    if encoded.decode() != text or "\0" in text or len(encoded) > bytes_max:
        raise BadInput(f"{what} is up to {bytes_max:,} bytes of UTF-8, and {quoted(text)} isn't")
    return text


def absolute_path(given: Argument) -> str:
    if not (text := check_text("a path", os.fsdecode(given))):
        raise BadInput("an empty name is no path; check the variable that it came from")
    return check_text("a path", str(Path(text).absolute()))


def boot_fields(
    disk: Argument,
    kernel: Argument | None,
    initrd: Argument | None,
    append: str,
    *,
    unchecked: bool,
) -> Json:
    """The fields of a VM's spec that say what it boots: disk, kernel, initrd and command line.

    Symbolic links are resolved, so that a VM keeps its image when a link such as `latest` changes.
    """
    if kernel is None and (initrd is not None or append):
        raise BadInput("an initrd or a command line is for a kernel; name one with --kernel")
    given = {"disk": disk, "kernel": kernel, "initrd": initrd}
    paths = {key: absolute_path(path) for key, path in given.items() if path is not None}
    try:
        for key, path in paths.items() if not unchecked else ():
            paths[key] = absolute_path(os.path.realpath(path))
            if key == "disk":
                inspect_base(path)
            else:
                os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
    except OperationError as refusal:
        raise BadInput(str(refusal)) from None
    except OSError as error:
        remedy = "if only the nodes have it, say so with --unchecked"
        raise BadInput(f"{path}: {error.strerror}; {remedy}") from None
    return paths | {"append": check_text("a kernel's command line", append)}


def vm_folder(cluster: Path, directory: Argument | None) -> str:
    """The folder for a VM's files. The default is in the user's home, which nodes usually share."""
    is_dev = (cluster / DEV_PLAN).exists() and os.access(cluster, os.W_OK)
    default = cluster / DEV_VMS if is_dev else user_state_folder() / "vms"
    return absolute_path(default if directory is None else directory)


def parse_ports(given: str | int | Iterable[str | int]) -> list[tuple[int, int]]:
    """Parses `[NODE_PORT:]PORT` to (node's port, guest's port). A node's port of 0 means any."""
    ports: list[tuple[int, int]] = []
    for each in [given] if isinstance(given, str | int) else given:
        found = re.fullmatch(r"(?:([0-9]{1,5}):)?([0-9]{1,5})", str(each).strip())
        if not (found and int(found[1] or 1) < 65536 and 0 < int(found[2]) < 65536):
            raise BadInput(f"{quoted(each)} is no port to publish; write 22, or 2222:22")
        if int(found[1] or 0) in (node_port for node_port, _ in ports if node_port):
            raise BadInput(f"the node's port {found[1]} is published twice; drop one")
        ports.append((int(found[1] or 0), int(found[2])))
    check_integer("the number of ports", len(ports), 0, limits.VM_PORTS_MAX)
    return ports


def placement_fields(
    cluster: Path, node: str | None, near: str | None = None, near_data: Argument | None = None
) -> Json:
    """The fields that say where a VM should run.

    For `near` and `near_data`, the places are the best nodes, and then each domain around them, the
    smallest domain first.
    """
    if sum(each is not None for each in (node, near, near_data)) > 1:
        raise BadInput("a VM goes on a node, near a host or near data; choose one")
    if node is not None:
        return {"places": [parse_member_name(node)], "strict": True}
    if near is None and near_data is None:
        return {}
    from rackbank.agents.locations.service import Locations

    locations, bytes_by_host = Locations(cluster), Counter[str]()
    topology = locations.topology()
    for block in (
        locations.get_block_info(absolute_path(near_data)) if near_data is not None else ()
    ):
        bytes_by_host.update(
            {name: block.length + 1 for name in block.nodes if name in topology.hosts}
        )
    hosts = [topology.host(name) for name in ([near] if near is not None else bytes_by_host)]
    if not hosts:
        raise BadInput(f"no known host has any of {quoted(near_data)}; see `rackbank locate`")
    hosts = sorted(hosts, key=lambda host: -bytes_by_host[host.name])[:_NEAREST_MAX]
    alive = [each for each in ask(cluster, "GetStatus")["members"] if each["state"] == "alive"]
    known = {place for each in alive for place in (each["name"], *domains(each["location"]))}
    paths = [(host.machine, *reversed(domains(host.location))) for host in hosts]
    places = (path[step] for step in range(max(map(len, paths))) for path in paths if path[step:])
    return {"places": [each for each in dict.fromkeys(places) if each in known and each != ROOT]}
