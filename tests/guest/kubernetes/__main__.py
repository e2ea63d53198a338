"""Runs the checks on two Kubernetes nodes. `run` starts this, in the rig's network namespace."""

import contextlib
import os
import sys
import traceback

from tests.guest.kubernetes import checks
from tests.guest.kubernetes.cluster import Cluster, join_nodes
from tests.guest.kubernetes.control_plane import ControlPlane, kubectl
from tests.guest.system import step


def main():
    if "GUEST_NAMESPACE" not in os.environ:
        sys.exit("this starts servers; start it with tests/guest/kubernetes/run")
    with contextlib.ExitStack() as cleanup:
        control_plane = ControlPlane(cleanup)
        step("the nodes boot and join")
        join_nodes()
        cluster = Cluster()
        try:
            for name, check in vars(checks).items():
                if name.startswith("check_"):
                    print(name.removeprefix("check_"))
                    check(cluster, control_plane)
        except Exception:
            agents = "--namespace=rackbank", "--selector=app.kubernetes.io/name=rackbank"
            logs = kubectl("logs", *agents, "--prefix", "--tail=30", expect=None).stdout
            sys.exit(f"{traceback.format_exc()}\n{logs}")
    print("ok")


main()
