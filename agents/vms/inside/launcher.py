"""Checks a VM's files, starts its monitor, and keeps its logs for as long as that lives.

The agent's first call shows that the launcher is in the lease's cgroups. It is answered with the
outcome, and then with the monitor's complaints. Every later call reaches the monitor itself.
"""

import contextlib
import os
import select
import shutil
import signal
import socket
import subprocess
from pathlib import Path
from typing import Any

from rackbank.agents.archives import Refusal
from rackbank.agents.archives.paths import open_regular
from rackbank.agents.children.protocol import AgentConnection, encode
from rackbank.agents.vms.inside import COMPLAINTS, CONSOLE, DISK, answer, disks, qemu

FIRST_CALL_S = 30.0
LOG_BYTES_MAX = 8 << 20
"""Then a log is set aside, in place of the one before."""
_UNSHARED = "a VM moves only among nodes that share its folder; see --dir"


class VmLauncher:
    """The parent process of one QEMU instance."""

    def __init__(self, listener: socket.socket, terms: dict[str, Any]) -> None:
        self._listener, self._terms, self._folder = listener, terms, Path(terms["folder"])

    def run(self) -> None:
        _become(self._terms)
        if not select.select([self._listener], [], [], FIRST_CALL_S)[0]:
            return
        agent = AgentConnection(connection := self._listener.accept()[0])
        (console, qemu_console), (errors, qemu_errors) = socket.socketpair(), socket.socketpair()
        with self._listener, qemu_console, qemu_errors:
            is_ready = agent.receive() == ("continue",)
            if not (is_ready and answer(agent, lambda: self._launch(qemu_console, qemu_errors))):
                return
        connection.setblocking(False)
        _keep_logs(self._folder, console, errors, connection)
        self._qemu.wait()

    def _launch(self, console: socket.socket, errors: socket.socket) -> object:
        terms, wanted_ports = self._terms, self._terms["vm"]["design"]["ports"]
        ports = [(_free_port(terms["site"]["host"], outer), inner) for outer, inner in wanted_ports]
        traits = _prepare(terms, self._folder)
        passed = self._listener.fileno(), console.fileno()
        command = [qemu.find_program(), *qemu.arguments(terms, traits, ports, *passed)]
        self._qemu = subprocess.Popen(command, pass_fds=passed, stderr=errors.fileno())
        return self._qemu.pid, traits, ports


def _become(terms: dict[str, Any]) -> None:
    """The variables are for `window.py`, which answers the guest."""
    site, path = terms["site"], terms["path"]
    os.environ.clear()
    os.environ.update(PATH=path, RACKBANK_CLUSTER=site["cluster"], RACKBANK_NODE=site["node"])
    os.environ.update(RACKBANK_VM=terms["vm"]["design"]["name"], **terms["variables"])
    os.umask(0o077)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)


def _prepare(terms: dict[str, Any], folder: Path) -> dict[str, str]:
    """Returns the instance's traits."""
    design, entry, earlier = terms["vm"]["design"], terms["entry"], terms["vm"]["traits"]
    qemu.find_program()
    traits = qemu.traits_here(earlier if entry in ("resume", "migrate") else {})
    base = disks.inspect_base(design["disk"])
    if earlier.get("base", base.stamp) != base.stamp:
        raise Refusal(f"{design['disk']} is no longer the image that it was made from; put it back")
    if entry == "create":
        folder.mkdir(parents=True)
        disks.create_overlay(folder / DISK, design["disk"], base)
        for name in filter(design.get, ("kernel", "initrd")):  # An upgrade may remove those.
            with open_regular(design[name]) as source, (folder / name).open("xb") as copy:
                shutil.copyfileobj(source, copy)
    elif not (folder / (terms["mark"] or DISK)).exists():
        raise Refusal(f"{folder} isn't there, or is another one; {_UNSHARED}")
    return traits | {"base": base.stamp}


def _free_port(host: str, wanted: int) -> int:
    try:
        with socket.create_server(("" if ":" in host else host, wanted)) as probe:
            return int(probe.getsockname()[1])
    except OSError as error:
        raise Refusal(
            f"port {wanted} can't be published: {os.strerror(error.errno or 0)}"
        ) from None


def _keep_logs(
    folder: Path, console: socket.socket, errors: socket.socket, agent: socket.socket
) -> None:
    """Each is opened for each write, as another node may have had the VM meanwhile."""
    paths = {console: folder / CONSOLE, errors: folder / COMPLAINTS}
    while paths:
        for source in select.select(paths, [], [])[0]:
            if not (data := source.recv(1 << 16)):
                del paths[source]
                continue
            with contextlib.suppress(OSError):
                if source is errors:
                    agent.send(encode("stderr", data))
            with contextlib.suppress(OSError), paths[source].open("ab") as log:
                log.write(data)
                if log.tell() > LOG_BYTES_MAX:
                    paths[source].replace(f"{paths[source]}.1")
