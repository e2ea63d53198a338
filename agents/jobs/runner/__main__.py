"""The spawner: for each line of terms and socket on its input, it forks a runner."""

import contextlib
import gc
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
            with socket.socket(fileno=descriptors[0]) as listener:
                try:
                    if (pid := os.fork()) == 0:
                        channel.detach()
                        _become_runner(json.loads(line), listener)
                    channel.sendall(b"%d" % pid)
                except BlockingIOError as error:
                    channel.sendall(f"no process could be started: {error.strerror}".encode())


def _become_runner(terms: dict[str, Any], listener: socket.socket) -> NoReturn:
    try:
        os.setsid()
        listener.set_inheritable(False)
        nothing = os.open(os.devnull, os.O_RDWR)
        os.dup2(nothing, 0)
        _shed_privileges(terms)
        os.dup2(nothing, 2)
        adopt_orphans()
        Runner(listener, terms).run()
    except BaseException as error:
        os.write(2, f"rackbank: a lease's runner failed: {error!r}\n".encode())
    finally:
        os._exit(0)


def _shed_privileges(terms: dict[str, Any]) -> None:
    if terms["pinned"]:
        os.sched_setaffinity(0, terms["pinned"])
    with contextlib.suppress(ValueError, OSError):
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (terms["descriptors"], hard))
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:  # noqa: PTH123
        score.write("0")
    if os.geteuid() == 0:
        os.setgroups(terms["gids"])
        os.setgid(terms["gid"])
        os.setuid(terms["uid"])
    if os.geteuid() != terms["uid"]:
        raise PermissionError("it can't become the lease's user")


main()
