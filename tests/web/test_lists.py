"""Long lists are filtered and sorted whole, before a page is cut from them."""

import random
from dataclasses import replace

import pytest

from rackbank.agents.web.queries import QueryParameters
from rackbank.clients import BadInput
from rackbank.scheduling import JOB_SORTS
from rackbank.scheduling.jobs.directory import JobDirectory, JobEntry
from rackbank.scheduling.jobs.messages import JobProgress, JobSummary
from tests.scheduling.cluster import JobCluster
from tests.simulated import racks, settled
from tests.web.harness import SimulatedAgent, service_for
from tests.web.many_tenants import ManyTenants
from tests.web.test_tenants import ask, get

COUNT, REPLICAS = 2500, {"r1n1": "10.0.0.1:7440"}


@pytest.fixture(scope="module")
def cluster():
    cluster = JobCluster(racks(1, 1))
    cluster.sleep(5)
    return cluster


@pytest.fixture
def jobs(cluster, monkeypatch):
    """A root that lists 2,500 finished jobs. The oldest is Zoe's, and failed worst."""
    rng, entries = random.Random(1), {}
    for n in range(COUNT):
        failed = rng.randrange(3) if n else 9
        state, why = ("failed", f"exit {rng.randrange(99)}") if failed else ("succeeded", "")
        progress = JobProgress(state, rng.randrange(90), failed, failure=why)
        name, user = (f"run{rng.randrange(999)}", f"u{n % 7}") if n else ("Genome", "zoe")
        job = JobSummary(
            f"j{n:09}", name, n % 7, user, rng.choice("abc"), 99, n, REPLICAS, progress
        )
        entries[job.id] = JobEntry(job)

    find = JobDirectory.find

    def find_among_these(directory, request):
        with monkeypatch.context() as patch:
            patch.setattr(directory, "entries", entries)
            return find(directory, request)

    monkeypatch.setattr(JobDirectory, "find", find_among_these)
    return SimulatedAgent(cluster, "r1n1")


@pytest.mark.parametrize("query", ["q=genOME", "user=zoe", "sort=failed&order=desc", "offset=2499"])
def test_the_oldest_of_many_jobs_is_found(jobs, query):
    found = get(jobs, f"/api/v1/jobs?{query}")
    assert (found["jobs"][0]["name"], found["is_partial"]) == ("Genome", False)
    assert found["total"] == (1 if query.startswith(("q=", "user=")) else COUNT)


@pytest.mark.parametrize("sort", JOB_SORTS)
def test_jobs_sort_by_any_column_across_pages(jobs, sort):
    def value(job):
        done, why = job["succeeded"] + job["failed"], job["failure"]
        derived = {"done": done, "age": -job["submitted_at"], "reason": why}
        return (job | derived | {"name": job["name"].lower()})[sort]

    pages = (f"/api/v1/jobs?sort={sort}&order=desc&limit=20&offset={n}" for n in (0, 1200, 2480))
    values = [value(job) for url in pages for job in get(jobs, url)["jobs"]]
    assert (len(values), values) == (60, sorted(values, reverse=True))


def test_a_root_that_cannot_search_gives_a_list_that_is_marked_as_partial(jobs, monkeypatch):
    find = JobDirectory.find
    monkeypatch.setattr(JobDirectory, "find", lambda d, asked: find(d, replace(asked, search=None)))
    found = get(jobs, "/api/v1/jobs?state=failed&limit=5")
    assert ([each["state"] for each in found["jobs"]], found["is_partial"]) == (
        ["failed"] * 5,
        True,
    )


@pytest.mark.parametrize(
    ("url", "key"),
    [
        ("/api/v1/leases", "cpus"),
        ("/api/v1/vms", "cores"),
        ("/api/v1/users", "memory"),
        ("/page/events", "time"),
    ],
)
def test_other_lists_are_searched_and_sorted_whole(url, key):
    source, kind = SimulatedAgent(settled(racks(1, 1)), "r1n1"), url.rpartition("/")[2]
    same = {"user": "ana", "class": "a", "submitted_at": 0, "kind": "join", "by": None}
    rows = [
        same | dict.fromkeys(["id", "name", "text"], f"x{n}") | {key: (n + 1250) % COUNT}
        for n in range(COUNT)
    ]
    source.answer = lambda _, limit=COUNT, **__: {kind: rows[-limit:], "more": False}
    service, _ = service_for(source)
    largest = ask(service, f"{url}?sort={key}&order=desc&limit=2")
    assert (largest["total"], [each["id"] for each in largest[kind]]) == (COUNT, ["x1249", "x1248"])
    for name in ("x0", "x2499"):
        assert [each["id"] for each in ask(service, f"{url}?q={name}")[kind]] == [name]


async def test_a_refusal_that_took_a_walk_of_the_tree_is_shared(autojump_clock):
    source = ManyTenants(users_per_lab=3)
    route = service_for(source)[0].routes["/api/v1/users"]
    for text in (b"q=a", b"q=b"):
        with pytest.raises(BadInput, match="the limit is 1,000"):
            await route.respond(QueryParameters(text, route.parameters))
    assert source.asked == ["GetUsers"]
