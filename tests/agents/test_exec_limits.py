"""`exec` keeps what others have imposed on its caller, or refuses. The guest has systemd's side."""

import os
import signal
import subprocess
import sys
from pathlib import Path
from subprocess import PIPE

import pytest

from rackbank.agents.cgroups import limits
from rackbank.agents.cgroups.cgroup import find_cgroup, write
from rackbank.agents.cgroups.limits import folders_left, limits_of
from rackbank.agents.children import tether as tether_program
from tests.adoption.existing import trial_in
from tests.real import COMMAND, eventually, is_running

UNLIMITED = {
    "cgroup.freeze": "0",
    "cgroup.max.depth": "3",
    "cpu.cfs_quota_us": "-1",
    "cpu.max": "max 100000",
    "cpu.uclamp.max": "max",
    "cpu.weight": "50",
    "cpuset.cpus.effective": "0-7",
    "devices.list": "a *:* rwm",
    "hugetlb.2MB.max": "9223372036854771712",
    "io.max": "8:0 rbps=max wbps=max riops=max wiops=max",
    "memory.high": "max",
    "memory.limit_in_bytes": "9223372036854771712",
    "memory.low": "4096",
    "memory.swap.max": "max",
    "misc.max": "sev max",
    "pids.max": "max",
}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("cgroup.freeze", "1"),
        ("cpu.cfs_quota_us", "50000"),
        ("cpu.max", "50000 100000"),
        ("cpu.uclamp.max", "20.00"),
        ("cpuset.cpus.effective", "2-3"),
        ("devices.list", "c 1:3 rwm"),
        ("io.max", "8:0 rbps=max wbps=1000 riops=max wiops=max"),
        ("memory.high", "4096"),
        ("memory.limit_in_bytes", "4096"),
        ("memory.swap.max", "0"),
        ("misc.max", "sev 2"),
        ("pids.max", "20"),
    ],
)
def test_each_kind_of_limit_is_found_and_nothing_else_is(tmp_path, name, value):
    (child := tmp_path / "child").mkdir()
    for folder, files in {tmp_path: UNLIMITED, child: UNLIMITED | {name: value}}.items():
        for file, text in files.items():
            (folder / file).write_text(f"{text}\n")
    assert list(limits_of(child)) == [(name, value)]


def test_a_cgroup_that_encloses_both_places_is_not_left():
    assert folders_left("/box/a/b", "/box/ab/work") == [Path("/box/a/b"), Path("/box/a")]
    assert folders_left("/box", "/box/work") == []


@pytest.mark.parametrize(
    ("uid_map", "capabilities", "expected"),
    [
        pytest.param("0 0 4294967295", "000001ffffffffff", True, id="a host"),
        pytest.param("0 100000 65536", "000001ffffffffff", False, id="unprivileged LXC"),
        pytest.param("0 0 4294967295", "00000000a80425fb", False, id="Docker"),
    ],
)
def test_a_containers_systemd_can_have_filtered_nothing(tmp_path, uid_map, capabilities, expected):
    (tmp_path / "uid_map").write_text(f"  {uid_map}\n")
    (tmp_path / "status").write_text(f"Name:\tsystemd\nCapBnd:\t{capabilities}\nCapAmb:\t0\n")
    assert limits.may_attach_bpf_programs(tmp_path) is expected


def test_a_tether_ends_with_its_work_though_no_event_says_so(tmp_path):
    (events := tmp_path / "cgroup.events").write_text("populated 1\n")
    with subprocess.Popen([sys.executable, "-I", tether_program.__file__], stdin=PIPE) as tether:
        try:
            tether.stdin.write(bytes(tmp_path))
            tether.stdin.close()
            eventually(lambda: "poll" in Path(f"/proc/{tether.pid}/wchan").read_text())
            events.write_text("populated 0\n")
            assert tether.wait(30) == 0
        finally:
            tether.kill()


class Node:
    """An agent beneath a cgroup of the test's, and callers in cgroups beside it."""

    def __init__(self, trial, mode):
        self.trial, self.machine = trial, trial.machine()
        trial.init("[classes.web]\n[classes.batch]", "--period=0.2", f"--mode={mode}")
        self.start()

    def start(self):
        self.trial.start("n1", self.machine, f"--cgroup={self.machine.path}")

    def homes(self):
        return [name for name in self.machine.root.children() if name.startswith("rackbank-")]

    def command(self, name, *command):
        return [*COMMAND, "exec", f"--cluster={self.trial.folder}", f"--class={name}", *command]

    def run_in(self, path, *command):
        cgroup = self.machine.cgroup(path)
        options = {"capture_output": True, "text": True, "timeout": 60}
        return subprocess.run(command, preexec_fn=lambda: cgroup.add(os.getpid()), **options)

    def start_tethered(self, *prefix):
        """Work of two processes, from a service. Returns them and the service's cgroup."""
        script = self.command("web", "sh", "-c", "sleep 600; :")
        shell = self.machine.start("job.service", [*prefix, *script])
        eventually(lambda: "class-web" in find_cgroup(pid=shell.pid).cpu)
        work = find_cgroup(pid=shell.pid)
        eventually(lambda: len(work.pids()) == 2)
        return work, self.machine.cgroup("job.service")


@pytest.fixture
def node(tmp_path, request):
    with trial_in(tmp_path) as trial:
        yield Node(trial, getattr(request, "param", "banking"))


@pytest.fixture
def unified_node(node):
    if not node.machine.root.unified:
        pytest.skip("on pure v1, `exec` doesn't touch the hierarchy that holds units")
    return node


@pytest.mark.slow
@pytest.mark.cgroups
def test_a_quota_above_the_caller_alone_is_refused_and_one_above_the_agent_too_is_kept(node):
    node.machine.root.set_quota(1.5)
    node.machine.cgroup("limited").set_quota(1.0)
    refused = node.run_in("limited/inner", *node.command("web", "echo", "ran"))
    assert (refused.returncode, refused.stdout) == (1, "")
    assert "100000" in refused.stderr
    assert "/limited;" in refused.stderr
    assert (
        "class-web" in node.run_in("free", *node.command("web", "cat", "/proc/self/cgroup")).stdout
    )


@pytest.mark.slow
@pytest.mark.cgroups
def test_work_is_frozen_and_killed_with_its_unit_across_a_second_exec_and_a_restart(unified_node):
    node = unified_node
    work, unit = node.start_tethered(*node.command("batch"))
    pids = work.pids()
    node.trial.agents["n1"].terminate()
    node.trial.agents["n1"].wait()
    node.start()
    for state in (1, 0):
        write(f"{unit.unified}/cgroup.freeze", state)
        eventually(lambda s=state: f"frozen {s}" in Path(work.unified, "cgroup.events").read_text())
    (tether,) = unit.pids()
    os.kill(tether, signal.SIGKILL)
    eventually(lambda: not (work.exists() or any(map(is_running, pids))))


@pytest.mark.slow
@pytest.mark.cgroups
def test_a_units_signal_reaches_its_work_with_no_agent_and_nothing_is_left(unified_node):
    work, unit = unified_node.start_tethered()
    pids, (tether,) = work.pids(), unit.pids()
    eventually(lambda: "poll" in Path(f"/proc/{tether}/wchan").read_text())
    unified_node.trial.agents["n1"].kill()
    os.kill(tether, signal.SIGTERM)
    eventually(lambda: not (work.exists() or unit.pids() or any(map(is_running, pids))))


@pytest.mark.slow
@pytest.mark.cgroups
def test_work_thaws_with_its_unit_though_the_agent_that_froze_it_has_gone(unified_node):
    work, unit = unified_node.start_tethered()
    events, (tether,) = Path(work.unified, "cgroup.events"), unit.pids()
    eventually(lambda: "poll" in Path(f"/proc/{tether}/wchan").read_text())
    write(f"{unit.unified}/cgroup.freeze", 1)
    eventually(lambda: "frozen 1" in events.read_text())
    unified_node.trial.agents["n1"].terminate()
    unified_node.trial.agents["n1"].wait()
    write(f"{unit.unified}/cgroup.freeze", 0)
    eventually(lambda: "frozen 0" in events.read_text())
    os.kill(tether, signal.SIGTERM)
    eventually(lambda: not (work.exists() or unit.pids()))


@pytest.mark.cgroups
def test_exec_works_after_somebody_has_removed_the_works_cgroup(node):
    (home,) = node.homes()
    assert node.machine.root.child(
        f"{home}/work"
    ).remove()  # As `systemctl stop` of its scope does.
    assert (
        "class-web" in node.run_in("free", *node.command("web", "cat", "/proc/self/cgroup")).stdout
    )
    node.trial.agents["n1"].terminate()
    node.trial.agents["n1"].wait()
    assert not node.homes()


@pytest.mark.slow
@pytest.mark.cgroups
@pytest.mark.parametrize("node", ["observe"], indirect=True)
def test_an_agent_that_observes_has_no_cgroup_until_the_mode_or_work_needs_one(node):
    agent = node.trial.agents["n1"].pid
    assert (node.homes(), find_cgroup(pid=agent)) == ([], find_cgroup())
    for undo in (["mode", "observe"], ["release", f"--state={node.trial.state('n1')}"]):
        node.trial.run("mode", "banking")
        eventually(node.homes)
        node.trial.run(*undo)
        eventually(lambda: not node.homes())
        assert find_cgroup(pid=agent) == find_cgroup()
    assert (
        "class-web" in node.run_in("free", *node.command("web", "cat", "/proc/self/cgroup")).stdout
    )
