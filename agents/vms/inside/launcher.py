"""The VM launcher: it checks a VM's files, starts QEMU, and writes QEMU's logs until it exits.

The launcher listens on the lease's socket. The agent makes the first connection once the launcher
is in the lease's cgroups, and gets the result of the launch and then QEMU's standard error. QEMU
inherits the socket, so every later connection reaches QEMU itself.

In the launcher's spec, `spec["vm"]["design"]` is the `VmSpec`, under its serialized key.
"""

import contextlib
import json
import os
import select
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path
from typing import Any

from rackbank.agents.children.protocol import AgentConnection, encode
from rackbank.agents.storage.remote import open_regular
from rackbank.agents.vms.inside import CONSOLE_LOG, DISK, MONITOR_LOG, disks, reply_with
from rackbank.agents.vms.inside.firewall import METADATA_ADDRESS, filtered_link
from rackbank.agents.vms.inside.ports import publish
from rackbank.common.errors import OperationError

CONNECT_TIMEOUT_S = 30.0
LOG_BYTES_MAX = 8 << 20
"""A log that reaches this size is renamed to end in ".1", replacing the previous one."""
_UNSHARED_ADVICE = "a VM moves only among nodes that share its folder; see --dir"
QEMU = "qemu-system-x86_64"
_TRANSLATED_MIB = 64
"""The cache for emulated code. QEMU's default of a gigabyte wouldn't fit in a lease."""


class VmLauncher:
    """The parent process of one QEMU instance."""

    def __init__(self, listener: socket.socket, spec: dict[str, Any]) -> None:
        self._listener, self._spec, self._folder = listener, spec, Path(spec["folder"])

    def run(self) -> None:
        _set_environment(self._spec)
        if not select.select([self._listener], [], [], CONNECT_TIMEOUT_S)[0]:
            return
        agent = AgentConnection(connection := self._listener.accept()[0])
        (console, qemu_console), (errors, qemu_errors) = socket.socketpair(), socket.socketpair()
        with self._listener, qemu_console, qemu_errors:
            launch = partial(self._launch, qemu_console, qemu_errors)
            if not (agent.receive() == ("continue",) and reply_with(agent, launch)):
                return
        connection.setblocking(False)
        _write_logs(self._folder, console, errors, connection)
        self._qemu.wait()

    def _launch(self, console: socket.socket, errors: socket.socket) -> object:
        spec, host = self._spec, self._spec["host"]["address"]
        ports, forwards = [], []
        for wanted, guest in spec["vm"]["design"]["ports"]:
            port, listening = publish(host, wanted)
            ports.append((port, guest))
            forwards.append(f"{listening}-:{guest}")
        traits = _prepare(spec, self._folder)
        card, network = filtered_link()
        with card, network:
            passed = self._listener.fileno(), console.fileno()
            link = card.fileno(), network.fileno()
            arguments = qemu_arguments(spec, traits, *passed) + network_arguments(forwards, *link)
            self._qemu = subprocess.Popen(
                [find_qemu(), *arguments], pass_fds=passed + link, stderr=errors.fileno()
            )
        threading.Thread(target=self._stop_on_overwrite, args=(traits,), daemon=True).start()
        return self._qemu.pid, traits, ports

    def _stop_on_overwrite(self, traits: dict[str, str]) -> None:
        """A guest that read parts of another image would write the damage to its own disk."""
        disks.await_overwrite(image := self._spec["vm"]["design"]["disk"], traits)
        with contextlib.suppress(OSError), (self._folder / MONITOR_LOG).open("a") as log:
            log.write(f"rackbank: {image} was overwritten; put it back, and start the VM\n")
        self._qemu.kill()


def _set_environment(spec: dict[str, Any]) -> None:
    """The variables are for the metadata server, which QEMU starts."""
    host, path = spec["host"], spec["path"]
    os.environ.clear()
    os.environ.update(PATH=path, RACKBANK_CLUSTER=host["cluster"], RACKBANK_NODE=host["node"])
    os.environ.update(RACKBANK_VM=spec["vm"]["design"]["name"], **spec["variables"])
    os.umask(0o077)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)


def _prepare(spec: dict[str, Any], folder: Path) -> dict[str, str]:
    """Creates or checks the VM's folder. Returns the machine traits of the new instance."""
    vm_spec, mode, earlier = spec["vm"]["design"], spec["mode"], spec["vm"]["traits"]
    find_qemu()
    traits = host_traits(earlier if mode in ("resume", "migrate") else {})
    base = disks.inspect_base(image := vm_spec["disk"])
    traits |= disks.check_unchanged(image, base, earlier)
    if mode == "create":
        folder.mkdir(parents=True)
        disks.create_overlay(folder / DISK, image, base)
        # The originals are copied, since an upgrade of the host may remove them.
        for name in filter(vm_spec.get, ("kernel", "initrd")):
            with open_regular(vm_spec[name]) as source, (folder / name).open("xb") as copy:
                shutil.copyfileobj(source, copy)
    elif not (folder / (spec["marker"] or DISK)).exists():
        raise OperationError(f"{folder} isn't there, or is another one; {_UNSHARED_ADVICE}")
    return traits


def _write_logs(
    folder: Path, console: socket.socket, errors: socket.socket, agent: socket.socket
) -> None:
    """Reopens a log for each write, since another node may have run the VM meanwhile."""
    paths = {console: folder / CONSOLE_LOG, errors: folder / MONITOR_LOG}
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


def host_traits(wanted: dict[str, str]) -> dict[str, str]:
    """The accelerator and processor to use here. A live guest must keep those in `wanted`."""
    # Without VT-x or AMD-V, a /dev/kvm is for special guests, and slower for others than emulation.
    has_extensions = not {"vmx", "svm"}.isdisjoint(_cpu_info("flags").split())
    has_kvm = has_extensions and os.access("/dev/kvm", os.R_OK | os.W_OK)
    accelerator = wanted.get("accelerator") or ("kvm" if has_kvm else "tcg")
    processor = _cpu_info("model name") if accelerator == "kvm" else "emulated"
    if accelerator == "kvm" and not has_kvm:
        raise OperationError("it runs with KVM, and its user can't open /dev/kvm there")
    if wanted.get("processor", processor) != processor:
        raise OperationError(f"it runs on {wanted['processor']}, and that node has {processor}")
    return wanted | {"accelerator": accelerator, "processor": processor}


def find_qemu() -> str:
    if (program := shutil.which(QEMU)) is None:
        raise OperationError(f"{QEMU} isn't on the agent's PATH; install QEMU")
    return program


def qemu_arguments(
    spec: dict[str, Any], traits: dict[str, str], monitor: int, console: int
) -> list[str]:
    """QEMU's command line. Text from a user goes in only as JSON, or as a separate argument.

    `monitor` is the descriptor of a listening socket, and `console` that of a connected one.
    """
    vm, vm_spec = spec["vm"], spec["vm"]["design"]
    is_kvm = traits["accelerator"] == "kvm"
    file = {"driver": "file", "filename": f"{spec['folder']}/{DISK}", "locking": "on"}
    options = {
        "-name": f"guest={vm_spec['name']}",
        "-machine": traits.get("machine", "pc"),
        "-accel": "kvm" if is_kvm else f"tcg,tb-size={_TRANSLATED_MIB}",
        "-cpu": "host" if is_kvm else "max",
        "-smp": str(vm_spec["cores"]),
        "-m": f"{vm_spec['memory'] >> 20}M",
        "-display": "none",
        "-vga": "std",  # Some boot loaders hang without one.
        "-global": "PIIX4_PM.disable_s3=1",  # A guest that slept would seem to be running.
        "-mon": "monitor,mode=control",
        "-serial": "chardev:console",
        "-blockdev": json.dumps({"driver": "qcow2", "node-name": "disk", "file": file}),
        "-incoming": "defer" if spec["mode"] in ("resume", "migrate") else None,
        "-kernel": vm_spec["kernel"] and f"{spec['folder']}/kernel",
        "-initrd": vm_spec["initrd"] and f"{spec['folder']}/initrd",
        "-append": vm_spec["append"],
    }
    mac = ":".join(["52", *(vm["id"][at : at + 2] for at in range(0, 10, 2))])
    return [
        *("-S", "-nodefaults", "-no-user-config"),
        *("-chardev", f"socket,id=monitor,fd={monitor},server=on,wait=off"),
        *("-chardev", f"socket,id=console,fd={console}"),
        *("-device", "virtio-blk-pci,id=drive,drive=disk"),
        *("-device", f"virtio-net-pci,netdev=net,mac={mac},romfile="),
        *(word for flag, value in options.items() if value for word in (flag, value)),
    ]


def network_arguments(forwards: list[str], card: int, network: int) -> list[str]:
    """Joins the guest's card to QEMU's user network, through the two ends of a filtered link."""
    server = shlex.join([sys.executable, "-P", "-m", "rackbank.agents.vms.inside.window"])
    settings = ["user", "id=user", f"guestfwd=tcp:{METADATA_ADDRESS}:80-cmd:{server}"]
    settings += [f"hostfwd=tcp:{each}" for each in forwards]
    return [
        *("-netdev", f"socket,id=net,fd={card}"),
        *("-netdev", f"socket,id=filtered,fd={network}"),
        *("-netdev", ",".join(each.replace(",", ",,") for each in settings)),
        *("-netdev", "hubport,id=to-filtered,hubid=0,netdev=filtered"),
        *("-netdev", "hubport,id=to-user,hubid=0,netdev=user"),
    ]


def _cpu_info(key: str) -> str:
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        return next((e for e in lines if e.startswith(key)), "").partition(":")[2].strip()
    return ""
