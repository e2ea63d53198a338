"""One of the two guests, as its administrator and users see it. n1 calls n2's by a proxy."""

import contextlib
import pwd
import socket
import subprocess
import tarfile
import time
from io import BytesIO
from multiprocessing.managers import BaseManager
from pathlib import Path

from tests.guest.installing import install_agent
from tests.guest.settings import assert_as_before, cpu_settings
from tests.guest.system import CGROUPS, eventually, rackbank, run

ADDRESSES = {"n1": "10.0.0.1", "n2": "10.0.0.2"}
PROXY_ADDRESS = ADDRESSES["n2"], 5000


class Server:
    def __init__(self):
        name = socket.gethostname()
        run("modprobe", "virtio_net")
        run("busybox", "ip", "address", "add", f"{ADDRESSES[name]}/24", "dev", "eth0")
        run("busybox", "ip", "link", "set", "eth0", "up")
        with Path("/etc/hosts").open("a") as hosts:
            hosts.writelines(f"{address} {node}\n" for node, address in ADDRESSES.items())
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", "key")
        run("install", "-m644", "key.pub", "/etc/ssh/everyone")
        Path("/etc/ssh/sshd_config.d/keys.conf").write_text(
            "AuthorizedKeysFile /etc/ssh/everyone\n"
        )
        run("systemctl", "start", "ssh.service")
        self._logins, self._before = [], cpu_settings()

    def install(self, cluster_archive):
        if not Path("cluster").exists():
            with tarfile.open(fileobj=BytesIO(cluster_archive)) as archive:
                archive.extractall()
        install_agent()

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


class _Link(BaseManager):
    """Carries method calls over the cable."""


def serve():
    server = Server()
    _Link.register("server", lambda: server)
    _Link(PROXY_ADDRESS, b"rig").get_server().serve_forever()


def connect():
    def has_connected():
        with contextlib.suppress(OSError):
            link.connect()
            return True
        return False

    _Link.register("server")
    link = _Link(PROXY_ADDRESS, b"rig")
    eventually(has_connected, seconds=300)
    return link.server()
