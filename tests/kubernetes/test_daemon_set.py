"""How an agent in a pod finds its place, its peers and its cgroups."""

import os
from dataclasses import replace

import pytest

from rackbank.agents.cgroups.cgroup import find_cgroup
from rackbank.agents.daemon.options import AgentOptions
from rackbank.agents.kubernetes import daemon_set
from rackbank.agents.kubernetes.chart import location_of, member_name
from rackbank.agents.kubernetes.daemon_set import DaemonSetMember
from rackbank.agents.state_folder import StateFolder
from rackbank.clients import Failure
from rackbank.topology.location import parse_member_name
from tests.kubernetes.api_server import MockApiServer, pod_object
from tests.kubernetes.rendering import mount_chart_volume, render

REGION, ZONE = "topology.kubernetes.io/region", "topology.kubernetes.io/zone"


@pytest.fixture
def api(tmp_path):
    with MockApiServer(tmp_path) as server:
        server.objects["/api/v1/nodes/n1"] = {"metadata": {"labels": {REGION: "eu", ZONE: "1a"}}}
        yield server


@pytest.fixture
def options(api, tmp_path, monkeypatch):
    monkeypatch.setattr(daemon_set, "check_can_leave_container", lambda: None)
    chart = mount_chart_volume(render(), "DaemonSet", "rackbank", tmp_path / "chart")
    host = AgentOptions(tmp_path / "cluster", tmp_path / "state", "host")
    return replace(host, kubeconfig=api.kubeconfig, kubernetes_node="n1", chart=chart)


@pytest.mark.needs("helm")
def test_the_rack_comes_from_the_labels_and_is_kept_for_an_outage(api, options):
    api.go_down()
    with pytest.raises(Failure, match="labels can't be read"):
        DaemonSetMember(options).prepare()
    for api.refusal in (None, 503):
        prepared = DaemonSetMember(options).prepare()
        assert (prepared.name, prepared.location) == ("n1", "/eu/1a")


@pytest.mark.needs("helm")
def test_the_seeds_follow_the_agents_pods_and_outlast_an_outage(api, options):
    member = DaemonSetMember(options)
    api.put(pod_object("ops", "unscheduled"))
    gone = api.put(pod_object("ops", "a") | {"status": {"hostIP": "127.0.0.2"}})
    assert member.seeds() == ["127.0.0.2:7440"]
    api.delete(gone)
    api.put(pod_object("ops", "b") | {"status": {"hostIP": "::1"}})
    assert member.seeds() == ["[::1]:7440"]
    api.go_down()
    assert member.seeds() == ["[::1]:7440"]
    path, query = api.requests[0]
    assert path == "/api/v1/namespaces/ops/pods"
    assert "app.kubernetes.io/component=agent" in query["labelSelector"].split(",")


@pytest.mark.needs("helm")
def test_an_install_with_new_keys_keeps_the_last_clusters_history_aside(options):
    earlier = StateFolder(options.state, "0123456789abcdef")
    earlier.save_record()
    (options.state / "history").mkdir()
    with pytest.raises(Failure, match="still runs"):
        DaemonSetMember(options).prepare()
    earlier.close()
    DaemonSetMember(options).prepare()
    assert (options.state / "cluster-0123456789abcdef-1/history").is_dir()
    assert not (options.state / "member.json").exists()


def test_names_and_labels_of_any_legal_length_fit_and_stay_distinct():
    names = [member_name("n" * 252 + last) for last in "ab"]
    assert len({parse_member_name(name) for name in names}) == 2
    levels = [f"level-{number}" for number in range(16)]
    places = [location_of(dict.fromkeys(levels, "v" * 62 + last), levels) for last in "ab"]
    assert places[0] != places[1]
    assert location_of({ZONE: "1a", REGION: ""}, [REGION, ZONE]) == "/1a"
    assert location_of({}, [REGION, ZONE]) == "/default-rack"


@pytest.mark.parametrize(
    ("seen", "actual"),
    [
        ("/", "pods/ours/agent"),
        ("/../../theirs/web", "pods/theirs/web"),
        ("/../../../rackbank.slice/cleanup.scope", "rackbank.slice/cleanup.scope"),
    ],
)
def test_a_cgroup_namespace_hides_no_path_on_the_hosts_mount(tmp_path, seen, actual):
    for path in {"pods/ours/agent", "pods/ours/pause", "pods/theirs/web", actual}:
        (cgroup := tmp_path / "host" / path).mkdir(parents=True)
        (cgroup / "cgroup.procs").write_text(f"{os.getpid() if path == actual else 0}\n")
    (tmp_path / "cgroup").write_text(f"0::{seen}\n")
    mount = f"9 8 0:1 /../../.. {tmp_path}/host rw - cgroup2 cgroup2 rw,nsdelegate\n"
    (tmp_path / "mountinfo").write_text(mount)
    assert find_cgroup(tmp_path).cpu == f"{tmp_path}/host/{actual}"
    assert find_cgroup(tmp_path, "/pods").cpu == f"{tmp_path}/host/pods"
    assert find_cgroup(tmp_path, "/").cpu == f"{tmp_path}/host"
