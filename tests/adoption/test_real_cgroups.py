"""Real agents adopt real processes. systemd's part is tried in the guest."""

import contextlib
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from benchmarks import workloads
from rackbank.agents.adoption.nested_quotas import write_quotas
from rackbank.agents.adoption.scanner import CgroupScanner
from rackbank.agents.adoption.settings import OriginalSettings, SettingsWriter
from rackbank.agents.adoption.systemd import Systemd
from rackbank.agents.cleanup import dismiss_cleanup
from rackbank.agents.dev.loads import SPIN
from rackbank.banking.bandwidth import Bandwidth
from tests.adoption.existing import SLEEP, parts, trial_in, used
from tests.real import COMMAND, eventually, rackbank

pytestmark = [pytest.mark.slow, pytest.mark.cgroups]

NOBODYS_UID = 61234
POLICY = f"""
[classes.web]
share = 60
match = {{ units = ["web@*"] }}

[classes.batch]
share = 30
match = {{ units = ["docker-*.scope"], slices = ["machine"] }}

[classes.research]
share = 10
match = {{ users = [{NOBODYS_UID}] }}
"""
SHARES = {"web": 0.6, "batch": 0.3, "research": 0.1}
PATHS = {
    "web": ["system.slice/web@1.service", "system.slice/web@2.service"],
    "batch": ["system.slice/docker-1.scope", "machine.slice/vm.scope"],
    "research": [f"user.slice/user-{NOBODYS_UID}.slice/session-1.scope"],
}


@pytest.fixture
def trial(tmp_path):
    with trial_in(tmp_path) as trial:
        yield trial


@pytest.fixture
def machine(trial):
    machine = trial.machine()
    for path in (each for paths in PATHS.values() for each in paths):
        machine.start(path)
    machine.start("system.slice/ssh.service", SLEEP)
    machine.cgroup("system.slice/docker-1.scope").set_weight(300)
    machine.cgroup("system.slice/web@1.service").set_quota(0.9, 50_000)
    return machine


def cgroups(machine):
    return {name: [machine.cgroup(path) for path in paths] for name, paths in PATHS.items()}


def comes_to(classes, expected):
    def holds():
        print(found := parts(classes, 2))
        return found == pytest.approx(expected, abs=0.02)

    eventually(holds)


def test_a_rollout_from_observing_to_uninstalling(trial, machine):
    before, state = machine.settings(), f"--state={trial.state('n1')}"
    assert "rackbank mode banking" in trial.init(POLICY, "--period=0.25").stderr
    trial.start("n1", machine)
    eventually(lambda: all(each["usage"] for each in trial.cluster.shares()["classes"]))
    assert (trial.cluster.mode(), machine.settings()) == ("observe", before)

    trial.run("mode", "banking")
    comes_to(cgroups(machine), SHARES)
    sshd = machine.cgroup("system.slice/ssh.service")
    assert sshd.weight() == sshd.default_weight

    trial.run("policy", "set", "web", "--max", "0.2")
    eventually(lambda: 0.1 < used(cgroups(machine), 2)["web"] < 0.22)
    trial.run("release", state)
    assert machine.settings() == before
    eventually(lambda: trial.member("n1")["released"])
    trial.agents["n1"].kill()
    trial.agents["n1"].wait()
    trial.start("n1", machine)
    eventually(lambda: trial.member("n1")["released"])
    assert machine.settings() == before

    trial.run("policy", "set", "web", "--max", "none")
    trial.run("release", "--undo", state)
    comes_to(cgroups(machine), SHARES)
    trial.run("mode", "observe", "--nodes", "n1")
    eventually(lambda: machine.settings() == before)
    trial.run("mode", "static")
    eventually(lambda: machine.settings() != before)

    trial.run("uninstall", state)
    assert trial.agents["n1"].wait(10) == 0
    assert machine.settings() == before
    assert machine.cgroup("system.slice/web@1.service").quota_period_usec() == 50_000
    assert all(process.poll() is None for process in machine.processes)


def test_what_a_killed_agent_wrote_is_put_back_with_no_cluster_folder(trial, machine):
    before, state = machine.settings(), f"--state={trial.state('n1')}"
    trial.init(POLICY + "max = 0.02", "--period=0.25", "--mode=banking")
    for _ in range(2):  # The second start must not take the first one's weights for originals.
        trial.start("n1", machine)
        eventually(lambda: used(cgroups(machine), 1)["research"] < 0.03)
        assert "still runs" in trial.run("release", "--plain", state, expect=1).stderr
        trial.agents["n1"].kill()
        trial.agents["n1"].wait()

    dismiss_cleanup(trial.state("n1"))  # With no cluster folder, it would restore the originals.
    trial.run("release", "--plain", state)
    comes_to(cgroups(machine), SHARES)
    shutil.rmtree(trial.folder)
    assert json.loads(trial.run("release", state, "--json").stdout)["restored"]
    assert machine.settings() == before


@pytest.mark.parametrize("by_exec", [False, True])
def test_plain_weights_claim_nothing_for_work_that_has_ended(trial, machine, by_exec):
    ended = '[classes.ended]\nshare = 100\nmatch.units = ["ended"]'
    trial.init(POLICY + ended, "--period=0.25", "--mode=banking")
    trial.start("n1", machine, f"--cgroup={machine.path}/system.slice")
    if by_exec:
        rackbank("exec", f"--cluster={trial.folder}", "--class=ended", "--", "true")
    else:
        machine.cgroup("system.slice/ended.service")
    trial.agents["n1"].kill()
    trial.agents["n1"].wait()
    dismiss_cleanup(trial.state("n1"))  # So nothing changes the weights again.
    trial.run("release", "--plain", f"--state={trial.state('n1')}")
    comes_to(cgroups(machine), SHARES)


@pytest.mark.parametrize(
    ("command", "weight"),
    [(SPIN, 2), (workloads.command("naps", 0.1, 0.4), 10_000)],
    ids=["starved", "in bursts"],
)
def test_plain_weights_claim_little_for_unmanaged_work(trial, machine, command, weight):
    trial.init(POLICY, "--period=0.25", "--mode=banking")
    trial.start("n1", machine)
    trial.agents["n1"].terminate()
    trial.agents["n1"].wait()
    dismiss_cleanup(trial.state("n1"))  # Or it could write the weights again as they are read.
    unmanaged = machine.start("system.slice/logs.service", command)
    machine.cgroup("system.slice/logs.service").set_weight(weight)
    trial.run("release", "--plain", f"--state={trial.state('n1')}")
    unmanaged.kill()
    system, vms = (machine.cgroup(f"{name}.slice").weight() for name in ("system", "machine"))
    assert system / vms == pytest.approx((0.6 + 0.3 * 300 / 1324) / (0.3 * 1024 / 1324), rel=0.05)


def test_two_nodes_make_up_for_where_the_work_lies(trial):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two CPUs")
    first, second = trial.machine(0), trial.machine(1)
    classes = {"web": [], "batch": [], "research": []}
    for node, name in [
        (first, "research"),
        *((n, c) for n in (first, second) for c in ("web", "batch")),
    ]:
        node.start(PATHS[name][0])
        classes[name].append(node.cgroup(PATHS[name][0]))
    trial.init(POLICY, "--period=0.25", "--mode=banking")
    trial.start("n1", first)
    trial.start("n2", second)
    comes_to(classes, SHARES)

    plan = trial.cluster.adoption_plan(nodes="*")
    found = {(unit["node"], unit["class"]) for unit in plan["units"]}
    assert found == {("n1", "research"), *((n, c) for n in ("n1", "n2") for c in ("web", "batch"))}
    assert [warning.partition(":")[0] for warning in plan["warnings"]] == [
        "classes.batch.match.slices"
    ]


def test_work_that_comes_later_is_picked_up_whoever_starts_it(trial):
    machine = trial.machine()
    trial.init(POLICY, "--period=0.25", "--mode=banking")
    trial.start("n1", machine, f"--cgroup={machine.path}")
    machine.start("system.slice/backup.service")
    eventually(lambda: "backup.service" in trial.run("shares").stdout)
    machine.processes[0].kill()

    machine.start(web := "system.slice/web@1.service")
    machine.start(owned := "system.slice/own.service", ["sha256sum", "/dev/zero"], uid=NOBODYS_UID)
    enter = [*COMMAND, "exec", f"--cluster={trial.folder}", "--class=batch", "--", *SPIN]
    machine.processes.append(subprocess.Popen(enter))
    (home,) = (name for name in machine.root.children() if name.startswith("rackbank-"))
    batch = machine.root.child(f"{home}/work/class-batch")
    eventually(lambda: batch.exists() and batch.pids())
    comes_to(
        {"web": [machine.cgroup(web)], "batch": [batch], "research": [machine.cgroup(owned)]},
        SHARES,
    )
    machine.processes[-1].kill()
    machine.processes[-1].wait()


def test_a_renamed_class_takes_its_work_along_and_a_removed_one_restores_it(
    trial, machine, tmp_path
):
    before = machine.settings()
    trial.init(POLICY, "--period=0.25", "--mode=banking")
    trial.start("n1", machine)
    (file := tmp_path / "next.toml").write_text(POLICY.replace("classes.web", "classes.shop"))
    trial.cluster.apply(file)
    eventually(lambda: trial.cluster.shares()["classes"][0]["usage"] > 0)
    comes_to(cgroups(machine), SHARES)
    file.write_text("[classes.other]")
    trial.cluster.apply(file)
    eventually(lambda: machine.settings() == before)


def test_the_plan_needs_no_cluster_and_says_what_cannot_be_governed(trial, machine, tmp_path):
    machine.cgroup("system.slice/slurmstepd.scope/job_1")
    machine.cgroup(os.fsdecode(b"system.slice/\xff\x1b[2J.service"))
    text = (
        POLICY
        + """
[classes.default]
[classes.odd]
match.units = ["web@2", "../x", "a\\nb"]
match.cgroups = ["/*/system.slice/slurm*/job_*", "cpu.weight"]
"""
    )
    (file := tmp_path / "plan.toml").write_text(text.replace("\n", " \r\n"), encoding="utf-16")
    done = rackbank("adopt", "plan", file, "--under", machine.path, "--json")
    classes = {unit["name"]: unit["class"] for unit in json.loads(done.stdout)["units"]}
    assert classes == {
        **{"web@1.service": "web", "web@2.service": "odd", "ssh.service": None},
        **{"docker-1.scope": "batch", "machine.slice": "batch", "slurmstepd.scope": "default"},
        **{f"user-{NOBODYS_UID}.slice": "research", "\\xff\\x1b[2J.service": None},
    }
    assert 'web@2.service is matched by "odd" (units "web@2") and by "web"' in done.stderr
    assert (done.stderr.count("finds nothing"), done.stderr.count("lies inside")) == (3, 1)
    table = rackbank("adopt", "plan", file, "--under", machine.path).stdout
    assert "\x1b" not in table
    assert table.split()[:4] == ["CLASS", "CPUS", "CGROUP", "WHY"]


def test_a_file_is_planned_beside_an_agent_that_adopts_nothing(up, tmp_path):
    up("--racks", 1, "--nodes", 1)
    (file := tmp_path / "plan.toml").write_text('[classes.web]\nmatch.units = ["no-such"]\n')
    assert "finds nothing" in rackbank("adopt", "plan", file).stderr
    assert "adopts nothing" in rackbank("adopt", "plan", expect=1).stderr


def test_exec_work_without_a_share_doesnt_starve_the_agent_beside_it(trial):
    machine = trial.machine()
    machine.start("web@1.service")
    trial.init(POLICY + "[classes.spare]\nshare = 0", "--period=0.25", "--mode=banking")
    trial.start("n1", machine, f"--cgroup={machine.path}")
    enter = [*COMMAND, "exec", f"--cluster={trial.folder}", "--class=spare", "--", *SLEEP]
    machine.processes.append(subprocess.Popen(enter))
    (home,) = (machine.root.child(n) for n in machine.root.children() if n.startswith("rackbank-"))
    eventually(lambda: home.weight() != home.default_weight)
    assert home.weight() / machine.cgroup("web@1.service").weight() > 0.01


def test_a_max_holds_among_quotas_that_others_set(trial):
    """v1 refuses a quota below a child's, or above a parent's."""
    machine = trial.machine()
    for name in "ab":
        machine.start(f"docker/{name}")
    machine.cgroup("docker/a").set_quota(0.4)
    before = machine.settings()
    policy = f'[classes.web]\nmax = 0.1\nmatch.cgroups = ["{machine.path}/docker"]'
    trial.init(policy, "--period=0.25", "--mode=banking")
    trial.start("n1", machine)
    eventually(lambda: used({"web": [machine.cgroup("docker")]}, 1)["web"] < 0.12)
    machine.cgroup("docker/c").set_quota(0.5)  # As `docker run --cpus` does.
    trial.run("release", f"--state={trial.state('n1')}")
    assert machine.settings().items() > before.items()


def test_a_class_under_its_max_has_it_whole_before_work_starts(trial):
    machine = trial.machine()
    for name in "ab":
        machine.start(f"web-{name}", SLEEP)
    policy = f'[classes.web]\nmax = 0.5\nmatch.cgroups = ["{machine.path}/web-*"]\n'
    trial.init(policy + "[classes.new]\nmax = 0.25", "--period=0.25", "--mode=banking")
    trial.start("n1", machine, f"--cgroup={machine.path}")
    units = [machine.cgroup(f"web-{name}") for name in "ab"]
    eventually(lambda: {(u.quota(), u.quota_period_usec()) for u in units} == {(0.5, 1_000_000)})
    file = "cpu.max" if machine.root.version == 2 else "cpu.cfs_quota_us"
    show = f"cat {machine.root.cpu}/rackbank-*/work/class-new/{file}"
    enter = [*COMMAND, "exec", f"--cluster={trial.folder}", "--class=new", "--", "sh", "-c", show]
    assert subprocess.check_output(enter).split()[0] == b"250000"


def test_a_quota_rises_as_far_as_its_parents_allows(trial, tmp_path):
    machine = trial.machine()
    unit = machine.cgroup("docker/a")
    machine.cgroup("docker").set_quota(0.3)
    handles = CgroupScanner.of_this_machine(machine.path).scan(with_owners=False)[1]
    writer = SettingsWriter(OriginalSettings(tmp_path), Systemd(), print)
    for cpus in (0.1, 0.5):
        writer.write("quota", {handles[f"{machine.path}/docker/a"]: Bandwidth(cpus)})
    assert unit.quota() == 0.3


def test_greater_quotas_inside_a_unit_dont_keep_it_from_having_one(trial, tmp_path):
    machine = trial.machine()
    cgroups = [machine.cgroup(path) for path in ("a.scope", "a.scope/job", "a.scope/job/step")]
    unit, job, step = cgroups
    if unit.version == 2:
        pytest.skip("only cgroup v1 refuses")
    job.set_quota(0.8)
    step.set_quota(0.4, 50_000)
    before = [(each.quota(), each.quota_period_usec()) for each in cgroups]
    (handle,) = CgroupScanner.of_this_machine(machine.path).scan(with_owners=False)[1].values()
    store, faults = OriginalSettings(tmp_path), []
    writer = SettingsWriter(store, Systemd(), lambda *fault: faults.append(fault))
    for cpus in (0.1, 0.00234, 0.6, 0.3337, 1.5):
        write_quotas(writer, {handle: Bandwidth.of_quota(cpus)})
        wanted = [cpus, min(cpus, 0.8), min(cpus, 0.4)]
        assert [each.quota() for each in cgroups] == pytest.approx(wanted, rel=0.002)
    write_quotas(writer, {handle: Bandwidth.of_ceiling(0.2)})
    writer.restore(list(store.originals.values()))
    assert [(each.quota(), each.quota_period_usec()) for each in cgroups] == before
    assert not faults


def test_a_quota_written_for_the_original_period_keeps_its_meaning(trial, tmp_path):
    machine = trial.machine()
    if (unit := machine.cgroup("jobs")).version == 2:
        pytest.skip("only cgroup v1 has a file for the period")
    (handle,) = CgroupScanner.of_this_machine(machine.path).scan(with_owners=False)[1].values()
    writer = SettingsWriter(store := OriginalSettings(tmp_path), Systemd(), print)
    writer.write("quota", {handle: Bandwidth.of_ceiling(0.7)})
    Path(unit.cpu, "cpu.cfs_quota_us").write_text("50000")
    writer.restore(list(store.originals.values()))
    assert (unit.quota(), unit.quota_period_usec()) == (0.5, 100_000)


def test_a_cgroup_that_was_made_idle_meanwhile_doesnt_fail_a_release(trial, tmp_path):
    machine = trial.machine()
    if not (idle := Path(machine.cgroup("jobs").cpu, "cpu.idle")).exists():
        pytest.skip("needs cpu.idle")
    (handle,) = CgroupScanner.of_this_machine(machine.path).scan(with_owners=False)[1].values()
    SettingsWriter(OriginalSettings(tmp_path), Systemd(), print).write("weight", {handle: 7})
    idle.write_text("1")
    assert json.loads(trial.run("release", f"--state={tmp_path}", "--json").stdout)["released"]


def test_plain_weights_are_not_taken_from_another_clusters_folder(trial, tmp_path):
    trial.init(POLICY, "--period=0.25")
    trial.start("n1", trial.machine())
    trial.run("mode", "static")
    trial.agents["n1"].terminate()
    trial.agents["n1"].wait()
    stored = sorted(trial.state("n1").glob("documents/*"))
    rackbank("init", "--cluster", other := tmp_path / "other")
    done = rackbank(
        "release", "--plain", "--cluster", other, "--state", trial.state("n1"), expect=2
    )
    assert "another cluster" in done.stderr
    assert sorted(trial.state("n1").glob("documents/*")) == stored


def test_damaged_originals_are_written_again_or_reported_lost(trial):
    machine = trial.machine()
    for name in ("web", "batch"):
        machine.start(PATHS[name][0], SLEEP)
    before, state = machine.settings(), trial.state("n1")
    trial.init(POLICY, "--period=0.1", "--mode=banking")
    trial.start("n1", machine)
    saved = state / "originals.json"

    def originals():
        """Without `written`, which changes with each weight that the agent writes."""
        with contextlib.suppress(FileNotFoundError, json.JSONDecodeError):
            return [each | {"written": None} for each in json.loads(saved.read_text())["originals"]]
        return []

    eventually(lambda: machine.settings() != before)
    first = originals()
    assert first
    for damage in (saved.unlink, lambda: saved.write_text("{")):
        damage()
        eventually(lambda: (found := originals()) and all(each in found for each in first))
    trial.agents["n1"].kill()
    trial.agents["n1"].wait()
    dismiss_cleanup(state)  # Or it could find the damage before the next agent does.
    saved.write_text("{")
    trial.start("n1", machine)
    assert "originals were lost" in trial.run("release", f"--state={state}", expect=1).stderr
