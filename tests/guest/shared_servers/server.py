"""One of the two guests, as its administrator and users see it. n1 calls n2's by a proxy."""

import pwd
import subprocess
import time
from pathlib import Path

from tests.guest.cable import plug_in
from tests.guest.installing import install_agent
from tests.guest.settings import assert_as_before, cpu_settings
from tests.guest.system import CGROUPS, eventually, rackbank, run

ADDRESSES = {"n1": "10.0.0.1", "n2": "10.0.0.2"}


class Server:
    def __init__(self):
        plug_in(ADDRESSES)
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", "key")
        run("install", "-m644", "key.pub", "/etc/ssh/everyone")
        Path("/etc/ssh/sshd_config.d/keys.conf").write_text(
            "AuthorizedKeysFile /etc/ssh/everyone\n"
        )
        run("systemctl", "start", "ssh.service")
        self._logins, self._before = [], cpu_settings()

    def install(self, cluster_archive):
        install_agent(cluster_archive)

    def add_user(self, name, uid, lab):
        run("groupadd", "--force", lab)
        run(
            "useradd", "--badname", "--password=*", "--home=/", f"--uid={uid}", f"--gid={lab}", name
        )

    def log_in(self, user, script):
        """Runs a script on a terminal, through sshd and PAM. Returns the login's number."""
        options = ["-tt", "-i", "key", "-oStrictHostKeyChecking=no", "-oLogLevel=error"]
        command = ["ssh", *options, "-l", user, "127.0.0.1", f"echo ready; {script}"]
        with Path(f"login-{len(self._logins)}").open("wb") as terminal:
            self._logins.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=terminal))
        number = len(self._logins) - 1
        eventually(lambda: "ready" in self.terminal(number), seconds=300)
        return number

    def terminal(self, login):
        return Path(f"login-{login}").read_text()

    def type_line(self, login):
        self._logins[login].stdin.write(b"\n")
        self._logins[login].stdin.flush()

    def open_logins(self):
        return {number for number, each in enumerate(self._logins) if each.poll() is None}

    def slice_file(self, user, name):
        uid = pwd.getpwnam(user).pw_uid
        file = CGROUPS / f"user.slice/user-{uid}.slice" / name
        return file.read_text().strip() if file.exists() else None

    def cpu_seconds(self, users):
        """The time, and what each user has used by the kernel's count."""
        stats = {user: self.slice_file(user, "cpu.stat") or "usage_usec 0" for user in users}
        return time.monotonic(), {user: int(each.split()[1]) / 1e6 for user, each in stats.items()}

    def uninstall(self):
        rackbank("uninstall")
        assert_as_before(self._before)
        limits = {file.read_text().strip() for file in CGROUPS.glob("user.slice/**/memory.max")}
        assert limits == {"max"}, limits

    def agent_log(self):
        return run("journalctl", "--lines=25", "--output=cat", "--unit=rackbank-agent").stdout
