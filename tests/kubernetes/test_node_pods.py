"""The cache of a node's pods, against a mock API server."""

import contextlib

import pytest

from rackbank.agents.kubernetes import node_pods
from rackbank.agents.kubernetes.doctor import check_api
from rackbank.agents.kubernetes.node_pods import NodePods
from rackbank.agents.kubernetes.pod import PodRecord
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


def watches(api):
    return [query for _, query in api.requests if query.get("watch")]


def test_250_pods_cost_one_paged_list_and_one_watch(api, start):
    uids = [api.put(pod_object("web", f"p{number}")) for number in range(250)]
    elsewhere = api.put(pod_object("web", "far", node="n2"))
    pods = start()
    new = wait_for(lambda: watches(api)) and api.put(pod_object("web", "new"))
    wait_for(lambda: pods.get(new))
    assert all(map(pods.get, uids))
    assert pods.get(elsewhere) is None
    assert (len(api.requests), len(watches(api))) == (5 + 1, 1)
    assert {query["fieldSelector"] for _, query in api.requests} == {"spec.nodeName=n1"}


def test_only_a_change_that_matters_raises_the_version(api, start):
    uid = api.put(pod := pod_object("web", "front"))
    pods = start()
    wait_for(lambda: watches(api))
    before = pods.version()
    api.put(pod | {"status": pod["status"] | {"podIP": "10.0.0.9"}})
    api.put(pod_object("web", "front", labels={"tier": "gold"}))
    wait_for(lambda: pods.get(uid).labels and pods.version() > before)
    assert pods.version() == before + 1


def test_a_watch_resumes_from_its_last_bookmark_without_a_list(api, start):
    pods = start()
    wait_for(lambda: watches(api))
    api.emit("BOOKMARK", {})
    marker = api.put(pod_object("web", "marker"))
    api.emit("BOOKMARK", {})
    wait_for(lambda: pods.get(marker))
    wait_for(lambda: api.end_watches() or watches(api)[-1]["resourceVersion"] == "3")
    assert sum("watch" not in query for _, query in api.requests) == 1


def test_lists_may_come_from_the_servers_cache_and_go_back_only_after_a_restore(api, start):
    def listed_from():
        return [query["resourceVersion"] for _, query in api.requests if "watch" not in query]

    for name in ("a", "b"):
        api.put(pod_object("web", name))
    pods = start()
    wait_for(lambda: watches(api))
    api.go_down()
    wait_for(lambda: len(listed_from()) > 1)
    assert listed_from()[:2] == ["0", "2"]
    api.events.clear()
    uid, api.refusal = api.put(pod_object("web", "restored")), None
    wait_for(lambda: pods.get(uid))
    assert listed_from()[-1] == "0"


def test_an_expired_watch_lists_again_and_is_no_problem(api, start, capsys):
    pods = start()
    wait_for(lambda: watches(api))
    with api.changed:
        uid = api.put(pod_object("web", "missed"))
        api.oldest_version = 1
        api.end_watches()
    wait_for(lambda: pods.get(uid))
    assert "410" not in capsys.readouterr().err


@pytest.mark.parametrize("status", [401, 403, 429, 500])
def test_a_refusal_is_told_and_forgets_nothing(api, start, tmp_path, status):
    old = api.put(pod_object("web", "old", labels={"tier": "gold"}))
    pods = start()
    wait_for(lambda: pods.is_current)
    api.go_down(status)
    assert f"answered {status}" in wait_for(lambda: pods.problem)
    new = api.put(pod_object("batch", "new", labels={"tier": "tin"}))
    (tmp_path / f"logs/batch_new_{new}").mkdir()
    assert wait_for(lambda: pods.get(new)) == PodRecord(new, "batch", "new")
    assert pods.get(old).labels == {"tier": "gold"}
    api.refusal = None
    wait_for(lambda: pods.get(new).labels and pods.problem is None)


def test_a_server_that_hangs_is_given_up_and_tried_again(api, start):
    uid, api.is_silent = api.put(pod_object("web", "front")), True
    pods = start(timeout_s=0.5)
    assert "is silent" in wait_for(lambda: pods.problem)
    api.is_silent = False
    wait_for(lambda: pods.get(uid))


def test_a_watch_that_outlasts_its_own_timeout_is_replaced(api, start):
    api.honours_timeouts = False
    start(timeout_s=1, watch_s=0.1)
    wait_for(lambda: len(watches(api)) > 1)


def test_waits_double_up_to_a_limit_and_have_jitter(api):
    api.go_down()
    pods, waits = NodePods(api.client(), tick_s=1), []
    pods._closed.wait = lambda seconds: waits.append(seconds) or (waits[7:] and pods.close())
    pods._follow_api(api.client())
    limits = [1, 2, 4, 8, 16, 30, 30, 30]
    assert all(limit / 2 <= wait <= limit for wait, limit in zip(waits, limits, strict=True))
    assert len(set(waits)) == 8


def test_a_pod_that_has_left_the_api_is_known_while_its_cgroup_may_last(api, start, monkeypatch):
    monkeypatch.setattr(node_pods, "ENDED_MAX", 2)
    pods = start()
    wait_for(lambda: watches(api))
    uids = [api.put(pod_object("web", f"p{number}", labels={"a": "b"})) for number in range(5)]
    for uid in uids:
        api.delete(uid)
    marker = api.put(pod_object("web", "marker"))
    wait_for(lambda: pods.get(marker))
    assert [bool(pods.get(uid)) for uid in uids] == [False, False, False, True, True]


@pytest.mark.parametrize(
    "junk",
    [
        {"type": "ADDED", "object": {"metadata": {"uid": 7}}},
        {"type": "DELETED", "object": pod_object("web", "never-seen")},
        {"type": "ADDED", "object": pod_object("web", "odd", request="lots")},
        {"type": "ADDED", "object": pod_object("web", "odd") | {"status": "up"}},
        {"type": "ERROR", "object": {"code": None}},
        {"type": "NEW", "object": {"metadata": []}},
    ],
)
def test_an_event_that_makes_no_sense_stops_nothing(api, start, junk):
    pods = start()
    wait_for(lambda: watches(api))
    with api.changed:
        api.events.append(junk)
    uid = api.put(pod_object("web", "front"))
    wait_for(lambda: pods.get(uid))


@pytest.mark.parametrize(
    "reply",
    [
        b"<html>",
        [],
        {"items": []},
        {"metadata": {}, "items": 7},
        {"metadata": {"continue": "x"}, "items": []},
    ],
)
def test_a_list_that_makes_no_sense_is_a_problem(api, reply):
    api.objects["/api/v1/pods"] = reply
    (pods := NodePods(api.client())).list_once()
    assert "API server's" in pods.problem


def test_the_longest_names_and_many_labels_survive_a_restart(api, start, tmp_path):
    labels = {f"{'d' * 253}/{number:063}": "v" * 63 for number in range(1000)}
    uid = api.put(pod_object("n" * 63, "p" * 253, labels=labels))
    start()
    wait_for((tmp_path / "pods.json").exists)
    assert NodePods(api.client(), tmp_path).get(uid).labels == labels


def mirror(name, config_hash):
    pod = pod_object("kube-system", name)
    pod["metadata"]["annotations"] = {"kubernetes.io/config.mirror": config_hash}
    pod["metadata"]["ownerReferences"] = [{"kind": "Node"}]
    return pod


def test_a_static_pod_is_found_by_its_hash_which_is_never_another_pods_uid(api):
    real = pod_object("web", "front")
    uid = real["metadata"]["uid"]
    for pod in (mirror("etcd", "abc123"), mirror("before", uid), real, mirror("after", uid)):
        api.put(pod)
    (pods := NodePods(api.client())).list_once()
    assert (pods.get("abc123").name, pods.get(uid).name) == ("etcd", "front")


def test_without_an_api_the_log_folders_name_the_pods(tmp_path):
    for name in ("web_front-1_u-1", "lost+found", "a_b_c_d"):
        (tmp_path / name).mkdir()
    assert NodePods(None, logs=tmp_path).get("u-1") == PodRecord("u-1", "web", "front-1")
    assert NodePods(None, logs=tmp_path / "missing").get("u-1") is None


def test_the_doctor_says_what_is_wrong(api, tmp_path):
    def finding(node="n1"):
        return check_api(api.kubeconfig, node, tmp_path)

    api.put(pod_object("web", "front"))
    assert finding() == (
        "the API server lists and watches the pods of n1, of which there are 1",
        None,
    )
    assert "--kubernetes-node" in finding("N1.local")[1]
    api.go_down(403)
    assert finding()[1] == "grant that right"
