"""VMs in QEMU, on real agents that all stay up."""

import gzip
import json
import os
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from rackbank.agents.vms.inside import disks, proxy
from rackbank.clients import BadInput, Cluster, Failure, Locations
from tests.real import COMMAND, as_json, eventually, is_running, members, rackbank
from tests.vms.guests import counts_on, monitors_of, stands_still, write_counter

pytestmark = [pytest.mark.slow, pytest.mark.needs("qemu-system-x86_64")]


def create(name, disk, *flags, **options):
    return rackbank(
        "vm", "create", name, "--class=web", "--disk", disk, "--memory=32M", *flags, **options
    )


def small(vms, name, disk, **keywords):
    return vms.create(name, "web", disk, memory="32M", **keywords)[0]


def listed():
    return [(vm["name"], vm["node"], vm["state"]) for vm in as_json("vm", "list")["vms"]]


def test_the_count_goes_on_across_pause_suspension_and_migration(vms, disk):
    image = disk.read_bytes()
    assert create("a", disk, "--node=r1n2").stdout == "a is running on r1n2.\n"
    counts_on("a")
    for stop, state, go_on in [("pause", "paused", "unpause"), ("suspend", "suspended", "resume")]:
        rackbank("vm", stop, "a")
        assert listed() == [("a", "r1n2", state)]
        assert len(monitors_of(vms.folder)) == (state == "paused")
        stands_still("a")
        rackbank("vm", go_on, "a")
        counts_on("a")
    rackbank("vm", "migrate", "a", "--to", "r2n1")
    counts_on("a")
    (vm,) = as_json("vm", "list")["vms"]
    assert (vm["node"], vm["state"], [vm["pid"]]) == ("r2n1", "running", monitors_of(vms.folder))
    rackbank("vm", "shutdown", "a")
    assert (listed(), monitors_of(vms.folder)) == ([("a", "r2n1", "stopped")], [])
    rackbank("vm", "start", "a")
    # The power may have gone off in the middle of a line, which the first count then continues.
    eventually(lambda: b"".join(vms.console("a")).count(b"0001\n") == 2)
    rackbank("vm", "destroy", "a")
    assert (listed(), monitors_of(vms.folder), Path(vm["folder"]).exists()) == ([], [], False)
    assert disk.read_bytes() == image


def test_a_paused_guest_can_be_moved_again_and_again_and_stays_paused(vms, disk):
    small(vms, "a", disk)
    counts_on("a")
    vms.pause("a")
    assert [vms.migrate("a")[0]["state"] for _ in range(2)] == ["paused"] * 2
    stands_still("a")
    vms.suspend("a")
    assert vms.resume("a", node="r2n2")[0]["node"] == "r2n2"
    counts_on("a")


@pytest.mark.needs("qemu-img")
@pytest.mark.parametrize("kind", ["raw", "qcow2"])
def test_what_a_guest_writes_goes_with_it_and_not_to_its_base(vms, disk, tmp_path, kind):
    subprocess.run(["qemu-img", "convert", "-O", kind, disk, base := tmp_path / "base"], check=True)
    image, vm = base.read_bytes(), small(vms, "a", base)
    counts_on("a")
    vms.call("a", 'qemu-io -d drive/virtio-backend "write -P 7 4096 512"')
    vms.migrate("a")
    vms.shutdown("a")
    overlay, flat = Path(vm["folder"], "disk.qcow2"), tmp_path / "flat"
    subprocess.run(["qemu-img", "check", "-q", overlay], check=True)
    subprocess.run(["qemu-img", "convert", overlay, flat], check=True)
    assert (flat.read_bytes()[4096:4608], base.read_bytes()) == (b"\7" * 512, image)


@pytest.mark.needs("qemu-img")
@pytest.mark.parametrize("size", [1, 513, 1 << 29, (1 << 29) + 512, 9 << 40, 1 << 50])
def test_qemu_finds_no_fault_in_an_overlay_of_any_size(disk, tmp_path, size):
    disks.create_overlay(path := tmp_path / "o", str(disk), disks.BaseImage("raw", size, ""))
    subprocess.run(["qemu-img", "check", "-q", path], check=True)
    found = json.loads(subprocess.check_output(["qemu-img", "info", "--output=json", path]))
    assert (found["virtual-size"], found["backing-filename"]) == (-(-size // 512) * 512, str(disk))


def test_many_are_made_and_destroyed_together_or_not_at_all(vms, disk):
    create("w", disk, "--count=3")
    assert [each[0] for each in listed()] == ["w1", "w2", "w3"]
    assert 'no VM "w4"' in rackbank("vm", "destroy", "w[1-4]", expect=2).stderr
    assert "no lease" in create("x", disk, "--count=2", "--wait=0", expect=1).stderr
    assert len(listed()) == len(monitors_of(vms.folder)) == 3
    rackbank("vm", "destroy", "w[1-3]")
    assert listed() == []


def test_a_vm_is_half_a_hop_from_its_host_and_watchers_learn_when_it_moves(vms, disk):
    small(vms, "a", disk, node="r1n1")
    watch = Locations().watch()
    assert rackbank("distance", "a", "r1n1").stdout == "0.5\n"
    vms.migrate("a", "r2n2")
    assert [Locations().get_metric("a", node) for node in ("r2n2", "r1n1")] == [0.5, 3.5]
    (move,) = eventually(watch.poll)
    assert (move.kind, move.name, move.before[0], move.after[0]) == ("guest", "a", "r1n1", "r2n2")
    assert "is a VM" in rackbank("guests", "remove", "a", expect=1).stderr


def test_it_is_placed_as_near_to_data_or_to_another_vm_as_there_is_room(vms, disk, tmp_path):
    (data := tmp_path / "data").write_bytes(b"x")
    Locations().add_blocks(data, node="r2n2")
    assert small(vms, "a", disk, near_data=data, cpus=0.1)["node"] == "r2n2"
    assert small(vms, "b", disk, near="a", cpus=0.1)["node"] == "r2n2"
    assert small(vms, "c", disk, near="a")["node"] == "r2n1"


def test_drain_moves_vms_away_and_says_which_couldnt_go(vms, disk):
    small(vms, "a", disk, node="r2n1")
    counts_on("a")
    try:
        assert rackbank("drain", "r2n1").stderr == ""
        assert listed() == [("a", "r2n2", "running")]
        counts_on("a")
        warnings = Cluster().drain("r1n[1-2]", "r2n2")["warnings"]
        assert any("a hasn't left" in each and "no open node" in each for each in warnings)
    finally:
        Cluster().undrain("r[1-2]n[1-2]")
        vms.destroy("a")
        # Nodes hear of that over a period or two. This job needs all four, and so waits for them.
        rackbank("run", "--class", "web", "--tasks", 4, "--together", "true")


def test_calls_reach_the_monitor_and_the_list_follows_what_they_do(vms, disk):
    vm = small(vms, "a", disk)
    assert json.loads(rackbank("vm", "call", "a", "query-status").stdout)["status"] == "running"
    assert rackbank("vm", "call", "a", "info", "status").stdout == "VM status: running\n"
    assert vms.call("a", "qom-get", {"path": "/machine", "property": "type"}).startswith("pc-")
    for call in ['migrate {"uri": "exec:cat"}', "migrate -d exec:cat", "nosuch", "{", "x {1}"]:
        with pytest.raises(Failure, match="the call failed"):
            vms.call("a", call)
    with pytest.raises(Failure, match="over 2M"):
        vms.call("a", "xp /500000xb 0")
    vms.call("a", '{"execute": "stop"}')
    eventually(lambda: listed()[0][2] == "paused")
    os.kill(vm["pid"], signal.SIGKILL)
    assert (
        "monitor died" in eventually(lambda: (now := vms.all()[0])["pid"] is None and now)["reason"]
    )


def test_a_guest_that_ignores_the_button_runs_on_unless_it_is_forced_off(vms, tmp_path):
    vm = small(vms, "a", write_counter(tmp_path / "deaf", is_deaf=True))
    assert "--force" in rackbank("vm", "shutdown", "a", "--timeout=0.5", expect=1).stderr
    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(vms.shutdown, "a")
        counts_on("a")
        assert vms.call("a", "query-status")["running"]
        assert vms.shutdown("a", force=True)[0]["state"] == asking.result()[0]["state"] == "stopped"
    assert not is_running(vm["pid"])


def test_only_the_file_that_it_was_last_suspended_to_resumes_it(vms, disk, tmp_path):
    small(vms, "a", disk)
    counts_on("a")
    for file, cause in [(disk, "is there already"), (tmp_path / "no/such", "No such file")]:
        with pytest.raises(Failure, match=cause):
            vms.suspend("a", file)
        counts_on("a")
    vms.suspend("a", file := tmp_path / "memory")
    old = file.read_bytes()
    vms.resume("a")
    assert not file.exists()
    vms.suspend("a", file)
    new = file.read_bytes()
    for content, cause in [(old, "isn't the file"), (new[: len(new) // 2], "on r")]:
        file.write_bytes(content)
        with pytest.raises(Failure, match=cause):
            vms.resume("a")
    (moved := tmp_path / "moved").write_bytes(new)
    vms.resume("a", moved)
    counts_on("a")


def test_a_base_image_that_has_changed_is_detected_before_a_migration(vms, disk):
    node = small(vms, "a", disk)["node"]
    disk.unlink()
    write_counter(disk, is_busy=True)
    with pytest.raises(Failure, match=rf"stays on {node}.*no longer the image"):
        vms.migrate("a")
    counts_on("a")


def test_a_vm_whose_image_is_overwritten_stops_until_it_is_put_back(vms, disk):
    vm, image = small(vms, "a", disk), disk.read_bytes()
    counts_on("a")
    write_counter(disk, is_busy=True)
    eventually(lambda: listed()[0][2] == "stopped")
    assert "was overwritten" in Path(vm["folder"], "monitor.log").read_text()
    disk.write_bytes(image)
    assert vms.start("a")[0]["state"] == "running"


@pytest.mark.parametrize(
    ("name", "flags", "code", "cause"),
    [
        ("b", ["--disk=nosuch"], 2, "No such file"),
        ("b", ["--disk=nosuch", "--unchecked"], 1, "No such file"),
        ("b", ["--disk=."], 2, "is no file"),
        ("b", ["--disk=packed"], 2, "is compressed"),
        ("b", ["--disk=empty"], 2, "is empty"),
        ("b", ["--disk=broken"], 1, "backing file"),
        ("b", ["--kernel=empty"], 1, "kernel"),
        ("b", ["--memory=1M"], 2, "from 16M"),
        ("b", ["--memory=9000G"], 2, "no node can ever hold"),
        ("b", ["--class=nosuch"], 2, "nosuch"),
        ("b", ["--node=nosuch"], 2, "nosuch"),
        ("b", ["--near=nosuch"], 2, "nosuch"),
        ("b", ["--dir=empty"], 1, "Not a directory"),
        ("b", ["--publish=ssh"], 2, "no port"),
        ("b", ["--publish=2222:22", "--publish=2222:23"], 2, "twice"),
        ("a", [], 2, "already a VM"),
        ("r1n1", [], 2, "a member is called"),
        ("../b", [], 2, "won't do"),
    ],
)
def test_a_refusal_is_one_line_and_leaves_nothing(vms, disk, tmp_path, name, flags, code, cause):
    (tmp_path / "packed").write_bytes(gzip.compress(b"x"))
    (tmp_path / "empty").touch()
    (tmp_path / "broken").write_bytes(b"QFI\xfb" + b"\0\0\0\1" * 100)
    small(vms, "a", disk)
    if name == "a":
        vms.suspend("a")
    before = monitors_of(vms.folder), list(vms.folder.glob("vms/*"))
    (line,) = create(name, disk, "--wait=0", *flags, expect=code, cwd=tmp_path).stderr.splitlines()
    assert cause in line
    assert [each["name"] for each in vms.all()] == ["a"]
    assert (monitors_of(vms.folder), list(vms.folder.glob("vms/*"))) == before


def test_a_port_that_is_taken_at_the_target_keeps_it_where_it_is(vms, disk):
    with socket.create_server((members()["r2n1"]["address"].partition(":")[0], 0)) as taken:
        port = taken.getsockname()[1]
        small(vms, "a", disk, node="r1n1", publish=f"{port}:22")
        with pytest.raises(Failure, match=f"port {port} can't be published: Address already"):
            vms.migrate("a", "r2n1")
    assert vms.migrate("a", "r2n1")[0]["ports"] == [{"node": port, "guest": 22}]


def test_an_interrupted_creation_of_several_is_undone(vms, disk):
    flags = ["--class=web", "--disk", disk, "--memory=32M", "--cpus=0.05", "--count=20"]
    with subprocess.Popen([*COMMAND, "vm", "create", "m", *flags]) as making:
        eventually(vms.all)
        making.send_signal(signal.SIGINT)
    assert (making.returncode, vms.all(), monitors_of(vms.folder)) == (130, [], [])


def test_the_api_checks_what_the_command_line_cant_say(vms, disk):
    for keywords in ({"cores": 0}, {"count": 0}, {"append": "x"}, {"memory": 1.5e9}, {"wait": -1}):
        with pytest.raises(BadInput):
            vms.create("a", "web", disk, **keywords)


def test_a_reader_of_the_console_misses_nothing_when_the_log_is_rotated(tmp_path):
    (log := tmp_path / "console.log").write_bytes(b"a")
    _, cursor, _ = proxy._read_console(tmp_path, "")
    with log.open("ab") as file:
        file.write(b"bbb")
    log.rename(tmp_path / "console.log.1")
    log.write_bytes(b"ccc")
    first, cursor, has_more = proxy._read_console(tmp_path, cursor)
    assert (first, has_more, proxy._read_console(tmp_path, cursor)[::2]) == (
        b"bbb",
        True,
        (b"ccc", False),
    )
