"""The rig as its administrator sees it: pods, the chart, and what the kernels counted."""

import json
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from tests.guest.cable import connect
from tests.guest.kubernetes.control_plane import apply, get, kubectl
from tests.guest.kubernetes.node import ADDRESSES
from tests.guest.system import PERIOD_S, eventually, run

CHART = Path(__file__).parents[3] / "deploy/helm/rackbank"
SLOW_S = 900
"""How long emulated nodes may take to start something."""


@dataclass(frozen=True)
class BusyPod:
    """A pod of threads that never sleep. Its QoS follows from its request and limit."""

    namespace: str
    name: str
    node: str
    threads: int
    request: str | None = None
    limit: str | None = None

    def manifest(self):
        requests = {"cpu": self.request, "memory": "32Mi"} if self.request else {}
        limits = {"cpu": self.limit, "memory": "32Mi"} if self.limit else {}
        container = {
            "name": "load",
            "image": "localhost/load:1",
            "imagePullPolicy": "Never",
            "command": ["/bin/load", "busy", str(self.threads)],
            "resources": {"requests": requests, "limits": limits},
            "securityContext": {"privileged": True},  # For /dev/halt.
        }
        spec = {"nodeName": self.node, "hostNetwork": True, "containers": [container]}
        metadata = {"namespace": self.namespace, "name": self.name}
        return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def join_nodes():
    with ThreadPoolExecutor() as pool:
        for node in pool.map(connect, ADDRESSES.values()):
            node.join(Path("kubeconfig").read_text())
    for rack, name in enumerate(ADDRESSES, 1):
        kubectl("wait", f"node/{name}", "--for=create", f"--timeout={SLOW_S}s")
        kubectl("label", "node", name, f"topology.kubernetes.io/zone=z{rack}")
    kubectl("wait", "nodes", "--all", "--for=condition=Ready", f"--timeout={SLOW_S}s")


class Cluster:
    def __init__(self):
        self.nodes = {name: connect(address) for name, address in ADDRESSES.items()}
        self.pods = {}
        """The busy pods, by UID."""

    def start(self, *pods):
        for namespace in {each.namespace for each in pods}:
            apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace}})
            kubectl("wait", f"--namespace={namespace}", "serviceaccount/default", "--for=create")
        apply(*(each.manifest() for each in pods))
        for each in pods:
            found = get("pod", each.name, f"--namespace={each.namespace}")
            self.pods[found["metadata"]["uid"]] = each

    def containers(self):
        """For each busy pod, the id of its running container and its number of restarts."""
        return {
            pod["metadata"]["uid"]: (status["containerID"], status["restartCount"])
            for pod in get("pods", "--all-namespaces")["items"]
            for status in pod["status"].get("containerStatuses", ())
            if pod["metadata"]["uid"] in self.pods and "running" in status["state"]
        }

    def wait_until_running(self):
        eventually(lambda: self.containers().keys() == self.pods.keys(), SLOW_S)

    def read(self, file):
        """A file of each cgroup down to the pods', by node and by the pod's UID or its own name."""
        return {
            (name, key): text.strip()
            for name, node in self.nodes.items()
            for key, text in node.read(file)[1].items()
        }

    def count(self, counter="usage_usec"):
        """Starts counting. Returns a function that gives each busy pod's mean rate since."""

        def totals(node):
            now, texts = node.read("cpu.stat")
            stats = {uid: dict(map(str.split, text.splitlines())) for uid, text in texts.items()}
            return now, {uid: int(stats[uid][counter]) / 1e6 for uid in stats.keys() & self.pods}

        def rates():
            found = Counter()
            for node, (started_at, earlier) in zip(self.nodes.values(), before, strict=True):
                now, seconds = totals(node)
                for uid, total in seconds.items():
                    found[self.pods[uid]] = (total - earlier.get(uid, 0)) / (now - started_at)
            return found

        before = [totals(node) for node in self.nodes.values()]
        return rates

    def usage_over(self, seconds):
        rates = self.count()
        time.sleep(seconds)
        return rates()


def by_namespace(rates):
    sums = Counter()
    for pod, rate in rates.items():
        sums[pod.namespace] += rate
    return sums


def helm(verb, *flags, expect=0):
    chart = () if verb == "uninstall" else (CHART,)
    flags += "--namespace=rackbank", f"--timeout={SLOW_S}s"
    return run("helm", verb, "rackbank", *chart, *flags, expect=expect, seconds=3 * SLOW_S)


def install(policy):
    Path("policy.toml").write_text(policy)
    image = "image.repository=localhost/rackbank,image.tag=1,image.pullPolicy=Never"
    # Beside busy pods, emulated Python needs more than the chart requests.
    requests = "resources.requests.cpu=500m,jobs.resources.requests.cpu=1"
    values = f"--set={image},{requests},period={PERIOD_S}", "--set-file=policy=policy.toml"
    helm("install", "--create-namespace", "--wait", *values)


def upgrade(policy, mode):
    Path("policy.toml").write_text(policy)
    helm("upgrade", "--reuse-values", "--set-file=policy=policy.toml", f"--set=mode={mode}")


def agent_pods():
    pods = get("pods", "--namespace=rackbank", "--selector=app.kubernetes.io/component=agent")
    return {pod["spec"]["nodeName"]: pod for pod in pods["items"]}


def in_agent(*command, expect=0):
    return kubectl("exec", "--namespace=rackbank", "ds/rackbank", "--", *command, expect=expect)


def report(*arguments):
    return json.loads(in_agent("rackbank", *arguments, "--json").stdout)
