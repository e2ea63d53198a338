"""What rackbank must leave alone: callers' limits, an observed machine, and others' changes."""

import subprocess
from pathlib import Path

from tests.guest.existing_work import LOGIN_USER, cgroup_of_unit, ssh_command, start_service
from tests.guest.installing import AGENT, OPERATOR, init, install_agent
from tests.guest.settings import assert_as_before, cpu_settings
from tests.guest.system import (
    CGROUPS,
    RACKBANK,
    USER,
    as_json,
    cgroup_of,
    eventually,
    rackbank,
    run,
    start_unit,
    step,
    unit_property,
    write_file,
)

EXEC = [*RACKBANK, "exec", "--class=web", "--"]
LIMITS = {
    "MemoryMax=150M": "memory.max",
    "TasksMax=50": "pids.max",
    "CPUQuota=90%": "cpu.max",
    "DevicePolicy=closed": "the filter of devices",
    "IPAddressDeny=any": "the filter of devices",
}
UNITS = "one.service", "two.service"
ADOPTING = "".join(f'[classes.{u[:3]}]\nmatch.units = ["{u}"]\n' for u in UNITS)


def controllers():
    """Those that are passed down anywhere, beyond the two that systemd turns on by default."""
    files = CGROUPS.glob("**/cgroup.subtree_control")
    found = {file: set(file.read_text().split()) - {"memory", "pids"} for file in files}
    return {file: names for file, names in found.items() if names}


def scopes():
    return list(CGROUPS.glob("system.slice/rackbank-*.scope"))


def tethered_work(count):
    def found():
        cgroups = [cgroup for home in scopes() for cgroup in home.glob("work/*/exec-*")]
        return [each for each in cgroups if len((each / "cgroup.procs").read_text().split()) == 2]

    return eventually(lambda: len(cgroups := found()) == count and cgroups)


def check_exec_keeps_limits(cleanup):
    init(cleanup, "--mode=banking")
    install_agent()
    eventually(scopes)
    for setting, named in LIMITS.items():
        step(f"refused under {setting}")
        unit = ["systemd-run", "--pipe", "--collect", f"--uid={USER}", f"--property={setting}"]
        refused = run(*unit, *EXEC, "echo", "ran", expect=1)
        assert named in refused.stderr, refused.stderr
        assert not refused.stdout

    step("a service's children are frozen and stopped with it")
    start_unit(cleanup, "job.service", [], [*EXEC, "sh", "-c", "sleep 600; :"])
    (work,) = tethered_work(1)
    for command, state in (("freeze", 1), ("thaw", 0)):
        run("systemctl", command, "job.service")
        eventually(lambda s=state: f"frozen {s}" in (work / "cgroup.events").read_text())
    run("systemctl", "stop", "job.service")
    assert not work.exists()

    step("two commands from a login share its TasksMax, and end with it")
    command = " ".join([*EXEC, "sh -c 'trap \"\" HUP; sleep 600; :'"])
    client = subprocess.Popen([*ssh_command(cleanup), f"{command} & {command}"])
    cleanup.callback(client.wait)
    cleanup.callback(client.kill)
    work = tethered_work(2)
    session = cgroup_of(work[0].name.split("-")[1])
    limit = int((session.parent / "pids.max").read_text())
    eventually(lambda: limit - 50 < sum(int((w / "pids.max").read_text()) for w in work) < limit)
    run("loginctl", "terminate-user", LOGIN_USER)
    eventually(lambda: not any(each.exists() for each in [*work, session]))


def check_observing_changes_nothing(cleanup):
    for unit in UNITS:
        start_service(cleanup, unit, spin="while sleep 1.5; do :; done")
    before = controllers(), cpu_settings()

    def assert_untouched():
        eventually(lambda: not scopes() and controllers() == before[0])
        assert_as_before(before[1])
        assert unit_property("rackbank.slice", "CPUWeight") == "[not set]"

    def enforce(*command):
        rackbank(*command)
        eventually(lambda: unit_property("rackbank.slice", "CPUWeight") == "10000")
        eventually(lambda: unit_property(UNITS[0], "CPUWeight") != "[not set]")
        assert not any({"cpuset", "io"} & names for names in controllers().values())

    step("a new cluster measures")
    Path("policy.toml").write_text(ADOPTING)
    init(cleanup, "--policy=policy.toml")
    install_agent()
    eventually(lambda: sum(bool(each["usage"]) for each in as_json("shares")["classes"]) == 2)
    assert_untouched()
    for do, undo in (
        (["mode", "banking", OPERATOR], ["mode", "observe", OPERATOR]),
        (["mode", "banking", OPERATOR], ["release"]),
        (["release", "--undo"], ["uninstall"]),
    ):
        step(f"after {' '.join(undo[:2])}")
        enforce(*do)
        rackbank(*undo)
        assert_untouched()


def check_later_changes_are_kept(cleanup):
    names = "runtime", "lasting", "file", "direct"
    units = {name: f"{name}.service" for name in names}
    for unit in units.values():
        start_service(cleanup, unit, "CPUWeight=250", spin="exec sleep infinity")
        cleanup.callback(run, "systemctl", "revert", unit)
    Path("policy.toml").write_text(f"[classes.web]\nmatch.units = {list(names)}\n[classes.default]")
    init(cleanup, "--policy=policy.toml", "--mode=banking")
    install_agent()

    def is_steered(*values):
        drop_ins = Path("/run/systemd/system.control").glob("*.service.d/50-CPUWeight.conf")
        weights = {(cgroup_of_unit(unit) / "cpu.weight").read_text() for unit in units.values()}
        has_drop_ins = {f"{unit}.d" for unit in units.values()} <= {d.parent.name for d in drop_ins}
        return has_drop_ins and not weights & {f"{value}\n" for value in values}

    def change(weight):
        run("systemctl", "set-property", "--runtime", units["runtime"], f"CPUWeight={weight}")
        run("systemctl", "set-property", units["lasting"], f"CPUWeight={weight}")
        drop_in = f"/etc/systemd/system/{units['file']}.d/10-own.conf"
        write_file(cleanup, drop_in, f"[Service]\nCPUWeight={weight}\n")
        run("systemctl", "daemon-reload")
        (cgroup_of_unit(units["direct"]) / "cpu.weight").write_text(str(weight))

    def assert_released_with(weight):
        rackbank("release")
        files = {n: (cgroup_of_unit(u) / "cpu.weight").read_text() for n, u in units.items()}
        assert files == dict.fromkeys(names, f"{weight}\n"), files
        run("systemctl", "daemon-reload")
        lasting = [unit_property(unit, "CPUWeight") for unit in units.values()]
        assert lasting == [str(weight)] * 3 + ["250"], lasting

    step("while the agent steers")
    eventually(is_steered)
    change(4321)
    eventually(lambda: is_steered(4321))
    assert_released_with(4321)

    step("while no agent runs")
    rackbank("release", "--undo")
    eventually(is_steered)
    run("systemctl", "stop", AGENT)
    change(1234)
    assert_released_with(1234)
