"""The metrics, and the rules, the dashboard and the manual that name them."""

import json
import re
import subprocess
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from rackbank.banking.measure import ClassReading, Measurement
from rackbank.banking.weights import Controls
from rackbank.scheduling.events import HealthChecked
from tests.scheduling.cluster import G, M, need
from tests.simulated import racks, settled
from tests.vms.cluster import VmCluster
from tests.web.harness import ODD, SimulatedAgent, fetch, running, service_for

REPOSITORY = Path(__file__).parents[2]
MONITORING = REPOSITORY / "deploy/monitoring"
NAME = re.compile(r"\b(?:rackbank|process)_[a-z_]+")


def scrape(source, path="/metrics"):
    with running(*service_for(source)) as server:
        fetch(server.port, "/health/live")
        return fetch(server.port, path).text


def samples(text):
    return [each for family in text_string_to_metric_families(text) for each in family.samples]


def leasing(cluster, name):
    source = SimulatedAgent(cluster, name)
    source.lease_table = cluster.scheduler_hosts[name].scheduler.lease_table
    return source


@pytest.fixture(scope="module")
def everything():
    """From the root, with a value for each metric, and odd text in its labels."""
    cluster = VmCluster({f"/{ODD}": "n[1-2]"})
    cluster.submit(need(), 16)
    cluster.sleep(1)
    source, odd = leasing(cluster, cluster.manager("/")), 'a"\n\\<script>'
    source.health.record(Measurement(8, {odd: ClassReading(1, 2)}))
    source.health.controls = Controls({odd: 0.5}, {odd: 3})
    return scrape(source)


@pytest.fixture(scope="module")
def of_tenants():
    """From the root of a cluster with past use, in which ana has spent her allowance."""
    policy = 'half_life = "1h"\nclasses."{user}" = {max = 1, max_over = "2s"}'
    (cluster := settled(racks(1, 1), policy=policy)).demand("ana", 2)
    cluster.run(20)
    return scrape(SimulatedAgent(cluster, "r1n1"))


def test_the_metrics_count_the_leaves_by_state_and_name_those_in_trouble(of_tenants):
    found = samples(of_tenants)
    counts = {s.labels["state"]: s.value for s in found if s.name == "rackbank_cluster_classes"}
    assert counts == {"short": 0, "hogging": 0, "capped": 1, "waiting": 0, "ok": 0, "idle": 0}
    marked = [s.labels for s in found if s.name == "rackbank_class_state"]
    assert marked == [{"class": "ana", "state": "capped"}]


def queries():
    dashboard = json.loads((MONITORING / "dashboard.json").read_text())
    return [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]


def test_a_scrape_of_every_member_has_the_cluster_once_even_after_a_takeover():
    cluster = settled(racks(2, 2))
    cluster.demand("a", 2)
    for alive in (4, 3):
        cluster.run(20)  # A dead member's work counts for ten periods more.
        found = [
            s for name in cluster.running() for s in samples(scrape(SimulatedAgent(cluster, name)))
        ]
        usage = [s.value for s in found if s.name == "rackbank_class_usage_cpus"]
        assert usage == pytest.approx([2 * alive, 0, 0])
        assert [s.value for s in found if s.labels == {"state": "alive"}] == [alive]
        assert sum(s.value for s in found if s.name == "rackbank_node_cpus") == 8 * alive
        cluster.members.kill(cluster.manager("/"))


def test_any_member_gives_the_clusters_series_alone_when_asked():
    cluster = settled(racks(2, 2))
    found = samples(scrape(SimulatedAgent(cluster, cluster.seatless()[0]), "/metrics/cluster"))
    assert {each.name.split("_")[1] for each in found} == {"class", "cluster"}


def test_a_node_gives_what_each_class_has_leased_and_whether_it_is_unhealthy():
    cluster = VmCluster(racks(1, 1))
    cluster.submit(need("a", 0.5, G), 3)
    cluster.submit(need("b", 2, 3 * G))
    cluster.do("create", "guest")
    cluster.sleep(1)

    def of_node(name):
        found = samples(scrape(leasing(cluster, "r1n1")))
        return {s.labels.get("class"): s.value for s in found if s.name == f"rackbank_node_{name}"}

    assert of_node("leased_cpus") == {"a": 2.5, "b": 2}
    assert of_node("leased_bytes") == {"a": 4 * G + 260 * M, "b": 3 * G}  # 260M is for QEMU.
    assert of_node("vms") == {None: 1}
    assert of_node("unhealthy") == {None: 0}
    cluster.schedulers.deliver(
        cluster.scheduler_hosts["r1n1"], HealthChecked("its fan has stopped")
    )
    cluster.sleep(1)
    assert of_node("unhealthy") == {None: 1}


def test_names_stay_text_in_labels(everything):
    found = {each.name: each for each in samples(everything)}
    assert found["rackbank_member_info"].labels["location"] == f"/{ODD}"
    assert found["rackbank_node_quota_cpus"].labels == {"class": 'a"\n\\<script>'}


def test_the_rules_and_the_dashboard_name_only_metrics_and_labels_that_exist(
    everything, of_tenants
):
    found = samples(everything) + samples(of_tenants)
    labels = {each.name: {*each.labels, "job", "instance"} for each in found}
    groups = yaml.safe_load((MONITORING / "alerts.yml").read_text())["groups"]
    assert set(NAME.findall((MONITORING / "dashboard.json").read_text())) <= labels.keys()
    for query in [*queries(), *(rule["expr"] for group in groups for rule in group["rules"])]:
        known = {"job"}.union(*(labels[name] for name in NAME.findall(query)))
        grouped = re.findall(r"\w+", " ".join(re.findall(r"\b(?:by|on) \((.*?)\)", query)))
        assert {*grouped, *re.findall(r'(\w+)=~?"', query)} <= known, query
        for name, states in re.findall(r'(\w+)\{[^}]*state=~?"([\w|]+)"', query):
            counted = "rackbank_cluster_classes" if name == "rackbank_class_state" else name
            exported = {each.labels["state"] for each in found if each.name == counted}
            assert {*states.split("|")} <= exported, query


def test_the_dashboard_follows_grafanas_json_model():
    text = (MONITORING / "dashboard.json").read_text()
    dashboard, cells = json.loads(text), []
    assert (dashboard["id"], 8 <= len(dashboard["uid"]) <= 40) == (None, True)
    variables = {each["name"] for each in dashboard["templating"]["list"]}
    assert set(re.findall(r"\$\{?([a-z]\w*)", text)) == variables
    assert len({each["id"] for each in dashboard["panels"]}) == len(dashboard["panels"])
    for panel in dashboard["panels"]:
        assert {"type", "title", "datasource", "options"} <= panel.keys()
        x, y, width, height = (panel["gridPos"][key] for key in "xywh")
        assert 0 <= x < x + width <= 24
        cells += [(x + across, y + down) for across in range(width) for down in range(height)]
        queries = {each["refId"] for each in panel["targets"]}
        assert len(queries) == len(panel["targets"])
        assert {e["matcher"]["options"] for e in panel["fieldConfig"]["overrides"]} <= queries
        # Over a range, a count would show its last value for hours after its series had ended.
        is_instant = panel["type"] != "timeseries"
        assert all(each.get("instant", False) == is_instant for each in panel["targets"])
    assert len(set(cells)) == len(cells), "panels overlap"


def test_the_manual_has_every_metric_and_route(everything, of_tenants):
    manual = (REPOSITORY / "docs/monitoring.md").read_text()
    found = samples(everything) + samples(of_tenants)
    ours = {each.name for each in found if each.name.startswith("rackbank")}
    assert set(re.findall(r"`(rackbank_(?!agent_flags)\w+)`", manual)) == ours
    service, _ = service_for(SimulatedAgent(settled(racks(1, 1)), "r1n1"))
    assert [
        p for p in service.routes if f"`{p}`" not in manual and not p.startswith("/page/")
    ] == []


@pytest.mark.needs("promtool")
def test_promtool_accepts_all_of_it_and_each_alert_fires_when_it_should(everything, tmp_path):
    exprs = [query.replace("$__rate_interval", "1m") for query in queries()]
    rules = [{"record": f"panel{place}", "expr": expr} for place, expr in enumerate(exprs)]
    (tmp_path / "panels.yml").write_text(yaml.dump({"groups": [{"name": "a", "rules": rules}]}))
    for arguments in (
        ["check", "metrics"],
        ["check", "config", "--syntax-only", MONITORING / "prometheus.yml"],
        ["check", "rules", MONITORING / "alerts.yml", tmp_path / "panels.yml"],
        ["test", "rules", Path(__file__).with_name("alerts_test.yml")],
    ):
        done = subprocess.run(
            ["promtool", *arguments], input=everything, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr


def test_the_examples_leave_the_ports_of_agents_and_managers_alone():
    unit = (REPOSITORY / "deploy/systemd/rackbank-manager.service").read_text()
    (managers,) = re.findall(r"--port=(\d+)", unit)
    for file in (REPOSITORY / "docs/monitoring.md", MONITORING / "prometheus.yml"):
        assert not re.findall(rf"\b(?:7440|{managers})\b", file.read_text())
