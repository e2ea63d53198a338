"""The spawner: a small process that forks the agent's other children, each as its user.

A request holds the child's `spec`, a dictionary of its role and settings, and passes the socket on
which the child will talk to the agent. The spawner keeps no state, and exits when the agent does.
"""

import contextlib
import gc
import os
import resource
import signal
import socket
import sys
from collections.abc import Callable
from typing import Any, NoReturn, Protocol

from rackbank.agents.children.conditions import InheritedAttributes
from rackbank.agents.children.protocol import AgentConnection
from rackbank.agents.children.runner import Runner
from rackbank.agents.children.tasks import become_subreaper


class _Child(Protocol):
    """A child's program. It is constructed with the spawner's privileges, and runs as the user."""

    def run(self) -> None: ...


_Spec = dict[str, Any]
_ChildClass = Callable[[socket.socket, _Spec], _Child]


def main() -> None:
    agent = AgentConnection(socket.socket(fileno=os.dup(0)))
    os.dup2(null := os.open(os.devnull, os.O_RDWR), 0)
    os.close(null)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    # httpx loads these if it can, for its command line and its async client. They take 11 MB.
    sys.modules.update(dict.fromkeys(["httpx._main", "trio"], None))  # type: ignore[arg-type]
    with contextlib.suppress(ConnectionError):
        while request := agent.receive():
            _, spec = request
            with agent.take_socket() as child_socket:
                child_class = _load_child_class(spec)
                gc.freeze()  # So that children share the spawner's pages.
                try:
                    if (pid := os.fork()) == 0:
                        agent.close()
                        _run_child(child_class, child_socket, spec)
                    agent.send("result", pid)
                except BlockingIOError as error:
                    agent.send("error", f"no process could be started: {error.strerror}", False)


def _load_child_class(spec: _Spec) -> _ChildClass:
    """Imports all that a child needs before the fork, as its user may not be able to read the code.

    Each role is imported only once it is needed. fsspec's plugins may start threads, which don't
    survive a fork, so a storage proxy imports those itself, before it drops its privileges.
    """
    if spec["role"] == "storage_proxy":
        from rackbank.agents.children.storage_proxy import StorageProxy

        if spec["source"].startswith(("http://", "https://", "webhdfs://", "swebhdfs://")):
            from rackbank.agents.storage.web import HttpStorage  # noqa: F401
            from rackbank.agents.storage.webhdfs import HdfsStorage  # noqa: F401
        return StorageProxy
    if spec["role"] == "vm_launcher":
        from rackbank.agents.vms.inside.launcher import VmLauncher

        return VmLauncher
    if spec["role"] == "vm_proxy":
        from rackbank.agents.vms.inside.proxy import VmProxy

        return VmProxy
    return Runner


def _run_child(child_class: _ChildClass, child_socket: socket.socket, spec: _Spec) -> NoReturn:
    try:
        os.setsid()
        child_socket.set_inheritable(False)
        child = child_class(child_socket, spec)
        _drop_privileges(spec)
        os.dup2(0, 2)  # /dev/null, so that a user's process can't write to the agent's log.
        become_subreaper()
        child.run()
    except BaseException as error:
        os.write(2, f"rackbank: a child of the spawner failed: {error!r}\n".encode())
    finally:
        os._exit(0)


def _drop_privileges(spec: _Spec) -> None:
    """Takes on the user's ids, and the CPUs, limits and OOM score that a task should have."""
    if spec.get("pinned"):
        with contextlib.suppress(OSError):  # Those CPUs may all have gone off line.
            os.sched_setaffinity(0, spec["pinned"])
    with contextlib.suppress(ValueError, OSError):
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (spec.get("descriptors", 1024), hard))
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:  # noqa: PTH123
        score.write("0")
    conditions = InheritedAttributes(spec.get("conditions", ""))
    conditions.apply()
    if os.geteuid() == 0:
        held = spec["gids"] if conditions.groups is None else conditions.groups
        # A process that left root may still hold root's group, which its user has no right to.
        os.setgroups([gid for gid in held if gid or gid in spec["gids"]])
        os.setgid(spec["gid"])
        os.setuid(spec["uid"])
    if os.geteuid() != spec["uid"]:
        raise PermissionError("it can't become the lease's user")


if __name__ == "__main__":
    main()
