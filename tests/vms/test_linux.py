"""A tiny Linux in QEMU. `make rigs` runs these."""

import json
import socket
import subprocess
from pathlib import Path

import pytest

from rackbank.clients import Locations, VirtualMachines
from tests.real import eventually, members
from tests.vms.guests import counts_on, part_of_first, stands_still

pytestmark = [pytest.mark.linux_guest, pytest.mark.needs("qemu-system-x86_64")]
BOOT_S = 120


@pytest.fixture(scope="module")
def linux():
    folder = Path(subprocess.check_output([Path(__file__).with_name("linux")], text=True).strip())
    return {"kernel": folder / "kernel", "initrd": folder / "initrd", "memory": "128M"}


def inside(name, script):
    """Through its published port."""
    (vm,) = VirtualMachines().get(name)
    address = members()[vm["node"]]["address"].partition(":")[0], vm["ports"][0]["node"]
    with socket.create_connection(address, timeout=60) as shell:
        shell.sendall(f"exec 2>&1; {script}; exit\n".encode())
        return shell.makefile().read()


def asks(question):
    return json.loads(inside("a", f"wget -qO- '10.0.2.100/api/v1/{question}'"))


def test_its_count_its_disk_and_its_place_follow_it(up, disk, linux, tmp_path):
    up("--racks=2", "--nodes=1")
    vms = VirtualMachines()
    vms.create("a", "web", disk, node="r1n1", publish=23, append="console=ttyS0 quiet", **linux)
    counts_on("a", BOOT_S)
    (data := tmp_path / "data").write_text("x")
    Locations().add_blocks(data, node="r2n1")
    assert asks("self") == {"name": "a", "host": "r1n1"}
    assert asks(f"locate?path={data}")["blocks"][0]["nodes"] == ["r2n1"]
    assert asks("distance?from=a&to=r2n1")["value"] == 3.5
    assert "501" in inside("a", "wget -qO- --post-data=x 10.0.2.100/api/v1/self")
    inside("a", "echo kept >/dev/vda; sync")
    for stop, go_on in [(vms.pause, vms.unpause), (vms.suspend, vms.resume)]:
        stop("a")
        stands_still("a")
        go_on("a")
        counts_on("a")
    vms.migrate("a", "r2n1")
    counts_on("a")
    assert asks("self")["host"] == "r2n1"
    assert asks("distance?from=a&to=r2n1")["value"] == 0.5
    assert inside("a", "dd if=/dev/vda bs=512 count=1 iflag=direct 2>&- | head -c 4") == "kept"
    assert vms.shutdown("a")[0]["state"] == "stopped"
    assert b"Power down" in b"".join(vms.console("a"))


@pytest.mark.cgroups
def test_two_busy_guests_split_a_cpu_as_the_policy_says(up, disk, linux, tmp_path):
    (policy := tmp_path / "p.toml").write_text("[classes.web]\nshare = 3\n[classes.batch]\n")
    up("--racks=1", "--nodes=1", "--cpus=1", "--policy", policy)
    vms, flags = VirtualMachines(), {"cpus": 0.5, "append": "console=ttyS0 quiet busy", **linux}
    made = [vms.create(name, name, disk, **flags)[0] for name in ("web", "batch")]
    for vm in made:
        counts_on(vm["name"], BOOT_S)
    eventually(lambda: part_of_first(made) == pytest.approx(0.75, abs=0.03))
