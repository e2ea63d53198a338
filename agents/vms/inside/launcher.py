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
from rackbank.agents.vms.inside import COMPLAINTS, CONSOLE, DISK, answer, disks, qemu

FIRST_CALL_S = 30.0
LOG_BYTES_MAX = 8 << 20
"""Then a log is set aside, in place of the one before."""
_UNSHARED = "a VM moves only among nodes that share its folder; see --dir"


def run(listener: socket.socket, terms: dict[str, Any]) -> None:
    def launch() -> object:
        ports = [(_free_port(host, outer), inner) for outer, inner in design["ports"]]
        traits = _prepare(terms, folder)
        passed = listener.fileno(), their_console.fileno()
        command = [qemu.find_program(), *qemu.arguments(terms, traits, ports, *passed)]
        monitors.append(subprocess.Popen(command, pass_fds=passed, stderr=their_errors.fileno()))
        return monitors[0].pid, traits, ports

    folder, design, host = Path(terms["folder"]), terms["vm"]["design"], terms["site"]["host"]
    _become(terms)
    if not select.select([listener], [], [], FIRST_CALL_S)[0]:
        return
    agent, monitors = listener.accept()[0], list[subprocess.Popen[bytes]]()
    (console, their_console), (errors, their_errors) = socket.socketpair(), socket.socketpair()
    with listener, their_console, their_errors:
        if not (agent.recv(1) and answer(agent, launch)):
            return
    agent.setblocking(False)
    _keep_logs(folder, console, errors, agent)
    monitors[0].wait()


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
                    agent.send(data)
            with contextlib.suppress(OSError), paths[source].open("ab") as log:
                log.write(data)
                if log.tell() > LOG_BYTES_MAX:
                    paths[source].replace(f"{paths[source]}.1")
