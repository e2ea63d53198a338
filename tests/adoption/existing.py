"""Work that was there before rackbank: real processes in cgroups that are made here."""

import contextlib
import os
import secrets
import subprocess
import time
from collections import Counter
from pathlib import Path

from rackbank.agents.cgroups.cgroup import find_cgroup
from rackbank.agents.cgroups.home import HomeCgroup, home_name
from rackbank.agents.cleanup import dismiss_cleanup
from rackbank.agents.dev.loads import SPIN
from rackbank.agents.state_folder import read_record
from rackbank.clients import Cluster
from tests.real import COMMAND, eventually, free_port, rackbank

SLEEP = ("sleep", "3600")


class Machine:
    """One CPU and one tree of cgroups, beneath this process's own, which stand for a node."""

    def __init__(self, cpu):
        self.cpu = cpu
        name = f"trial-{secrets.token_hex(4)}"
        own = find_cgroup()
        self.root = own.child(name)
        self.path = self.root.cpu.removeprefix(find_cgroup(path="/").cpu)
        self.root.create()
        self._made, self.processes = [self.root], []

    def cgroup(self, path):
        cgroup = self.root
        for name in path.split("/"):
            if not (child := cgroup.child(name)).exists():
                cgroup.enable_subtree_cpu()
                child.create()
                self._made.append(child)
            cgroup = child
        return cgroup

    def start(self, path, command=SPIN, **options):
        """The command is in place before it runs."""
        cgroup = self.cgroup(path)

        def move_in():
            os.sched_setaffinity(0, {self.cpu})
            cgroup.add(os.getpid())
            if uid := options.get("uid"):
                os.setuid(uid)

        self.processes.append(subprocess.Popen(command, preexec_fn=move_in))
        return self.processes[-1]

    def settings(self):
        made = (each for each in self._made[1:] if each.exists())
        return {each.cpu: (each.weight(), each.quota()) for each in made}

    def close(self):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.wait()
        for cgroup in reversed(self._made):
            eventually(cgroup.remove)


class Trial:
    """A cluster whose every node adopts one `Machine`."""

    def __init__(self, folder, cleanup):
        self.folder, self._cleanup = Path(folder, "cluster"), cleanup
        self.cluster = Cluster(self.folder)
        self.agents, self._addresses, self._prefix = {}, {}, []

    def set_users(self, users):
        """Gives later agents their own /etc/passwd. `users` maps uids to a name and a group."""
        passwd, group = self.folder.parent / "passwd", self.folder.parent / "group"
        users = {0: ("root", "root"), **users}
        gids = {lab: uid for uid, (_, lab) in reversed(users.items())}
        passwd.write_text("".join(f"{n}:x:{u}:{gids[g]}::/:\n" for u, (n, g) in users.items()))
        group.write_text("".join(f"{lab}:x:{gid}:\n" for lab, gid in gids.items()))
        script = 'mount --bind "$0" /etc/passwd && mount --bind "$1" /etc/group; shift; exec "$@"'
        self._prefix = ["unshare", "--mount", "sh", "-c", script, passwd, group]

    def machine(self, index=0):
        cpus = sorted(os.sched_getaffinity(0))
        return self._cleanup.enter_context(contextlib.closing(Machine(cpus[index % len(cpus)])))

    def init(self, policy, *flags):
        (file := self.folder.parent / "first.toml").write_text(policy)
        return rackbank("init", "--cluster", self.folder, "--policy", file, *flags)

    def state(self, name):
        return self.folder.parent / name

    def start(self, name, machine, *flags):
        address = self._addresses.setdefault(name, f"127.0.0.1:{free_port()}")
        command = [*self._prefix, *COMMAND, "agent", f"--cluster={self.folder}"]
        command += [f"--state={self.state(name)}"]
        command += [f"--name={name}", f"--address={address}", f"--pin={machine.cpu}", *flags]
        command += [f"--join={each}" for each in self._addresses.values()]
        agent = self.agents[name] = subprocess.Popen([*command, f"--adopt-under={machine.path}"])
        self._cleanup.callback(self._remove_home, name)
        self._cleanup.callback(agent.wait)
        self._cleanup.callback(agent.terminate)
        eventually(lambda: self.member(name).get("pid") == agent.pid)

    def _remove_home(self, name):
        """One that was killed has left it."""
        dismiss_cleanup(self.state(name))
        record = read_record(self.state(name))
        if record and (home := HomeCgroup.find(home_name(record.cluster_id, name), record.work)):
            home.destroy()

    def member(self, name):
        return next((m for m in self.cluster.status()["members"] if m["name"] == name), {})

    def run(self, *arguments, **options):
        return rackbank(*arguments, "--cluster", self.folder, **options)


@contextlib.contextmanager
def trial_in(folder):
    with contextlib.ExitStack() as cleanup:
        yield Trial(folder, cleanup)


def used(cgroups, seconds):
    """The CPUs that each class's cgroups use, by the kernel's count."""

    def counts():
        return Counter({name: sum(c.usage_s() for c in each) for name, each in cgroups.items()})

    before = counts()
    time.sleep(seconds)
    return {name: (after - before[name]) / seconds for name, after in counts().items()}


def parts(cgroups, seconds):
    cpus = used(cgroups, seconds)
    return {name: each / sum(cpus.values()) for name, each in cpus.items()}
