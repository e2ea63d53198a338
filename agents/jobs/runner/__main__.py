"""The spawner: for each line of terms and socket on its input, it forks a child.

That is a runner, a VM's launcher, or a proxy for an archive or for a VM's files.
"""

import contextlib
import gc
import importlib
import json
import os
import resource
import signal
import socket
from typing import Any, NoReturn

from rackbank.agents.jobs.runner.family import adopt_orphans
from rackbank.agents.jobs.runner.serving import Runner


def main() -> None:
    channel = socket.socket(fileno=0)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    gc.freeze()  # So that runners share these pages.
    with contextlib.suppress(ConnectionError):
        while True:
            line, descriptors, _, _ = socket.recv_fds(channel, 1 << 20, 1)
            while line and not line.endswith(b"\n") and (more := channel.recv(1 << 20)):
                line += more
            if not descriptors:
                return
            with socket.socket(fileno=descriptors[0]) as given:
                terms = json.loads(line)
                _import_for(terms)
                try:
                    if (pid := os.fork()) == 0:
                        channel.detach()
                        _become_child(terms, given)
                    channel.sendall(b"%d" % pid)
                except BlockingIOError as error:
                    channel.sendall(f"no process could be started: {error.strerror}".encode())


def _import_for(terms: dict[str, Any]) -> None:
    """Once, and not before it is needed. fsspec's plugins may start threads, so they aren't."""
    if "vm" in terms:
        importlib.import_module("rackbank.agents.vms.inside.launcher")
        importlib.import_module("rackbank.agents.vms.inside.proxy")
    if "errand" in terms:
        importlib.import_module("rackbank.agents.jobs.runner.proxy")
        if not terms["source"].startswith("/"):
            importlib.import_module("rackbank.agents.archives.hdfs")


def _become_child(terms: dict[str, Any], given: socket.socket) -> NoReturn:
    try:
        os.setsid()
        given.set_inheritable(False)
        nothing = os.open(os.devnull, os.O_RDWR)
        os.dup2(nothing, 0)
        proxy = None
        if "errand" in terms:
            from rackbank.agents.jobs.runner.proxy import Proxy

            proxy = Proxy(given, terms)
        _shed_privileges(terms)
        os.dup2(nothing, 2)
        adopt_orphans()
        if "vm" in terms:
            from rackbank.agents.vms.inside import launcher
            from rackbank.agents.vms.inside import proxy as vm_proxy

            (launcher if terms["chore"] == "launch" else vm_proxy).run(given, terms)
        else:
            (proxy or Runner(given, terms)).run()
    except BaseException as error:
        os.write(2, f"rackbank: a child of the spawner failed: {error!r}\n".encode())
    finally:
        os._exit(0)


def _shed_privileges(terms: dict[str, Any]) -> None:
    if terms.get("pinned"):
        os.sched_setaffinity(0, terms["pinned"])
    with contextlib.suppress(ValueError, OSError):
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (terms.get("descriptors", 1024), hard))
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:  # noqa: PTH123
        score.write("0")
    if os.geteuid() == 0:
        os.setgroups(terms["gids"])
        os.setgid(terms["gid"])
        os.setuid(terms["uid"])
    if os.geteuid() != terms["uid"]:
        raise PermissionError("it can't become the lease's user")


main()
