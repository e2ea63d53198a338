"""Instances of templates in the metrics, the API and the page's samples."""

import random
from urllib.parse import quote

import pytest

from rackbank.agents.web import class_labels, sampling
from rackbank.agents.web.class_labels import ClassLabels, UsageCounters
from tests.simulated import racks, settled
from tests.web.harness import SimulatedAgent, fetch, running, service_for
from tests.web.test_metrics import samples, scrape

POLICY = 'classes.web.share = 1\nclasses.lab.share = 1\nclasses."lab/{user}".share = 1\n'
POLICY += 'classes.guests.share = 1\nclasses."guests/{group}/{user}".share = 1\n'
USERS = 130


def template_of(name):
    return "{user}" if name.startswith("u") else None


@pytest.fixture(scope="module")
def source():
    cluster = settled(racks(1, 1), policy=POLICY, cpus=64)
    for n in range(USERS):
        cluster.demand(f"lab/u{n}", 0.1 + n / 1000)
    cluster.demand("web", 2)
    cluster.demand(cluster.policy.canonical_name("lab/DOM\\ana"), 1)
    cluster.run(6)
    return SimulatedAgent(cluster, "r1n1")


def test_the_busiest_instances_have_series_and_the_rest_are_summed_by_template(source):
    found = samples(scrape(source))
    usage = [each for each in found if each.name == "rackbank_class_usage_cpus"]
    leaves = {each.labels["class"]: each.value for each in usage if each.labels["leaf"] == "true"}
    assert len(leaves) == class_labels.INSTANCE_LABELS_MAX + 3
    assert {"web", f"lab/u{USERS - 1}"} < leaves.keys()
    assert leaves["lab/{user}"] == pytest.approx(sum(0.1 + n / 1000 for n in range(31)), rel=0.01)
    assert leaves["guests/{group}/{user}"] == 0
    shares = source.answer("GetShares")["classes"]
    assert sum(leaves.values()) == pytest.approx(sum(e["usage"] for e in shares if e["leaf"]))
    counts = {e.labels["class"]: e.value for e in found if e.name == "rackbank_template_instances"}
    assert counts == {"lab/{user}": USERS + 1, "guests/{group}": 0, "guests/{group}/{user}": 0}


def test_series_change_only_now_and_then_but_a_new_hog_gets_one():
    labels, rng, seen = ClassLabels(template_of), random.Random(1), set()
    for now in range(0, 3600, 15):
        usage = {f"u{n}": rng.uniform(0.5, 1.5) for n in rng.sample(range(300), 250)}
        labels.update(now, usage | ({"uhog": 20} if now > 1000 else {}))
        assert len(labels.chosen) == class_labels.INSTANCE_LABELS_MAX
        assert "uhog" in labels.chosen or now < 1000 + class_labels.RECHOOSE_S
        seen |= labels.chosen
    assert len(seen) < 1.1 * class_labels.INSTANCE_LABELS_MAX


def test_the_counters_increases_add_up_to_the_time_used_as_instances_come_and_go(monkeypatch):
    monkeypatch.setattr(class_labels, "INSTANCE_LABELS_MAX", 3)
    labels, rng = ClassLabels(template_of), random.Random(1)
    counters, used, total, counted, before = UsageCounters(labels), {}, 0.0, 0.0, {}
    for now in range(0, 30_000, 100):
        for _ in range(3):  # Some come and go between two scrapes.
            usage = {f"u{n}": rng.random() for n in rng.sample(range(8), 6)}
            used = {name: used.get(name, 0.0) + cpus for name, cpus in usage.items()}
            total += sum(usage.values())
        labels.update(now, usage)
        after = counters.read(used, {"{user}": total})
        gains = [seconds - before.get(name, 0.0) for name, seconds in after.items()]
        assert min(gains) >= 0
        counted, before = counted + sum(gains), after
    assert counted == pytest.approx(total, abs=0.01)


@pytest.mark.parametrize(
    ("name", "status", "text"),
    [
        ("lab/u7", 200, "lab/u7 gets"),
        ("lab/DOM\\ana", 200, "gets 1.00 CPUs"),
        ("lab/newcomer", 200, "is idle"),
        ("lab/{user}", 200, f"template with {USERS + 1} instances"),
        ("guests", 200, "guests is idle"),
        ("lob/u7", 404, "there is no class"),
    ],
)
def test_the_api_explains_any_instance(source, name, status, text):
    with running(*service_for(source)) as server:
        response = fetch(server.port, f"/api/v1/explain?class={quote(name)}")
    assert response.status == status
    assert text in response.text


def test_the_pages_samples_keep_the_busiest_instances_and_those_that_are_charted(source):
    series, shares = service_for(source)[0].series, source.answer("GetShares")
    names = ["lab/u0", f"lab/u{USERS - 1}", "guests"]
    assert USERS > sampling.SAMPLED_INSTANCES_MAX
    series.add(0, shares)
    series.read(names)
    series.add(2, shares)
    gaps = [each["usage"].count(None) for each in series.read(names)["classes"]]
    assert gaps == [1, 0, 0]
