"""A pod's request, as the kubelet counts it for its cgroup."""

import pytest

from rackbank.agents.kubernetes.pod import millicores, parse_pod
from tests.kubernetes.api_server import container, pod_object


def cpus(*containers, status=None, **spec):
    pod = pod_object("web", "front")
    pod["spec"] |= {"containers": containers, **spec}
    pod["status"] |= status or {}
    return parse_pod(pod).cpu_request


@pytest.mark.parametrize(
    ("text", "expected"),
    [("250m", 250), ("1.1", 1100), (2, 2000), ("2e-1", 200), (".5", 500), ("1n", 1), ("1k", 10**6)],
)
def test_quantities(text, expected):
    assert millicores(text) == expected


@pytest.mark.parametrize("text", ["", "m", "-1", "1x", "1e999", "nan", None])
def test_malformed_quantities(text):
    with pytest.raises(ValueError, match="malformed"):
        millicores(text)


def test_containers_add_up():
    assert cpus(container("a", "250m", "1"), container("b", "100m", "2")) == 0.35
    assert cpus(container("a", "250m", "1"), container("b")) == 0.25
    assert cpus(container("a", "1", "1"), initContainers=[container("i")]) == 1


def test_an_init_container_counts_with_the_sidecars_that_started_before_it():
    sidecar = container("s", "200m", "1", restartPolicy="Always")
    init, main = container("i", "2", "2"), container("a", "500m", "3")
    assert cpus(main, initContainers=[sidecar, init]) == 2.2
    assert cpus(main, initContainers=[init, sidecar]) == 2


def test_overhead_adds_to_the_request():
    assert cpus(container("a", "1", "2"), overhead={"cpu": "250m"}) == 1.25
    assert cpus(container("a", "1"), overhead={"cpu": "250m"}) == 1.25


def test_the_pods_own_resources_replace_its_containers():
    assert cpus(container("a", "1"), resources=container("", "2", "3")["resources"]) == 2
    assert cpus(container("a", "1", "4"), resources={"limits": {"memory": "1Gi"}}) == 1


def test_a_resize_counts_once_it_is_granted():
    def resized(allocated, running):
        status = container("a", running, running) | {"allocatedResources": {"cpu": allocated}}
        return cpus(container("a", "64", "64"), status={"containerStatuses": [status]})

    assert resized("1", "1") == 1
    assert resized("64", "1") == 64
    assert resized("64", "64") == 64
