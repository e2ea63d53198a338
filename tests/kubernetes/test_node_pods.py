"""The cache of a node's pods, against a mock API server."""

import contextlib

import pytest

from rackbank.agents.kubernetes.node_pods import NodePods
from tests.kubernetes.api_server import MockApiServer, pod_object, wait_for


@pytest.fixture
def api(tmp_path):
    with MockApiServer(tmp_path) as server:
        yield server


@pytest.fixture
def start(api, tmp_path):
    (tmp_path / "logs").mkdir()
    with contextlib.ExitStack() as stack:

        def start(**timeouts):
            pods = NodePods(api.client(**timeouts), tmp_path, tmp_path / "logs", tick_s=0.01)
            stack.callback(pods.close)
            pods.start()
            return pods

        yield start


def test_a_restart_while_the_api_is_down_keeps_labels(api, start, tmp_path):
    uid = api.put(pod_object("web", "front", labels={"tier": "gold"}, request="250m"))
    first = start()
    wait_for((tmp_path / "pods.json").exists)
    first.close()
    api.go_down()
    pod = start().get(uid)
    assert pod == first.get(uid)
    assert (pod.namespace, pod.labels, pod.cpu_request) == ("web", {"tier": "gold"}, 0.25)
