"""A process in a container is not the host's user of the same id."""

import contextlib
import shutil
import subprocess
import sys

import pytest

from rackbank.agents.adoption.scanner import CgroupScanner
from rackbank.agents.cgroups.cgroup import read
from rackbank.agents.cgroups.home import kill_all
from rackbank.policy.file import parse_policy
from rackbank.policy.matching import CgroupMatcher, is_container
from tests.adoption.existing import Machine
from tests.real import eventually

ID = "0123456789abcdef" * 4
POLICY = parse_policy(
    'classes.ana = { share = 1, match.users = ["54321"] }\n'
    'classes.admin = { share = 1, match.users = ["root"] }',
    "the policy",
)
AS_ANA = ["setpriv", "--reuid=54321", "sleep", "3600"]
OWN_PIDS = ["unshare", "--pid", "--fork", "--kill-child"]


@pytest.mark.parametrize(
    "path",
    [
        *(f"/system.slice/{runtime}-{ID}.scope" for runtime in ("docker", "nerdctl", "crio")),
        *(f"/docker/{ID}", f"/machine.slice/libpod-{ID}.scope", f"/libpod_parent/libpod-{ID}"),
        *("/machine.slice/systemd-nspawn@a.service", "/lxc.payload.a", "/lxc/101"),
    ],
)
def test_runtimes_names_are_known(path):
    assert is_container(path)
    assert not is_container(path.rpartition("/")[0])


def uids_without_ptrace(cgroup):
    code = "from rackbank.agents.adoption.owners import Cgroup, uids_in"
    command = ["setpriv", "--bounding-set=-sys_ptrace", sys.executable, "-c"]
    command.append(f"{code}; print(uids_in({cgroup!r}))")
    return subprocess.check_output(command, text=True).strip()


@pytest.mark.cgroups
def test_whose_each_kind_of_work_is(tmp_path):
    if subprocess.run([*OWN_PIDS, "--mount", "true"], check=False).returncode:
        pytest.skip("namespaces can't be made here")
    # The same files, under another root.
    script = 'for d in /usr /bin /lib /lib64 /proc; do mkdir "$0$d"; mount --rbind $d "$0$d"; done'
    script = f'mount -t tmpfs none "$0"; {script}; exec {shutil.which("chroot")} "$0" "$@"'
    own_root = ["unshare", "--mount", "sh", "-c", script, tmp_path]
    work = {
        "plain.service": (AS_ANA, "ana"),
        "private-tmp.service": (["unshare", "--mount", "--net", "--ipc", "--uts", *AS_ANA], "ana"),
        "private-pids.service": ([*OWN_PIDS, *AS_ANA], "ana"),
        "root-directory.service": ([*own_root, *AS_ANA], "ana"),
        "user-54321.slice/libpod-1.scope": ([*OWN_PIDS, "sleep", "3600"], "ana"),
        f"docker-{ID}.scope": (AS_ANA, None),
        "docker-1.scope": (["sleep", "3600"], None),
        "lxc.payload.a/user.slice/user-54321.slice": (AS_ANA, None),
        # In these, only the runtime's own process is the host's.
        "machine-a.scope": ([*OWN_PIDS, *AS_ANA], "admin"),
        "split.service": ([*OWN_PIDS, *own_root, *AS_ANA], "admin"),
        "guest/user.slice/user-54321.slice": ([*OWN_PIDS, *AS_ANA], "admin"),
        "host-pids.scope": ([*own_root, *AS_ANA], None),
    }
    with contextlib.closing(Machine(0)) as machine:
        for path, (command, _) in work.items():
            machine.start(path, command)

        def classes():
            tree, _ = CgroupScanner.of_this_machine(machine.path).scan(with_owners=True)
            units = CgroupMatcher(POLICY).assign(tree).units
            return {
                path: unit.service_class
                for path in work
                for unit in units
                if f"{machine.path}/{path}".startswith(unit.path)
            }

        def is_asleep(path):
            names = (f"/proc/{pid}/comm" for pid in machine.cgroup(path).pids())
            return any(read(name) == "sleep\n" for name in names)

        try:
            eventually(lambda: all(map(is_asleep, work)))
            assert classes() == {path: expected for path, (_, expected) in work.items()}
            # The shipped unit may not trace other processes, so it can't follow /proc/PID/root.
            for path, uids in {"plain.service": "{54321}", "split.service": "{0}"}.items():
                assert uids_without_ptrace(machine.cgroup(path)) == uids
        finally:
            for path in work:  # Changing user clears the signal that --kill-child relies on.
                kill_all(machine.cgroup(path))
