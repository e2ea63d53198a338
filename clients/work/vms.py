"""`VirtualMachines`, the Python API for creating and operating VMs. Its verbs follow Tashi's.

The functions after the class check its arguments, and convert them to the fields of requests.
"""

import contextlib
import json
import os
import re
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from rackbank.agents.folders import DEV_PLAN, DEV_VMS, find_cluster, user_state_folder
from rackbank.agents.network.local_client import ask, ask_about_jobs
from rackbank.agents.vms.inside.disks import inspect_base
from rackbank.clients.work import arguments
from rackbank.clients.work.arguments import Argument, Duration, Memory, Names, check_integer
from rackbank.common import errors
from rackbank.common.aliases import Json, PathLike
from rackbank.common.errors import BadInput, Failure, RackbankError, listed, quoted, suggestion
from rackbank.common.sizes import parse_size
from rackbank.scheduling import limits
from rackbank.scheduling.resources import format_bytes
from rackbank.topology.hostlist import count_hostlist, expand_hostlist
from rackbank.topology.location import ROOT, domains, natural_sort_key, parse_member_name

WAIT_S = 10.0
SHUTDOWN_S = 60.0
_AT_ONCE = 8
"""How many VMs one call operates on at a time."""
_POLL_S = 0.25

Vms = list[Json]
"""VMs, each as in `rackbank vm list --json`."""
DEFAULT_MEMORY = "512M"
NAMES_MAX = limits.VMS_PER_USER_MAX
_NEAREST_MAX = 100
"""For `near_data`, only this many of the hosts that store the data are considered."""


class VirtualMachines:
    """A client for a cluster's VMs. Every method blocks, and may raise `BadInput` or `Failure`.

    A method that takes `names` returns a list of those VMs, each as in `rackbank vm list --json`,
    with `warnings`. The keywords are the flags of the matching `rackbank vm` command.
    """

    def __init__(self, folder: PathLike | None = None) -> None:
        self.folder: Path = find_cluster(folder)

    def create(
        self,
        names: Names,
        service_class: str,
        disk: Argument,
        *,
        count: int | None = None,
        cores: int = 1,
        memory: Memory = DEFAULT_MEMORY,
        cpus: float | None = None,
        node: str | None = None,
        near: str | None = None,
        near_data: Argument | None = None,
        labels: Names = (),
        publish: str | int | Iterable[str | int] = (),
        kernel: Argument | None = None,
        initrd: Argument | None = None,
        append: str = "",
        directory: Argument | None = None,
        wait: Duration = WAIT_S,
        unchecked: bool = False,
    ) -> Vms:
        """Creates VMs and starts them. If one of several can't be created, none is."""
        wanted = _new_names(self.folder, _expand_names(names), count)
        spec = _resource_fields(service_class, cores, memory, cpus, labels)
        spec |= _boot_fields(disk, kernel, initrd, append, check=not unchecked)
        spec |= {"folder": _vm_folder(self.folder, directory), "ports": _parse_ports(publish)}
        command = _command("start", wait) | _placement(self.folder, node, near, near_data)
        created: list[str] = []

        def create_one(name: str) -> Json:
            vm = self._run_operation("CreateVm", design=spec | {"name": name}, order=command)
            created.append(vm["id"])
            return vm

        try:
            return _for_each(wanted, create_one, stop_on_error=True)
        except (RackbankError, KeyboardInterrupt):
            with contextlib.suppress(RackbankError):
                _for_each(created, lambda vm_id: self._send(vm_id, _command("destroy")))
            raise

    def all(self) -> Vms:
        """Returns every user's VMs, sorted by name."""
        found: Vms = []
        while True:
            page = ask_about_jobs(self.folder, "ListVms", after=found[-1]["id"] if found else "")
            found += page["vms"]
            if not page["more"]:
                return sorted(found, key=lambda vm: natural_sort_key(vm["name"]))

    def get(self, names: Names) -> Vms:
        """Returns the named VMs. An id may be given in place of a name."""
        wanted, known = _expand_names(names), dict[str, Vms]()
        for vm in (all_vms := self.all()):
            known.setdefault(vm["name"], []).append(vm)
            known[vm["id"]] = [vm]
        for name in (each for each in wanted if each not in known):
            others = [vm["name"] for vm in all_vms]
            remedy = suggestion(name, others) if others else "make one with `rackbank vm create`"
            raise BadInput(f"there is no VM {quoted(name)}; {remedy}")
        return [vm for name in wanted for vm in known[name]]

    def migrate(self, names: Names, to: str | None = None, *, wait: Duration = WAIT_S) -> Vms:
        """Migrates running VMs live, to the node `to`, or else to any other node."""
        return self._send_to_each(names, _command("migrate", wait) | _placement(self.folder, to))

    def pause(self, names: Names) -> Vms:
        return self._send_to_each(names, _command("pause"))

    def unpause(self, names: Names) -> Vms:
        return self._send_to_each(names, _command("unpause"))

    def suspend(self, names: Names, file: Argument | None = None) -> Vms:
        """Saves a VM's memory to a file, by default in its own folder, and releases its lease."""
        return self._send_to_each(names, _command("suspend") | _file_field(file))

    def resume(
        self,
        names: Names,
        file: Argument | None = None,
        *,
        node: str | None = None,
        wait: Duration = WAIT_S,
    ) -> Vms:
        """Resumes suspended VMs. Give `file` if the memory file has been moved."""
        command = _command("resume", wait) | _placement(self.folder, node)
        return self._send_to_each(names, command | _file_field(file))

    def shutdown(self, names: Names, *, timeout: Duration = SHUTDOWN_S, force: bool = False) -> Vms:
        """Presses a VM's power button, and waits until it is off. Its disk is kept for `start`."""
        return self._send_to_each(names, _command("shutdown", timeout, force=force))

    def start(
        self, names: Names, *, node: str | None = None, wait: Duration = WAIT_S, force: bool = False
    ) -> Vms:
        """Boots stopped VMs from their disks."""
        command = _command("start", wait, force=force) | _placement(self.folder, node)
        return self._send_to_each(names, command)

    def destroy(self, names: Names, *, force: bool = False) -> Vms:
        """Stops VMs at once, and removes their files."""
        return self._send_to_each(names, _command("destroy", force=force))

    def call(self, name: str, command: str, arguments: Json | None = None) -> Any:
        """Sends a command of QMP or the human monitor to a VM's QEMU, and returns the reply."""
        text = command if arguments is None else f"{command} {json.dumps(arguments)}"
        text = _check_text("a call", text.strip(), limits.VM_CALL_BYTES_MAX)
        if not text:
            raise BadInput("the call is empty; name a command, such as query-status")
        result = self._send(_single_name(name), _command("call") | {"call": text})
        return json.loads(result["reply"])

    def console(self, name: str, *, follow: bool = False) -> Iterator[bytes]:
        """Yields the output of a VM's first serial port; with `follow`, until the VM stops."""
        name, cursor = _single_name(name), ""
        while True:
            page = ask_about_jobs(self.folder, "ReadConsole", name=name, cursor=cursor)
            if page["data"]:
                yield page["data"]
            cursor = page["cursor"]
            if not page["more"]:
                if not (follow and page["is_live"]):
                    return
                time.sleep(_POLL_S)

    def _send_to_each(self, names: Names, command: Json) -> Vms:
        if (wanted := _expand_names(names))[1:]:
            if "file" in command:
                raise BadInput("one file holds one VM; name one, or leave the file out")
            self.get(wanted)  # Check all names first, so that a typo changes nothing.
        return _for_each(wanted, lambda name: self._send(name, command))

    def _send(self, name: str, command: Json) -> Json:
        return self._run_operation("OperateVm", name=name, order=command)

    def _run_operation(self, request: str, **fields: object) -> Json:
        """Starts a long operation, and polls the same member, by a token, until it is done."""
        token, member = secrets.token_hex(8), None
        while True:
            identity = {"token": token, "is_repeat": member is not None}
            reply = ask_about_jobs(self.folder, request, member, **identity, **fields)
            if (member := reply.get("pending_at")) is None:
                return reply


def _command(verb: str, wait: Duration = 0.0, *, force: bool = False) -> Json:
    """The fields of a request to do something to a VM."""
    wait_s = arguments.check_seconds("the time to wait", wait, 0)
    return {"verb": verb, "wait_s": wait_s, "force": bool(force)}


def _single_name(name: str) -> str:
    if (names := _expand_names(name))[1:]:
        raise BadInput(f"{quoted(name)} names several VMs; name one")
    return names[0]


def _file_field(file: Argument | None) -> Json:
    return {} if file is None else {"file": _absolute_path(file)}


def _for_each(names: list[str], do: Callable[[str], Json], *, stop_on_error: bool = False) -> Vms:
    """Calls `do` for each name, a few at a time, and raises the first error when all are done.

    With `stop_on_error`, no more calls start after one has failed.
    """
    failures: dict[str, RackbankError] = {}

    def attempt(name: str) -> Json:
        try:
            return {} if stop_on_error and failures else do(name)
        except RackbankError as error:
            failures[name] = error
            return {}

    if len(names) == 1:
        return [do(names[0])]
    pool = ThreadPoolExecutor(_AT_ONCE)
    try:
        done = list(pool.map(attempt, names))
    finally:
        pool.shutdown(wait=stop_on_error, cancel_futures=True)
    if failed := [name for name in names if name in failures]:
        error, others = failures[failed[0]], f" (and {listed(failed[1:])} failed too)"
        kind = BadInput if isinstance(error, BadInput) else Failure
        raise kind(f"{failed[0]}: {error}{others if failed[1:] else ''}")
    return done


def _expand_names(given: Names) -> list[str]:
    """Expands hostlists of VM names, and drops repeats."""
    hostlists = arguments.as_list(given)
    if not 0 < sum(map(count_hostlist, hostlists)) <= NAMES_MAX:
        raise BadInput(f"name from 1 to {NAMES_MAX:,} VMs, as in web or web[1-3]")
    names = (name for each in hostlists for name in expand_hostlist(each))
    return list(dict.fromkeys(_check_text("a VM's name", name, 200) for name in names))


def _new_names(cluster: Path, names: list[str], count: int | None) -> list[str]:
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


def _resource_fields(
    service_class: str, cores: int, memory: Memory, cpus: float | None, labels: Names
) -> Json:
    """The fields of a VM's spec that size its lease. Memory is rounded down to whole MiB."""
    size = arguments.check_size(cpus, None)
    need = arguments.resource_request(service_class, size, (), (), labels, together=False)
    count = parse_size(memory) if isinstance(memory, str) else memory
    if not (isinstance(count, int) and limits.VM_MEMORY_MIN <= count <= limits.VM_MEMORY_MAX):
        low, high = map(format_bytes, (limits.VM_MEMORY_MIN, limits.VM_MEMORY_MAX))
        raise BadInput(f"memory: {quoted(memory)} won't do; give from {low} to {high}, as in 2G")
    return {
        "service_class": need["service_class"],
        "cores": check_integer("cores", cores, 1, limits.VM_CORES_MAX),
        "memory": count >> 20 << 20,
        "millicores": size.millicores,
        "labels": need["labels"],
    }


def _check_text(what: str, text: str, bytes_max: int = limits.VM_TEXT_BYTES_MAX) -> str:
    encoded = text.encode(errors="replace")
    if encoded.decode() != text or "\0" in text or len(encoded) > bytes_max:
        raise BadInput(f"{what} is up to {bytes_max:,} bytes of UTF-8, and {quoted(text)} isn't")
    return text


def _absolute_path(given: Argument) -> str:
    if not (text := _check_text("a path", os.fsdecode(given))):
        raise BadInput("an empty name is no path; check the variable that it came from")
    return _check_text("a path", str(Path(text).absolute()))


def _boot_fields(
    disk: Argument, kernel: Argument | None, initrd: Argument | None, append: str, *, check: bool
) -> Json:
    """The fields of a VM's spec that say what it boots: disk, kernel, initrd and command line.

    Symbolic links are resolved, so that a VM keeps its image when a link such as `latest` changes.
    """
    if kernel is None and (initrd is not None or append):
        raise BadInput("an initrd or a command line is for a kernel; name one with --kernel")
    given = {"disk": disk, "kernel": kernel, "initrd": initrd}
    paths = {key: _absolute_path(path) for key, path in given.items() if path is not None}
    try:
        for key, path in paths.items() if check else ():
            paths[key] = _absolute_path(os.path.realpath(path))
            if key == "disk":
                inspect_base(path)
            else:
                os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
    except errors.OperationError as error:
        raise BadInput(str(error)) from None
    except OSError as error:
        remedy = "if only the nodes have it, say so with --unchecked"
        raise BadInput(f"{path}: {error.strerror}; {remedy}") from None
    return paths | {"append": _check_text("a kernel's command line", append)}


def _vm_folder(cluster: Path, directory: Argument | None) -> str:
    """The folder for a VM's files. The default is in the user's home, which nodes usually share."""
    is_dev = (cluster / DEV_PLAN).exists() and os.access(cluster, os.W_OK)
    default = cluster / DEV_VMS if is_dev else user_state_folder() / "vms"
    return _absolute_path(default if directory is None else directory)


def _parse_ports(given: str | int | Iterable[str | int]) -> list[tuple[int, int]]:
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


def _placement(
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
    blocks = [] if near_data is None else locations.get_block_info(_absolute_path(near_data))
    for block in blocks:
        bytes_by_host.update({n: block.length + 1 for n in block.nodes if n in topology.hosts})
    hosts = [topology.host(name) for name in ([near] if near is not None else bytes_by_host)]
    if not hosts:
        raise BadInput(f"no known host has any of {quoted(near_data)}; see `rackbank locate`")
    hosts = sorted(hosts, key=lambda host: -bytes_by_host[host.name])[:_NEAREST_MAX]
    alive = [each for each in ask(cluster, "GetStatus")["members"] if each["state"] == "alive"]
    known = {place for each in alive for place in (each["name"], *domains(each["location"]))}
    paths = [(host.machine, *reversed(domains(host.location))) for host in hosts]
    places = (path[step] for step in range(max(map(len, paths))) for path in paths if path[step:])
    return {"places": [each for each in dict.fromkeys(places) if each in known and each != ROOT]}
