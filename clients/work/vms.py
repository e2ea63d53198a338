"""`VirtualMachines`, the Python API for creating and operating VMs. Its verbs follow Tashi's."""

import contextlib
import json
import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from rackbank.agents.folders import find_cluster
from rackbank.agents.network.local_client import ask_about_jobs
from rackbank.clients.work import vm_arguments
from rackbank.clients.work.arguments import Argument, Duration, Memory, check_seconds
from rackbank.common.aliases import Json, PathLike
from rackbank.common.errors import BadInput, Failure, RackbankError, listed, quoted, suggestion
from rackbank.scheduling.limits import VM_CALL_BYTES_MAX
from rackbank.topology.location import natural_sort_key

WAIT_S = 10.0
SHUTDOWN_S = 60.0
_AT_ONCE = 8
"""How many VMs one call operates on at a time."""
_POLL_S = 0.25

Names = str | Iterable[str]
"""A name, a hostlist, or several of either."""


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
        memory: Memory = vm_arguments.DEFAULT_MEMORY,
        cpus: float | None = None,
        node: str | None = None,
        near: str | None = None,
        near_data: Argument | None = None,
        labels: str | Iterable[str] = (),
        publish: str | int | Iterable[str | int] = (),
        kernel: Argument | None = None,
        initrd: Argument | None = None,
        append: str = "",
        directory: Argument | None = None,
        wait: Duration = WAIT_S,
        unchecked: bool = False,
    ) -> list[Json]:
        """Creates VMs and starts them. If one of several can't be created, none is."""
        wanted = vm_arguments.new_names(self.folder, _expanded(names), count)
        design = vm_arguments.resource_fields(service_class, cores, memory, cpus, labels)
        design |= vm_arguments.boot_fields(disk, kernel, initrd, append, unchecked=unchecked)
        design |= {"folder": vm_arguments.vm_folder(self.folder, directory)}
        design |= {"ports": vm_arguments.parse_ports(publish)}
        order = _operation("start", wait) | vm_arguments.placement_fields(
            self.folder, node, near, near_data
        )
        created: list[str] = []

        def create_one(name: str) -> Json:
            vm = self._run_operation("CreateVm", design=design | {"name": name}, order=order)
            created.append(vm["id"])
            return vm

        try:
            return _for_each(wanted, create_one, stop_on_error=True)
        except (RackbankError, KeyboardInterrupt):
            with contextlib.suppress(RackbankError):
                _for_each(created, lambda vm_id: self._operate(vm_id, _operation("destroy")))
            raise

    def all(self) -> list[Json]:
        """Returns every user's VMs, sorted by name."""
        found: list[Json] = []
        while True:
            page = ask_about_jobs(self.folder, "ListVms", after=found[-1]["id"] if found else "")
            found += page["vms"]
            if not page["more"]:
                return sorted(found, key=lambda vm: natural_sort_key(vm["name"]))

    def get(self, names: Names) -> list[Json]:
        """Returns the named VMs. An id may be given in place of a name."""
        wanted, known = _expanded(names), dict[str, list[Json]]()
        for vm in (all_vms := self.all()):
            known.setdefault(vm["name"], []).append(vm)
            known[vm["id"]] = [vm]
        for name in (each for each in wanted if each not in known):
            others = [vm["name"] for vm in all_vms]
            remedy = suggestion(name, others) if others else "make one with `rackbank vm create`"
            raise BadInput(f"there is no VM {quoted(name)}; {remedy}")
        return [vm for name in wanted for vm in known[name]]

    def migrate(
        self, names: Names, to: str | None = None, *, wait: Duration = WAIT_S
    ) -> list[Json]:
        """Migrates running VMs live, to the node `to`, or else to any other node."""
        return self._operate_on_all(
            names, _operation("migrate", wait) | vm_arguments.placement_fields(self.folder, to)
        )

    def pause(self, names: Names) -> list[Json]:
        return self._operate_on_all(names, _operation("pause"))

    def unpause(self, names: Names) -> list[Json]:
        return self._operate_on_all(names, _operation("unpause"))

    def suspend(self, names: Names, file: Argument | None = None) -> list[Json]:
        """Saves a VM's memory to a file, by default in its own folder, and releases its lease."""
        return self._operate_on_all(names, _operation("suspend") | _file_field(file))

    def resume(
        self,
        names: Names,
        file: Argument | None = None,
        *,
        node: str | None = None,
        wait: Duration = WAIT_S,
    ) -> list[Json]:
        """Resumes suspended VMs. Give `file` if the memory file has been moved."""
        order = _operation("resume", wait) | vm_arguments.placement_fields(self.folder, node)
        return self._operate_on_all(names, order | _file_field(file))

    def shutdown(
        self, names: Names, *, timeout: Duration = SHUTDOWN_S, force: bool = False
    ) -> list[Json]:
        """Presses a VM's power button, and waits until it is off. Its disk is kept for `start`."""
        return self._operate_on_all(names, _operation("shutdown", timeout, force=force))

    def start(
        self, names: Names, *, node: str | None = None, wait: Duration = WAIT_S, force: bool = False
    ) -> list[Json]:
        """Boots stopped VMs from their disks."""
        order = _operation("start", wait, force=force) | vm_arguments.placement_fields(
            self.folder, node
        )
        return self._operate_on_all(names, order)

    def destroy(self, names: Names, *, force: bool = False) -> list[Json]:
        """Stops VMs at once, and removes their files."""
        return self._operate_on_all(names, _operation("destroy", force=force))

    def call(self, name: str, command: str, arguments: Json | None = None) -> Any:
        """Sends a command of QMP or the human monitor to a VM's QEMU, and returns the reply."""
        text = command if arguments is None else f"{command} {json.dumps(arguments)}"
        text = vm_arguments.check_text("a call", text.strip(), VM_CALL_BYTES_MAX)
        if not text:
            raise BadInput("the call is empty; name a command, such as query-status")
        return json.loads(
            self._operate(_single_name(name), _operation("call") | {"call": text})["reply"]
        )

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

    def _operate_on_all(self, names: Names, order: Json) -> list[Json]:
        if (wanted := _expanded(names))[1:]:
            if "file" in order:
                raise BadInput("one file holds one VM; name one, or leave the file out")
            self.get(wanted)  # Check all names first, so that a typo changes nothing.
        return _for_each(wanted, lambda name: self._operate(name, order))

    def _operate(self, name: str, order: Json) -> Json:
        return self._run_operation("OperateVm", name=name, order=order)

    def _run_operation(self, request: str, **fields: object) -> Json:
        """Starts a long operation, and polls the same member, by a token, until it is done."""
        token, member = secrets.token_hex(8), None
        while True:
            identity = {"token": token, "is_repeat": member is not None}
            reply = ask_about_jobs(self.folder, request, member, **identity, **fields)
            if (member := reply.get("pending_at")) is None:
                return reply


def _operation(verb: str, wait: Duration = 0.0, *, force: bool = False) -> Json:
    return {
        "verb": verb,
        "wait_s": check_seconds("the time to wait", wait, 0),
        "force": bool(force),
    }


def _expanded(names: Names) -> list[str]:
    return vm_arguments.expand_names([names] if isinstance(names, str) else names)


def _single_name(name: str) -> str:
    if (names := _expanded(name))[1:]:
        raise BadInput(f"{quoted(name)} names several VMs; name one")
    return names[0]


def _file_field(file: Argument | None) -> Json:
    return {} if file is None else {"file": vm_arguments.absolute_path(file)}


def _for_each(
    names: list[str], do: Callable[[str], Json], *, stop_on_error: bool = False
) -> list[Json]:
    """Calls `do` for each name, a few at a time, and raises the first error when all are done.

    With `stop_on_error`, no more calls start after one has failed.
    """
    errors: dict[str, RackbankError] = {}

    def attempt(name: str) -> Json:
        try:
            return {} if stop_on_error and errors else do(name)
        except RackbankError as error:
            errors[name] = error
            return {}

    if len(names) == 1:
        return [do(names[0])]
    pool = ThreadPoolExecutor(_AT_ONCE)
    try:
        done = list(pool.map(attempt, names))
    finally:
        pool.shutdown(wait=stop_on_error, cancel_futures=True)
    if failed := [name for name in names if name in errors]:
        error, others = errors[failed[0]], f" (and {listed(failed[1:])} failed too)"
        kind = BadInput if isinstance(error, BadInput) else Failure
        raise kind(f"{failed[0]}: {error}{others if failed[1:] else ''}")
    return done
