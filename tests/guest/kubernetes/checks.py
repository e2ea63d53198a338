"""What must hold on real nodes. The checks run in order, each on the cluster that the last left."""

import json
import time

from tests.guest.kubernetes.cluster import (
    SLOW_S,
    BusyPod,
    agent_pods,
    by_namespace,
    helm,
    in_agent,
    install,
    report,
    upgrade,
)
from tests.guest.kubernetes.control_plane import get, kubectl
from tests.guest.system import PERIOD_S, eventually, step

SHARES = {"team-web": 60, "team-batch": 30, "team-research": 10}
POINTS_MAX = 2
CAP_TOLERANCE = 0.05
SETTLING_S, WINDOW_S = 20 * PERIOD_S, 60
GUARANTEED = BusyPod("team-batch", "guaranteed", "n2", 1, request="500m", limit="500m")
RESEARCH = BusyPod("team-research", "research", "n1", 4, request="100m")
NEW_POD = BusyPod("team-web", "web-new", "n2", 4)
PODS = [
    BusyPod("team-web", "web-1", "n1", 4),
    BusyPod("team-web", "web-2", "n1", 1),
    BusyPod("team-web", "web-3", "n2", 4),
    BusyPod("team-web", "web-4", "n2", 2),
    BusyPod("team-batch", "batch-1", "n1", 2, request="250m"),
    BusyPod("team-batch", "batch-2", "n2", 2, request="250m"),
    GUARANTEED,
    RESEARCH,
]
WEB_MAX, BATCH_MAX = 2, 5
"""web's threads want more than that. batch's want 4.5."""
RESIZED_CPUS = 2


def policy(*, is_capped=False):
    tables = {name: f"share = {share}\n" for name, share in SHARES.items()}
    if is_capped:
        tables["team-web"] += f"max = {WEB_MAX}\n"
        tables["team-batch"] += f"max = {BATCH_MAX}\n"
    template = '[classes."{namespace}"]\nmatch = { namespaces = ["team-*"] }\n'
    return template + "".join(f"[classes.{name}]\n{keys}" for name, keys in tables.items())


def points_off(rates):
    used = by_namespace(rates)
    percent = {name: 100 * used[name] / used.total() for name in SHARES}
    figures = ", ".join(f"{name} {each:.1f}%" for name, each in percent.items())
    print(f"    {figures}; {used.total():.2f} CPUs in all")
    return max(abs(percent[name] - share) for name, share in SHARES.items())


def quotas(cluster):
    return {key: text for key, text in cluster.read("cpu.max").items() if "max" not in text}


def has_only_the_pods_own_quota(cluster):
    left = {cluster.pods.get(key, key): text for (_, key), text in quotas(cluster).items()}
    return left == {GUARANTEED: "50000 100000"}


def check_install(cluster, _):
    cluster.start(*PODS)
    cluster.wait_until_running()
    cluster.first_containers, weights = cluster.containers(), cluster.read("cpu.weight")
    step("helm install")
    install(policy())
    eventually(lambda: len(report("status")["members"]) == 2, SLOW_S)
    status = report("status")
    assert {e["name"]: e["location"] for e in status["members"]} == {"n1": "/z1", "n2": "/z2"}
    assert "observe" in in_agent("rackbank", "mode").stdout
    assert RESEARCH.name in in_agent("rackbank", "adopt", "plan", "--nodes=*").stdout

    step("the agents don't have the operator's key, and can't read Secrets or change pods")
    for pod in agent_pods().values():
        assert "rackbank-operator" not in json.dumps(pod["spec"])
    assert "key" in in_agent("rackbank", "mode", "banking", expect=1).stderr
    account = f"--as=system:serviceaccount:rackbank:{pod['spec']['serviceAccountName']}"
    for right in ("get secrets", "patch pods", "create pods"):
        kubectl("auth", "can-i", *right.split(), "--namespace=rackbank", account, expect=1)

    step("observing changes nothing")
    assert points_off(cluster.usage_over(WINDOW_S / 3)) > 20
    now = cluster.read("cpu.weight")
    assert all(now[key] == weight for key, weight in weights.items() if key[1] in cluster.pods)


def check_shares(cluster, control_plane):
    agents = {name: pod["metadata"]["uid"] for name, pod in agent_pods().items()}
    upgrade(policy(), "banking")
    assert {name: pod["metadata"]["uid"] for name, pod in agent_pods().items()} == agents
    time.sleep(SETTLING_S)

    whole, started_at = cluster.count(), time.monotonic()

    def for_a_minute(what, action):
        step(what)
        part, ends_at = cluster.count(), time.monotonic() + 60
        action()
        time.sleep(max(ends_at - time.monotonic(), 0))
        points_off(part())

    def restart_kubelet():
        cluster.nodes["n1"].shell("systemctl restart kubelet")

    for_a_minute("a new pod", lambda: cluster.start(NEW_POD))
    for_a_minute("n1's kubelet restarts", restart_kubelet)
    for_a_minute("the API server is down", control_plane.kill_api_server)
    step(f"all {time.monotonic() - started_at:.0f} s")
    rates = whole()
    control_plane.start_api_server()
    assert rates[NEW_POD] > 0.1, rates
    assert points_off(rates) < POINTS_MAX
    assert rates[GUARANTEED] > 0.5 * (1 - CAP_TOLERANCE), rates


def check_request(cluster, _):
    step(f"research's pod is resized to request {RESIZED_CPUS} CPUs, which is over its share")
    resize(RESEARCH, RESIZED_CPUS)
    time.sleep(SETTLING_S)
    rates = cluster.usage_over(WINDOW_S)
    points_off(rates)
    print(f"    the pod got {rates[RESEARCH]:.2f} CPUs")
    assert RESIZED_CPUS * 0.98 < rates[RESEARCH] < RESIZED_CPUS * 1.2
    resize(RESEARCH, RESEARCH.request)


def resize(pod, request):
    where = "pod", pod.name, f"--namespace={pod.namespace}"
    container = {"name": "load", "resources": {"requests": {"cpu": str(request)}}}
    patch = json.dumps({"spec": {"containers": [container]}})
    kubectl("patch", *where, "--subresource=resize", f"--patch={patch}")

    def is_resized():
        (status,) = get(*where)["status"]["containerStatuses"]
        return status["resources"]["requests"]["cpu"] == str(request)

    eventually(is_resized, SLOW_S)


def check_max(cluster, _):
    upgrade(policy(is_capped=True), "banking")
    time.sleep(SETTLING_S)
    throttled = cluster.count("throttled_usec")
    used = by_namespace(cluster.usage_over(WINDOW_S))
    below = {pod.name: s for pod, s in throttled().items() if pod.name.startswith("batch")}
    print(f"    web used {used['team-web']:.2f} CPUs of its {WEB_MAX}")
    print(f"    batch used {used['team-batch']:.2f} of its {BATCH_MAX}; throttled: {below}")
    assert abs(used["team-web"] / WEB_MAX - 1) < CAP_TOLERANCE
    assert below == {"batch-1": 0, "batch-2": 0}
    billed = {row["name"] for row in report("usage", "--by=namespace")["rows"]}
    assert billed >= SHARES.keys(), billed


def check_killed_agent(cluster, _):
    def capped_on_n2():
        return [key for node, key in quotas(cluster) if node == "n2"]

    step("n2's agent is killed, with no kubelet to bring it back")
    node, agent = cluster.nodes["n2"], agent_pods()["n2"]
    assert len(capped_on_n2()) > 1
    node.shell("systemctl stop kubelet")
    node.kill_pod(agent["metadata"]["uid"])
    eventually(lambda: [cluster.pods.get(e) for e in capped_on_n2()] == [GUARANTEED], 300)
    step("its quotas are gone")
    node.shell("systemctl start kubelet")
    eventually(lambda: len(capped_on_n2()) > 1, SLOW_S)


def check_uninstall(cluster, _):
    helm("uninstall", "--wait")
    eventually(lambda: not agent_pods(), SLOW_S)
    assert_released(cluster)


def check_agents_on_the_hosts(cluster, _):
    archive = cluster.nodes["n1"].init_cluster(policy(), PERIOD_S)
    for node in cluster.nodes.values():  # In turn, since n2's `doctor` looks for its seed, n1.
        node.install_agent(archive)
    cluster.nodes["n1"].shell("rackbank mode banking --cluster=cluster")
    time.sleep(2 * SETTLING_S)
    assert points_off(cluster.usage_over(WINDOW_S)) < POINTS_MAX
    for node in cluster.nodes.values():
        node.shell("rackbank uninstall")
    assert_released(cluster)


def assert_released(cluster):
    """Every pod has what the kubelet gives it, even after a reload, and none has restarted."""
    weights = {None: "1", "100m": "4", "250m": "10", "500m": "20"}
    for script in ("true", "systemctl daemon-reload"):
        for node in cluster.nodes.values():
            node.shell(script)
        assert has_only_the_pods_own_quota(cluster), quotas(cluster)
        for (_, key), weight in cluster.read("cpu.weight").items():
            if pod := cluster.pods.get(key):
                assert weight == weights[pod.request], (pod, weight)
            assert weight == "1" or key != "kubepods-besteffort.slice"
    containers = cluster.containers()
    assert containers.items() >= cluster.first_containers.items()
    assert [restarts for _, restarts in containers.values()] == [0] * len(cluster.pods)
