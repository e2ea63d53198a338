"""A real agent, on real cgroups that are laid out as a kubelet's, with a mock API server."""

import pytest

from rackbank.agents.adoption.settings import ReleaseMarker
from rackbank.agents.dev.loads import SPIN
from rackbank.banking.adoption.pods import kubelet_weight
from tests.adoption.existing import parts, trial_in
from tests.kubernetes.api_server import MockApiServer, pod_object
from tests.real import eventually

SHARES = {"web": 60, "batch": 30, "lab": 10}
POLICY = "".join(
    f'[classes.{name}]\nshare = {share}\nmatch.namespaces = ["{name}"]\n'
    for name, share in SHARES.items()
)


class Kubelet:
    """Starts pods on a `Machine`, as the cgroupfs driver does."""

    def __init__(self, machine, api):
        self.machine, self.api, self.requested = machine, api, 0.0

    def start(self, namespace, request=0.0, command=SPIN, limit=None):
        """Returns the pod's cgroup."""
        stated = f"{round(1000 * request)}m" if request else None
        uid = self.api.put(pod_object(namespace, f"p{len(self.api.pods)}", request=stated))
        path = f"kubepods/{'burstable' if request else 'besteffort'}/pod{uid}"
        pod, container = self.machine.cgroup(path), self.machine.cgroup(f"{path}/{'c' * 64}")
        for each in (pod, container):
            each.set_weight(kubelet_weight(request, each.default_weight))
            each.set_quota(limit)
        self.requested += request
        self.sync()
        self.machine.start(f"{path}/{'c' * 64}", command)
        return pod

    def sync(self):
        for name, request in (("burstable", self.requested), ("besteffort", 0.0)):
            qos = self.machine.cgroup(f"kubepods/{name}")
            qos.set_weight(kubelet_weight(request, qos.default_weight))

    @property
    def flags(self):
        return f"--kubeconfig={self.api.kubeconfig}", "--kubernetes-node=n1"


@pytest.mark.slow
@pytest.mark.cgroups
def test_namespaces_get_shares_and_pods_their_requests_until_the_node_is_released(tmp_path):
    with trial_in(tmp_path) as trial, MockApiServer(tmp_path) as api:
        kubelet = Kubelet(machine := trial.machine(), api)
        pods = {
            "web": [kubelet.start("web")],
            "batch": [kubelet.start("batch", 0.05), kubelet.start("batch")],
            "lab": [kubelet.start("lab", 0.03, limit=0.9)],
        }
        trial.init(f"{POLICY}max = 0.8\n", "--mode=banking")
        trial.start("n1", machine, *kubelet.flags)

        def has(**expected):
            return lambda: parts(pods, 2) == pytest.approx(expected, abs=0.05)

        eventually(has(web=0.6, batch=0.3, lab=0.1))
        api.go_down()
        kubelet.sync()
        eventually(has(web=0.6, batch=0.3, lab=0.1))
        assert "pod lab/p3" in trial.run("adopt", "plan").stdout
        assert "lab/p3" in trial.run("top", "--by", "pod").stdout
        assert "pods: web/p0" in trial.run("top").stdout
        api.refusal = None
        # Its limit is above the `max`, which on v1 a quota on the pod's own cgroup would refuse.
        (lab,) = pods["lab"]
        machine.cgroup(f"{lab.cpu.removeprefix(f'{machine.root.cpu}/')}/{'d' * 64}").set_quota(0.9)
        # The lock keeps this from falling between the agent's read of a weight and its write.
        with ReleaseMarker(trial.state("n1")).write_lock():
            for each in (lab, lab.child("c" * 64)):
                each.set_weight(kubelet_weight(0.7, lab.default_weight))
        eventually(lambda: "pods request" in trial.run("explain", "lab").stdout)
        eventually(lambda: parts(pods, 2)["lab"] > 0.65)
        trial.run("release", f"--state={trial.state('n1')}")
        weights = [each.weight() for each in (pods["web"][0], pods["web"][0].parent(), lab)]
        assert weights == [kubelet_weight(cpus, lab.default_weight) for cpus in (0, 0, 0.7)]
        assert {quota for _, quota in machine.settings().values()} == {None, 0.9}
