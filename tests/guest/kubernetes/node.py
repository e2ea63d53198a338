"""A Kubernetes node: one of the two guests. The checks call it from the host, by a proxy."""

import json
import os
import re
import socket
import sys
import tempfile
import time
from pathlib import Path

from tests.guest.cable import plug_in, serve
from tests.guest.installing import install_agent, pack_cluster
from tests.guest.many_cores.machine import FILES, prepare
from tests.guest.system import CGROUPS, eventually, rackbank, run

ADDRESSES = {"n1": "10.96.0.101", "n2": "10.96.0.102"}
KUBECONFIG = Path("/etc/kubernetes/kubelet.conf")
PODS = CGROUPS / "kubepods.slice"
CONTAINERD = """
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/load:1"
disable_apparmor = true
cni.bin_dir = "/usr/lib/cni"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options.SystemdCgroup = true
"""
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "cgroupDriver": "systemd",
    "runtimeRequestTimeout": "10m",
    "resolvConf": "",
    # Nothing but the rig can reach these guests.
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
}


def _write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


class Node:
    def __init__(self):
        self._name = socket.gethostname()
        plug_in(ADDRESSES)
        prepare()
        addresses = {"type": "host-local", "subnet": f"10.244.{self._name[1:]}.0/24"}
        network = {"type": "ptp", "ipam": addresses | {"routes": [{"dst": "0.0.0.0/0"}]}}
        plugins = {"cniVersion": "1.0.0", "name": "pods", "plugins": [network]}
        _write("/etc/cni/net.d/10-pods.conflist", json.dumps(plugins))
        _write("/proc/sys/net/ipv4/ip_forward", "1")
        _write("/etc/containerd/config.toml", CONTAINERD)
        _write("/etc/kubernetes/kubelet.json", json.dumps(KUBELET))
        run("cp", FILES / "kubelet", "/usr/local/bin")
        run("systemctl", "start", "containerd.service")
        for image in sorted(FILES.glob("*.tar")):
            run("ctr", "--namespace=k8s.io", "images", "import", image, seconds=1200)

    def join(self, kubeconfig):
        _write(KUBECONFIG, kubeconfig)
        flags = f"--kubeconfig={KUBECONFIG}", "--config=/etc/kubernetes/kubelet.json"
        command = "/usr/local/bin/kubelet", *flags, f"--node-ip={ADDRESSES[self._name]}"
        _write("/run/systemd/system/kubelet.service", f"[Service]\nExecStart={' '.join(command)}")
        run("systemctl", "start", "kubelet.service")

    def shell(self, script):
        return run("sh", "-ec", script, seconds=600).stdout

    def read(self, file):
        """The time, and a file of each cgroup down to the pods': by pod's UID, or else by name."""
        texts = {}
        for folder in [PODS, *PODS.glob("*.slice"), *PODS.glob("*.slice/*.slice")]:
            uid = re.search(r"-pod(\w+)\.slice", folder.name)
            texts[uid[1].replace("_", "-") if uid else folder.name] = (folder / file).read_text()
        return time.monotonic(), texts

    def kill_pod(self, uid):
        """Kills every process in the pod at once."""
        (folder,) = PODS.glob(f"**/*-pod{uid.replace('-', '_')}.slice")
        (folder / "cgroup.kill").write_text("1")
        eventually(lambda: "populated 0" in (folder / "cgroup.events").read_text())

    def init_cluster(self, policy, period_s):
        """Returns the cluster folder of agents on the hosts, without the operator's key."""
        _write("policy.toml", policy)
        flags = "--policy=policy.toml", "--seed=n1", f"--period={period_s}"
        rackbank("init", "--cluster=cluster", *flags)
        return pack_cluster()

    def install_agent(self, cluster_archive):
        install_agent(cluster_archive)


if __name__ == "__main__":
    if not Path("/share/start").exists():
        sys.exit("this changes the whole system; start it with tests/guest/kubernetes/run")
    os.chdir(tempfile.mkdtemp())
    serve(Node())
