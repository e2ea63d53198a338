"""The Secrets and the ConfigMap of release 0.6's Helm chart, and the files of one of its pods."""

import base64
from types import SimpleNamespace

import pytest

from rackbank.agents.cluster_folder import ClusterFolder
from rackbank.agents.kubernetes.chart import ChartSettings, member_name, write_cluster_folder
from rackbank.agents.kubernetes.client import ApiClient
from rackbank.agents.kubernetes.daemon_set import DaemonSetMember
from rackbank.agents.kubernetes.node_pods import NodePods
from rackbank.agents.kubernetes.pod import PodRecord
from rackbank.agents.state_folder import load_documents
from rackbank.clients import BadInput
from rackbank.common.errors import Failure
from rackbank.hierarchy.documents.modes import Modes
from tests.formats.frozen import frozen, unpack_frozen
from tests.kubernetes.rendering import render

SECRETS = frozen("kubernetes-0.6.json")["secrets"]


@pytest.fixture(autouse=True)
def chart(tmp_path):
    unpack_frozen("kubernetes-0.6.json", tmp_path)
    for data in SECRETS.values():
        for name, text in data.items():
            (tmp_path / "chart" / name).write_bytes(base64.b64decode(text))
    return tmp_path / "chart"


def test_the_secrets_give_the_same_cluster_in_a_new_pod(chart, tmp_path):
    old, new = (
        ClusterFolder.open(tmp_path / "cluster"),
        write_cluster_folder(chart, tmp_path / "new"),
    )
    assert new.configuration == old.configuration
    assert (old.configuration.from_chart, old.configuration.period, old.configuration.port) == (
        True,
        1.5,
        7441,
    )
    assert (new.path / "cluster.key").read_text() == (old.path / "cluster.key").read_text()
    for folder in (old, new):
        documents = folder.load_documents()
        assert documents.modes == Modes("static", {"n2": "observe"})
        assert list(documents.policy.tables) == ["{namespace}"]
        load_documents(tmp_path / "state", documents)
        assert list(documents.policy.tables) == ["next"]
        assert documents.add(new.sign("policy", 3, "[classes.last]"))


@pytest.mark.needs("helm")
def test_the_chart_still_names_its_secrets_and_their_keys_so():
    rendered = {
        name: set(each["data"]) for (kind, name), each in render().items() if kind == "Secret"
    }
    for name, data in SECRETS.items():
        assert rendered[name] >= set(data)


def test_the_charts_settings_are_read_unless_they_are_from_a_later_release(chart):
    settings = ChartSettings.read(chart)
    assert (settings.namespace, settings.topology_labels) == ("ops", ("example.org/rack",))
    assert "app.kubernetes.io/component=agent" in settings.selector
    path = chart / "chart.json"
    path.write_text(path.read_text().replace('"format":1', '"format":2'))
    with pytest.raises(BadInput, match="later release"):
        ChartSettings.read(chart)


def test_a_node_with_a_long_name_stays_the_same_member():
    assert member_name("n" * 200) == frozen("kubernetes-0.6.json")["member_name"]


def test_pods_and_the_location_are_known_while_the_api_is_down(chart, tmp_path, monkeypatch):
    def refuse(*_):
        raise Failure("the API server is down")

    monkeypatch.setattr(ApiClient, "get", refuse)
    state, missing = tmp_path / "state", tmp_path / "missing"
    options = SimpleNamespace(kubeconfig=missing, kubernetes_node="n1", chart=chart, state=state)
    assert DaemonSetMember(options)._location() == "/r7"
    pod = PodRecord("11-22", "team-a", "web-n1", {"app": "web"}, 0.25, "33aa")
    assert NodePods(object(), state, missing).get("33aa") == pod
