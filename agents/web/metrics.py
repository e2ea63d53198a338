"""The Prometheus metrics that an agent serves.

`/metrics` has this member's own series, which cost no network traffic. Only the root adds the
cluster's series, so scraping every agent counts nothing twice and sends the root no requests.
`/metrics/cluster` has the cluster's series from any member, for clusters where few agents serve
HTTP.
"""

import contextlib
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, get_args

from prometheus_client import Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from starlette.responses import Response

from rackbank.agents.computing import compute_in_thread
from rackbank.agents.daemon.health import AgentHealth
from rackbank.agents.web.class_labels import ClassLabels, UsageCounters
from rackbank.agents.web.class_table import STATES, TROUBLED_STATES, badness
from rackbank.agents.web.queries import QueryParameters
from rackbank.agents.web.routes import HttpRoute, LocalCaller
from rackbank.common.aliases import Json
from rackbank.common.errors import Failure
from rackbank.hierarchy.wire.requests import MemberState
from rackbank.policy.classes import Policy

if TYPE_CHECKING:
    from rackbank.scheduling.leases.table import LeaseTable

RECOUNT_S_MIN = 10.0
RECOUNTED_PER_S = 100
"""Counting members takes a walk of the tree, so a large cluster is counted less often."""
MARKED_MAX = 50
"""How many leaves in each troubled state have a series that says so."""
_MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_CLASS_AMOUNTS = {
    "target": "What the policy gives a class at the present capacity and demand.",
    "due": "A class's target, averaged over a few seconds. Its state is judged against this.",
    "usage": "What a class used over the last period.",
    "demand": "An estimate of what a class would have used.",
    "throttled": "How much a class's max held it back.",
}


class _Collected(NamedTuple):
    """Ready-made metric families, in the form of the collector that `generate_latest` expects."""

    families: list[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


class MetricsRoutes:
    """The `/metrics` routes. They read the agent's state afresh for each response."""

    def __init__(self, call: LocalCaller, health: AgentHealth, statuses: Counter[int]) -> None:
        self._call, self._health, self._statuses = call, health, statuses
        self._process = ProcessCollector(registry=None)
        self._member_counts: list[Metric] = []
        self._recount_at = 0.0
        self._cluster_labels = ClassLabels(health.template_of)
        self._node_labels = ClassLabels(health.template_of)
        self._usage_counters = UsageCounters(self._node_labels)

    def routes(self) -> dict[str, HttpRoute]:
        return {
            "/metrics": HttpRoute(self._serve_member, (), "metrics"),
            "/metrics/cluster": HttpRoute(self._serve_cluster, (), "metrics"),
        }

    async def _serve_member(self, _: QueryParameters) -> Response:
        families = [*self._member(), *self._node(), *self._process.collect()]
        if "/" in self._health.member.seats:
            with contextlib.suppress(Failure):  # A new root has no figures for a period.
                families += await self._cluster()
        return Response(generate_latest(_Collected(families)), media_type=_MEDIA_TYPE)

    async def _serve_cluster(self, _: QueryParameters) -> Response:
        return Response(generate_latest(_Collected(await self._cluster())), media_type=_MEDIA_TYPE)

    def _member(self) -> Iterator[Metric]:
        health, member = self._health, self._health.member
        info, documents = member.info, member.documents
        labels = ["member", "location", "release", "mode"]
        values = [info.name, info.location, info.release, documents.modes.of(info.name)]
        identity = GaugeMetricFamily("rackbank_member_info", "Always 1.", labels=labels)
        identity.add_metric(values, 1)
        yield identity
        yield _gauge("member_ready", "Whether /health/ready passes.", not health.why_not_ready())
        yield _gauge("member_released", "Whether `release` holds.", health.measurement.released)
        is_failing, version = bool(documents.unstored), documents.in_force["policy"].version
        yield _gauge("member_disk_failing", "Whether a document can't be stored.", is_failing)
        yield _gauge("member_policy_version", "The policy held.", version)
        yield _gauge("member_children", "Other members that report to this one.", member.children())
        terms = {domain: seat.term for domain, seat in member.seats.items()}
        yield _per("domain", "member_seat_term", "The term of each seat held.", terms)
        yield _per("reason", "member_dropped_total", "Messages dropped.", health.drops)
        statuses = {str(status): count for status, count in self._statuses.items()}
        yield _per("code", "http_requests_total", "HTTP requests answered.", statuses)

    def _node(self) -> Iterator[Metric]:
        health, info = self._health, self._health.member.info
        if info.manager_only:
            return
        measurement, controls = health.measurement, health.controls
        labels, readings = self._node_labels, measurement.readings
        labels.update(time.monotonic(), {name: each.usage for name, each in readings.items()})
        used_s = self._usage_counters.read(health.used_s, health.used_s_by_template)
        demand = labels.sums({name: each.demand for name, each in readings.items()})
        weights = labels.sums(controls.weights if controls else {})
        quotas = labels.sums(controls.quotas if controls else {})
        yield _gauge("node_cpus", "What this node has when nothing unmanaged runs.", info.cpus)
        yield _gauge("node_capacity_cpus", "Its CPUs, less unmanaged work.", measurement.capacity)
        yield _per("class", "node_usage_seconds_total", "CPU time used here.", used_s)
        yield _per("class", "node_demand_cpus", "An estimate of the demand here.", demand)
        yield _per("class", "node_weight_ratio", "The weight, as a part of this node.", weights)
        yield _per("class", "node_quota_cpus", "This node's part of a max.", quotas)
        if table := health.lease_table():
            yield from _leases(table, labels)

    async def _cluster(self) -> list[Metric]:
        shares = await self._call("GetShares")
        if time.monotonic() >= self._recount_at:
            status = await self._call("GetStatus")
            self._member_counts = list(_member_counts(status))
            pause_s = max(RECOUNT_S_MIN, len(status["members"]) / RECOUNTED_PER_S)
            self._recount_at = time.monotonic() + pause_s
        return await compute_in_thread(partial(self._of_classes, shares)) + self._member_counts

    def _of_classes(self, shares: Json) -> list[Metric]:
        labels = self._cluster_labels
        labels.update(time.monotonic(), {each["name"]: each["usage"] for each in shares["classes"]})
        return [*self._shares(shares), *_states(shares), *_past_use(shares, labels)]

    def _shares(self, shares: Json) -> Iterator[Metric]:
        labels, policy = self._cluster_labels, self._health.member.documents.policy
        yield _gauge(
            "cluster_capacity_cpus", "All nodes' CPUs, less unmanaged work.", shares["capacity"]
        )
        # A series that is idle stays at 0, so that averages over time are right.
        steady = [*labels.chosen, *(each["name"] for each in shares.get("templates", ()))]
        for amount, help_text in _CLASS_AMOUNTS.items():
            name = f"rackbank_class_{amount}_cpus"
            family = GaugeMetricFamily(name, help_text, labels=["class", "leaf"])
            sums = labels.sums({each["name"]: each[amount] for each in shares["classes"]})
            for label, cpus in (dict.fromkeys(sorted(steady), 0.0) | sums).items():
                family.add_metric([label, str(_is_leaf(policy, label)).lower()], cpus)
            yield family
        if counts := {each["name"]: each["instances"] for each in shares.get("templates", ())}:
            yield _per("class", "template_instances", "Instances that have work.", counts)


def _is_leaf(policy: Policy, label: str) -> bool:
    return policy.is_leaf(label) or label in policy.outline.leaves


def _states(shares: Json) -> Iterator[Metric]:
    """The series of states. The worst leaves are named, even those summed under a template."""
    leaves = [each for each in shares["classes"] if each["leaf"]]
    counts = Counter(each["state"] for each in leaves)
    yield _per(
        "state", "cluster_classes", "Leaf classes, by state.", {s: counts[s] for s in STATES}
    )
    help_text = "1 for a leaf that is short, capped or hogging."
    marked = GaugeMetricFamily("rackbank_class_state", help_text, labels=["class", "state"])
    for state in TROUBLED_STATES:
        for each in sorted((e for e in leaves if e["state"] == state), key=badness)[:MARKED_MAX]:
            marked.add_metric([each["name"], state], 1)
    yield marked


def _past_use(shares: Json, labels: ClassLabels) -> Iterator[Metric]:
    """The series of past use. They can't be summed, so only labelled classes have them."""
    own = {e["name"]: e for e in shares["classes"] if labels.label_of(e["name"]) == e["name"]}
    if shares.get("has_half_life"):
        factors = {name: each["past_use_factor"] for name, each in own.items()}
        yield _per("class", "class_past_use_ratio", "What past use multiplies a share by.", factors)
    if left := {n: e["allowance_s"] for n, e in own.items() if e["allowance_s"] is not None}:
        yield _per("class", "class_allowance_seconds", "CPU time left under a max_over.", left)


def _leases(table: "LeaseTable", labels: ClassLabels) -> Iterator[Metric]:
    millicores: Counter[str] = Counter()
    memory: Counter[str] = Counter()
    for lease in table.leases:
        label = labels.label_of(lease.service_class)
        millicores[label] += lease.size.millicores
        memory[label] += lease.size.memory
    cpus = {name: amount / 1000 for name, amount in millicores.items()}
    yield _per("class", "node_leased_cpus", "CPUs leased here, to jobs and VMs.", cpus)
    yield _per("class", "node_leased_bytes", "Memory leased here.", memory)
    yield _gauge("node_leasable_bytes", "Memory for leases.", table.spec.capacity.memory)
    vms = sum(lease.is_vm for lease in table.leases)
    yield _gauge("node_vms", "Leases here that are for VMs.", vms)
    yield _gauge("node_unhealthy", "Whether a fault keeps new leases away.", bool(table.fault))


def _member_counts(status: Json) -> Iterator[Metric]:
    states = Counter(member["state"] for member in status["members"])
    counts: dict[str, int] = {state: states[state] for state in get_args(MemberState)}
    counts["unlisted"] = status["unlisted"]
    yield _per("state", "cluster_members", "Members, by state.", counts)
    conflicts = len(status["policy"]["conflicts"])
    yield _gauge("cluster_policy_conflicts", "Policies that lost to another, unsettled.", conflicts)


def _gauge(name: str, help_text: str, value: float) -> Metric:
    return GaugeMetricFamily(f"rackbank_{name}", help_text, value)


def _per(label: str, name: str, help_text: str, values: Mapping[str, float]) -> Metric:
    """A metric with one series per value of a label. A name ending in _total makes a counter."""
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"rackbank_{name}", help_text, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
