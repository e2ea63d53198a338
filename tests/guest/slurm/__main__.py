"""Shares among the jobs of a real Slurm, by the policies of docs/slurm.md. `run` starts this."""

import contextlib
import os
import re
import sys
import tempfile
from pathlib import Path

from tests.guest.installing import AGENT, OPERATOR, doctor, init, install_agent
from tests.guest.measuring import has_shares, settles_at
from tests.guest.settings import assert_as_before, cpu_settings
from tests.guest.system import CGROUPS, CHECKOUT, as_json, eventually, rackbank, run, step

SLURM_CONF = """
ClusterName=rig
SlurmctldHost=guest(127.0.0.1)
SlurmUser=root
StateSaveLocation=/var/spool/slurmctld
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd.pid
MessageTimeout=60
MpiDefault=none
ProctrackType=proctrack/cgroup
TaskPlugin=task/cgroup
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SlurmdParameters=config_overrides
ReturnToService=2
NodeName=guest NodeAddr=127.0.0.1 Sockets=1 CoresPerSocket=2
PartitionName=shared Nodes=guest OverSubscribe=FORCE:4 Default=YES
PartitionName=alone Nodes=guest OverSubscribe=NO
"""
FORGERY = "SLURM_JOB_ACCOUNT=forged SLURM_JOB_USER=root SLURM_JOB_UID=0"
BY_USER, BY_ACCOUNT = re.findall(
    r"```toml\n(.*?)```", (CHECKOUT / "docs/slurm.md").read_text(), re.S
)


def start_slurm():
    flags = (
        "--skip-old-files",
        "--keep-directory-symlink",
        "--exclude=./usr/share",
        "--exclude=./dev",
    )
    run("tar", "-C", "/", *flags, "-xf", "/share/files/slurm.tar", seconds=600)
    # What the packages' scripts would have done.
    for program in Path("/usr/sbin").glob("slurm*-wlm"):
        Path(str(program).removesuffix("-wlm")).symlink_to(program)
    run("ldconfig")
    run("useradd", "--system", "munge")
    folders = "/etc/munge", "/var/lib/munge", "/var/log/munge"
    run("install", "-d", "-o", "munge", "-m", "711", *folders)
    run("mkdir", "-p", "/var/spool/slurmctld", "/var/spool/slurmd")
    run("setpriv", "--reuid=munge", "/usr/sbin/mungekey")
    Path("/etc/slurm/slurm.conf").write_text(SLURM_CONF)
    Path("/etc/slurm/cgroup.conf").write_text("CgroupPlugin=cgroup/v2\nConstrainCores=yes\n")
    run("busybox", "ip", "address", "add", "127.0.0.2/8", "dev", "lo")  # For AI_ADDRCONFIG.
    run("systemctl", "daemon-reload")
    for unit in ("munge", "slurmctld", "slurmd"):
        run("systemctl", "start", unit)
    eventually(lambda: "idle" in run("sinfo", expect=None).stdout, 300)


def submit(user, account, count, partition="shared"):
    """An array of busy jobs, each with one core, that lie about themselves."""
    spin = f"exec env {FORGERY} sh -c 'while :; do :; done'"
    flags = f"--account={account}", f"--partition={partition}", f"--array=1-{count}", "--chdir=/"
    as_user = "setpriv", f"--reuid={user}", f"--regid={user}", "--init-groups"
    before = len(jobs("{user}"))
    run(*as_user, "sbatch", *flags, "--output=/dev/null", f"--wrap={spin}")
    eventually(lambda: len(jobs("{user}")) == before + count, 300)


def jobs(template):
    """The running jobs' cgroups, each with the class that the template should give it."""
    listed = run("squeue", "--noheader", "--states=running", "--format=%A %u %a").stdout
    return [
        (template.format(user=user, account=account), cgroup)
        for number, user, account in map(str.split, listed.splitlines())
        for cgroup in CGROUPS.glob(f"system.slice/*slurmstepd.scope/job_{number}")
    ]


def apply(policy):
    Path("policy.toml").write_text(policy)
    rackbank("policy", "apply", "policy.toml", OPERATOR)


def is_planned(work):
    plan = {Path(u["cgroup"]).name: u["class"] for u in as_json("adopt", "plan")["units"]}
    return {name: each for name, each in plan.items() if each} == {c.name: n for n, c in work}


def billed(by):
    return {row["name"]: row["cpu_hours"] for row in as_json("usage", f"--by={by}")["rows"]}


def check(cleanup):
    step("installing an agent, which observes")
    Path("policy.toml").write_text(BY_USER)
    init(cleanup, "--policy=policy.toml")
    install_agent()
    step("starting Slurm")
    start_slurm()
    for user in ("ana", "bo"):
        run("useradd", "--user-group", user)
    submit("ana", "genes", 4)
    submit("ana", "stars", 2)
    submit("bo", "genes", 2)
    by_user, by_account = jobs("{user}"), jobs("{account}/{user}")
    print("   ", [(n, (c / "cpuset.cpus.effective").read_text().strip()) for n, c in by_account])
    before = cpu_settings()
    step("with no weights set, six jobs beat two")
    assert has_shares(by_user, {"ana": 0.75, "bo": 0.25}, tolerance=0.1)

    step("by user")
    eventually(lambda: is_planned(by_user))
    rackbank("mode", "banking", OPERATOR)
    settles_at(by_user, {"ana": 0.5, "bo": 0.5})

    step("by account")
    apply(BY_ACCOUNT)
    eventually(lambda: is_planned(by_account))
    expected = {"genes/ana": 0.25, "genes/bo": 0.25, "stars/ana": 0.5}
    settles_at(by_account, expected)
    assert doctor()["slurm"]["result"] == "ok"
    assert "nothing to decide" not in rackbank("explain", "genes/bo").stdout

    step("with the controller down")
    run("systemctl", "stop", "slurmctld")
    settles_at(by_account, expected)
    run("systemctl", "start", "slurmctld")

    step("release")
    rackbank("release")
    assert_as_before(before)
    rackbank("release", "--undo")

    step("jobs with cores to themselves")
    run("scancel", "--partition=shared")
    eventually(lambda: not run("squeue", "--noheader").stdout, 300)
    submit("ana", "maps", 1, "alone")
    submit("bo", "maps", 1, "alone")
    eventually(lambda: is_planned(jobs("{account}/{user}")))
    assert any("nothing to decide" in each for each in as_json("adopt", "plan")["warnings"])
    assert "nothing to decide" in doctor()["slurm"]["text"]
    eventually(lambda: "nothing to decide" in rackbank("explain", "maps/bo").stdout)

    step("bills")
    eventually(lambda: billed("account").get("maps"), 180)
    print("   ", accounts := billed("account"), users := billed("user"))
    assert accounts.keys() >= {"genes", "stars", "maps"}
    assert "forged" not in accounts
    assert users.keys() >= {"ana", "bo"}


if not Path("/share/start").exists():
    sys.exit("this check changes the whole system; start it with tests/guest/slurm/run")
os.chdir(tempfile.mkdtemp())
os.environ["RACKBANK_CLUSTER"] = "cluster"
with contextlib.ExitStack() as stack:
    try:
        check(stack)
    except Exception:
        for each in ("munge", "slurmctld", "slurmd", AGENT):
            print(run("journalctl", "--lines=20", "--output=cat", f"--unit={each}").stdout)
        raise
print("ok")
