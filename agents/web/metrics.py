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
from dataclasses import dataclass
from typing import TYPE_CHECKING, get_args

from prometheus_client import Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from starlette.responses import Response

from rackbank.agents.daemon.health import AgentHealth
from rackbank.agents.web.queries import QueryParameters
from rackbank.agents.web.routes import HttpRoute, LocalCaller
from rackbank.common.aliases import Json
from rackbank.common.errors import Failure
from rackbank.hierarchy.wire.requests import MemberState

if TYPE_CHECKING:
    from rackbank.scheduling.leases.table import LeaseTable

RECOUNT_S_MIN = 10.0
RECOUNTED_PER_S = 100
"""Counting members takes a walk of the tree, so a large cluster is counted less often."""
_MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_CLASS_AMOUNTS = {
    "target": "What the policy gives a class at the present capacity and demand.",
    "usage": "What a class used over the last period.",
    "demand": "An estimate of what a class would have used.",
    "throttled": "How much a class's max held it back.",
}


@dataclass(frozen=True)
class _Collected:
    """Ready-made metric families, in the form of the collector that `generate_latest` expects."""

    families: list[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


class MetricsRoutes:
    """The `/metrics` routes. They read the agent's state afresh for each response."""

    def __init__(self, call: LocalCaller, vitals: AgentHealth, statuses: Counter[int]) -> None:
        self._call, self._vitals, self._statuses = call, vitals, statuses
        self._process = ProcessCollector(registry=None)
        self._member_counts: list[Metric] = []
        self._recount_at = 0.0

    def routes(self) -> dict[str, HttpRoute]:
        return {
            "/metrics": HttpRoute(self._serve_member, (), "metrics"),
            "/metrics/cluster": HttpRoute(self._serve_cluster, (), "metrics"),
        }

    async def _serve_member(self, _: QueryParameters) -> Response:
        families = [*self._member(), *self._node(), *self._process.collect()]
        if "/" in self._vitals.member.seats:
            with contextlib.suppress(Failure):  # A new root has no figures for a period.
                families += await self._cluster()
        return Response(generate_latest(_Collected(families)), media_type=_MEDIA_TYPE)

    async def _serve_cluster(self, _: QueryParameters) -> Response:
        return Response(generate_latest(_Collected(await self._cluster())), media_type=_MEDIA_TYPE)

    def _member(self) -> Iterator[Metric]:
        vitals, member = self._vitals, self._vitals.member
        card, shelf = member.info, member.documents
        info = GaugeMetricFamily(
            "rackbank_member_info", "Always 1.", labels=["member", "location", "release", "mode"]
        )
        info.add_metric([card.name, card.location, card.release, shelf.modes.of(card.name)], 1)
        yield info
        yield _gauge("member_ready", "Whether /health/ready passes.", not vitals.why_not_ready())
        yield _gauge("member_released", "Whether `release` holds.", vitals.measurement.released)
        yield _gauge(
            "member_disk_failing", "Whether a document can't be stored.", bool(shelf.unstored)
        )
        yield _gauge("member_policy_version", "The policy held.", shelf.in_force["policy"].version)
        yield _gauge("member_children", "Other members that report to this one.", member.children())
        terms = {domain: seat.term for domain, seat in member.seats.items()}
        yield _labelled("domain", "member_seat_term", "The term of each seat held.", terms)
        yield _labelled("reason", "member_dropped_total", "Messages dropped.", vitals.drops)
        statuses = {str(status): count for status, count in self._statuses.items()}
        yield _labelled("code", "http_requests_total", "HTTP requests answered.", statuses)

    def _node(self) -> Iterator[Metric]:
        vitals, card = self._vitals, self._vitals.member.info
        if card.manager_only:
            return
        measurement, controls = vitals.measurement, vitals.controls
        demand = {name: reading.demand for name, reading in measurement.readings.items()}
        weights, quotas = (controls.weights, controls.quotas) if controls else ({}, {})
        yield _gauge("node_cpus", "What this node has when nothing unmanaged runs.", card.cpus)
        yield _gauge("node_capacity_cpus", "Its CPUs, less unmanaged work.", measurement.capacity)
        yield _labelled("class", "node_usage_seconds_total", "CPU time used here.", vitals.used_s)
        yield _labelled("class", "node_demand_cpus", "An estimate of the demand here.", demand)
        yield _labelled(
            "class", "node_weight_ratio", "The weight, as a part of this node.", weights
        )
        yield _labelled("class", "node_quota_cpus", "This node's part of a max.", quotas)
        if ledger := vitals.lease_table():
            yield from _leases(ledger)

    async def _cluster(self) -> list[Metric]:
        shares = await self._call("GetShares")
        if time.monotonic() >= self._recount_at:
            status = await self._call("GetStatus")
            self._member_counts = list(_member_counts(status))
            pause_s = max(RECOUNT_S_MIN, len(status["members"]) / RECOUNTED_PER_S)
            self._recount_at = time.monotonic() + pause_s
        return [*_shares(shares), *self._member_counts]


def _leases(ledger: "LeaseTable") -> Iterator[Metric]:
    millicores: Counter[str] = Counter()
    memory: Counter[str] = Counter()
    for lease in ledger.leases:
        millicores[lease.service_class] += lease.size.millicores
        memory[lease.service_class] += lease.size.memory
    cpus = {name: amount / 1000 for name, amount in millicores.items()}
    yield _labelled("class", "node_leased_cpus", "CPUs leased here, to jobs and VMs.", cpus)
    yield _labelled("class", "node_leased_bytes", "Memory leased here.", memory)
    yield _gauge("node_leasable_bytes", "Memory for leases.", ledger.spec.capacity.memory)
    yield _gauge(
        "node_vms", "Leases here that are for VMs.", sum(each.is_vm for each in ledger.leases)
    )
    yield _gauge("node_unhealthy", "Whether a fault keeps new leases away.", bool(ledger.fault))


def _shares(shares: Json) -> Iterator[Metric]:
    yield _gauge(
        "cluster_capacity_cpus", "All nodes' CPUs, less unmanaged work.", shares["capacity"]
    )
    for amount, help_text in _CLASS_AMOUNTS.items():
        family = GaugeMetricFamily(
            f"rackbank_class_{amount}_cpus", help_text, labels=["class", "leaf"]
        )
        for each in shares["classes"]:
            family.add_metric([each["name"], str(each["leaf"]).lower()], each[amount])
        yield family


def _member_counts(status: Json) -> Iterator[Metric]:
    states = Counter(member["state"] for member in status["members"])
    counts = {state: states[state] for state in get_args(MemberState)} | {
        "unlisted": status["unlisted"]
    }
    yield _labelled("state", "cluster_members", "Members, by state.", counts)
    conflicts = len(status["policy"]["conflicts"])
    yield _gauge("cluster_policy_conflicts", "Policies that lost to another, unsettled.", conflicts)


def _gauge(name: str, help_text: str, value: float) -> Metric:
    return GaugeMetricFamily(f"rackbank_{name}", help_text, value)


def _labelled(label: str, name: str, help_text: str, values: Mapping[str, float]) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"rackbank_{name}", help_text, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
