"""QEMU's command line. Whatever a user wrote goes in as JSON, or as an argument of its own."""

import contextlib
import json
import os
import shlex
import shutil
import sys
from pathlib import Path
from typing import Any

from rackbank.agents.archives import Refusal
from rackbank.agents.vms.inside import DISK

PROGRAM = "qemu-system-x86_64"
API_ADDRESS = "10.0.2.100"
_TRANSLATED_MIB = 64
"""For emulated code. QEMU's own default of a gigabyte wouldn't fit in a lease."""


def traits_here(wanted: dict[str, str]) -> dict[str, str]:
    """A guest that is under way has seen one kind of processor, and must go on seeing it."""
    # Without VT-x or AMD-V, a /dev/kvm is for special guests, and slower for others than emulation.
    has_extensions = not {"vmx", "svm"}.isdisjoint(_cpu_info("flags").split())
    has_kvm = has_extensions and os.access("/dev/kvm", os.R_OK | os.W_OK)
    accelerator = wanted.get("accelerator") or ("kvm" if has_kvm else "tcg")
    processor = _cpu_info("model name") if accelerator == "kvm" else "emulated"
    if accelerator == "kvm" and not has_kvm:
        raise Refusal("it runs with KVM, and its user can't open /dev/kvm there")
    if wanted.get("processor", processor) != processor:
        raise Refusal(f"it runs on {wanted['processor']}, and that node has {processor}")
    return wanted | {"accelerator": accelerator, "processor": processor}


def find_program() -> str:
    if (program := shutil.which(PROGRAM)) is None:
        raise Refusal(f"{PROGRAM} isn't on the agent's PATH; install QEMU")
    return program


def arguments(
    terms: dict[str, Any],
    traits: dict[str, str],
    ports: list[tuple[int, int]],
    monitor: int,
    console: int,
) -> list[str]:
    """`monitor` is a listening socket's descriptor, and `console` a connected one's."""
    vm, design = terms["vm"], terms["vm"]["design"]
    is_kvm = traits["accelerator"] == "kvm"
    file = {"driver": "file", "filename": f"{terms['folder']}/{DISK}", "locking": "on"}
    options = {
        "-name": f"guest={design['name']}",
        "-machine": traits.get("machine", "pc"),
        "-accel": "kvm" if is_kvm else f"tcg,tb-size={_TRANSLATED_MIB}",
        "-cpu": "host" if is_kvm else "max",
        "-smp": str(design["cores"]),
        "-m": f"{design['memory'] >> 20}M",
        "-display": "none",
        "-vga": "std",  # Some boot loaders hang without one.
        "-global": "PIIX4_PM.disable_s3=1",  # A guest that slept would seem to be running.
        "-mon": "monitor,mode=control",
        "-serial": "chardev:console",
        "-blockdev": json.dumps({"driver": "qcow2", "node-name": "disk", "file": file}),
        "-netdev": _network(terms["site"]["host"], ports),
        "-incoming": "defer" if terms["entry"] in ("resume", "migrate") else None,
        "-kernel": design["kernel"] and f"{terms['folder']}/kernel",
        "-initrd": design["initrd"] and f"{terms['folder']}/initrd",
        "-append": design["append"],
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


def _network(host: str, ports: list[tuple[int, int]]) -> str:
    server = shlex.join([sys.executable, "-P", "-m", "rackbank.agents.vms.inside.window"])
    listening = "" if ":" in host else host  # It forwards only from IPv4.
    settings = ["user", "id=net", f"guestfwd=tcp:{API_ADDRESS}:80-cmd:{server}"]
    settings += [f"hostfwd=tcp:{listening}:{outer}-:{inner}" for outer, inner in ports]
    return ",".join(each.replace(",", ",,") for each in settings)


def _cpu_info(key: str) -> str:
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        return next((e for e in lines if e.startswith(key)), "").partition(":")[2].strip()
    return ""
