"""Files reach caches once and whole, and a fault fails only the task that it touches."""

from dataclasses import replace

import pytest

from rackbank.scheduling.jobs import journal
from rackbank.scheduling.staging import io_requests
from rackbank.scheduling.staging.cache import CachedFile, FileCache
from rackbank.sims.jobs.schedulers import USER
from rackbank.sims.jobs.staging import SimStagingDriver
from rackbank.sims.jobs.storage import StorageHardware
from tests.scheduling.cluster import G, JobCluster, M, Refused, need
from tests.simulated import racks

OTHER = replace(USER, uid=1001, name="other")


def small(jobs="", **hardware):
    return JobCluster(racks(2, 3), jobs=jobs, cpus=2, hardware=StorageHardware(**hardware))


def run(cluster, inputs, tasks=1, seconds=1, wanted=None, **fields):
    job = cluster.submit(wanted or need(), tasks, seconds, inputs=inputs, **fields)
    return cluster.finish(job)


def on(*places):
    return need(places=places, strict=True)


def transfers(cluster):
    return [flow for flow in cluster.storage.flows._flows if len(flow.pipes) > 1]


def test_each_file_leaves_remote_storage_once_and_a_hot_one_spreads_from_caches():
    cluster = small()
    inputs = cluster.archived(8)
    jobs = [
        cluster.submit(need(), 60, 2, inputs=inputs[:1]),
        cluster.submit(need(), 2, 2, inputs=inputs),
    ]
    assert [cluster.finish(job)["succeeded"] for job in jobs] == [60, 16]
    assert len(cluster.cached_on(inputs[0])) >= 5
    cluster.sleep(30)
    assert run(cluster, inputs, user=OTHER)["succeeded"] == 8
    assert cluster.storage.remote_reads == {given.source: 1 for given in inputs}


def test_files_go_to_the_least_popular_caches_and_few_are_read_at_once():
    cluster = small("archive_reads = 2")
    inputs, most = cluster.archived(6), 0
    job = cluster.submit(need(), 1, 30, inputs=inputs)
    while len(cluster.starts) < 6:
        cluster.sleep(0.05)
        most = max(most, len(transfers(cluster)))
    assert most == 2
    assert cluster.nodes_of(job) == sorted(cluster.hosts)


def test_a_copy_comes_from_the_nearest_cache():
    cluster = small()
    inputs = cluster.archived(1)
    for node in ("r1n1", "r2n1", "r2n2", "r1n2", "r2n3"):
        inputs = (inputs[0]._replace(cached_on=tuple(cluster.cached_on(inputs[0]))),)
        assert run(cluster, inputs, wanted=on(node))["succeeded"] == 1
    assert cluster.storage.cross_rack_bytes == 100 * M
    assert cluster.storage.remote_reads.total() == 1


def test_caches_advertise_only_what_a_job_wants():
    cluster = small()
    run(cluster, cluster.archived(6))
    cluster.sleep(10)
    assert sum(len(host.cache) for host in cluster.storage.by_host.values()) == 6
    assert not any(
        post.scheduler.stager.fetcher.wanted for post in cluster.scheduler_hosts.values()
    )
    assert not cluster.scheduler_hosts[
        cluster.manager("/")
    ].scheduler.allocator.placer.catalog.files


def test_an_unused_copy_expires():
    cluster = small("cache_lifetime = 20")
    (given,) = inputs = cluster.archived(1)
    run(cluster, inputs, seconds=40)
    cluster.sleep(15)
    assert cluster.cached_on(given)
    cluster.sleep(10)
    assert not cluster.cached_on(given)


def test_a_cached_file_isnt_served_to_a_user_who_may_not_read_it():
    cluster = small()
    inputs = cluster.archived(1)
    cluster.storage.remote_files[inputs[0].source].readers = {USER.uid}
    assert run(cluster, inputs)["succeeded"] == 1
    refused = run(cluster, inputs, user=OTHER)
    assert (refused["failed"], len(cluster.reads)) == (1, 1)
    assert "Permission denied" in refused["failure"]


def test_a_changed_source_is_never_served_from_a_cache():
    cluster = small()
    before = cluster.archived(1)
    run(cluster, before)
    cluster.storage.remote_files[before[0].source].generation = 2
    assert "has changed since the job was submitted" in run(cluster, before)["failure"]
    run(cluster, cluster.archived(1))
    assert [generation for _, generation in cluster.reads] == [1, 2]


def test_a_registered_file_that_changed_is_copied_again():
    cluster = small()
    inputs = cluster.registered(["r1n1"])
    run(cluster, inputs, wanted=on("r2n1"))
    cluster.storage.by_host["r1n1"].files[inputs[0].source].generation = 2
    run(cluster, inputs, wanted=on("r2n1"))
    assert [generation for _, generation in cluster.reads] == [1, 2]


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda archive, path: archive.pop(path), "No such file"),
        (lambda archive, path: setattr(archive[path], "length", M), "size has changed"),
    ],
)
def test_a_missing_or_truncated_input_fails_its_task_alone(damage, words):
    cluster = small()
    inputs = cluster.archived(5)
    damage(cluster.storage.remote_files, inputs[3].source)
    job = run(cluster, inputs)
    assert (job["succeeded"], job["failed"]) == (4, 1)
    assert "/archive/3" in job["failure"]
    assert words in job["failure"]


@pytest.mark.parametrize("node", ["r1n1", "r1n2"])
def test_a_corrupt_copy_is_dropped_and_fetched_again(node):
    cluster = small()
    inputs = cluster.archived(1)
    run(cluster, inputs, wanted=on("r1n1"))
    (cached,) = cluster.storage.by_host["r1n1"].cache.values()
    cached.is_corrupt = True
    assert run(cluster, inputs, wanted=on(node))["succeeded"] == 1
    assert cluster.storage.remote_reads.total() == 2
    assert cached not in cluster.storage.by_host["r1n1"].cache.values()


@pytest.mark.parametrize(("stall_s", "succeeded"), [(8, 3), (1000, 0)])
def test_remote_storage_that_stalls_is_tried_again_and_then_given_up(stall_s, succeeded):
    cluster = small("archive_timeout = 5")
    job = cluster.submit(need(), 1, 1, inputs=cluster.archived(3, G))
    cluster.seconds_until(lambda: transfers(cluster))
    cluster.storage.stalls_until = cluster.now + stall_s
    assert run(cluster, cluster.registered(["r1n1"]))["succeeded"] == 1
    assert (ended := cluster.finish(job))["succeeded"] == succeeded
    assert succeeded or "for too long" in ended["failure"]


def test_a_data_set_larger_than_all_caches_passes_through_them():
    cluster = small(cache=250 * M)
    inputs = cluster.archived(40)
    assert run(cluster, inputs, seconds=5)["succeeded"] == 40
    assert cluster.storage.remote_reads.total() <= 44


def test_a_file_larger_than_any_cache_fails_alone_and_says_what_to_do():
    cluster = small(cache=250 * M)
    job = run(cluster, cluster.archived(2) + cluster.archived(1, G, "/large"))
    assert (job["succeeded"], job["failed"]) == (2, 1)
    assert "--cache-size" in job["failure"]


def test_a_cache_that_is_full_of_pinned_files_makes_a_task_wait():
    cluster = small(cache=150 * M)
    assert run(cluster, cluster.archived(3), seconds=10, wanted=on("r1n1"))["succeeded"] == 3


@pytest.mark.parametrize("victim", ["sender", "receiver"])
def test_a_node_lost_mid_transfer_costs_only_time(victim):
    cluster = small()
    root = cluster.manager("/")
    first, second, *others = [name for name in cluster.hosts if name != root]
    inputs = cluster.registered([f"{first} {second}"], 2 * G)
    job = cluster.submit(on(*others), 1, 1, inputs=inputs)
    cluster.seconds_until(lambda: transfers(cluster))
    cluster.sleep(2)
    disk = transfers(cluster)[0].pipes[0 if victim == "sender" else 3]
    cluster.schedulers.crash(next(n for n, r in cluster.storage.by_host.items() if r.disk is disk))
    assert cluster.finish(job)["succeeded"] == 1


def test_a_task_fails_by_name_when_its_blocks_nodes_are_all_dead():
    cluster = small()
    (victim, *_) = cluster.seatless()
    inputs = cluster.registered([victim, cluster.manager("/")])
    cluster.schedulers.crash(victim)
    cluster.sleep(15)
    job = run(cluster, inputs)
    assert (job["succeeded"], job["failed"]) == (1, 1)
    assert victim in job["failure"]


def test_a_restarted_agent_keeps_its_cache():
    cluster = small()
    inputs = cluster.archived(1)
    run(cluster, inputs, wanted=on("r2n3"))
    cluster.members.start("r2n3")
    cluster.sleep(5)
    run(cluster, inputs, wanted=on("r2n3"))
    assert cluster.storage.remote_reads.total() == 1


def test_outputs_are_written_back_before_their_tasks_count():
    cluster = small()
    cluster.storage.output_bytes = 200 * M
    job = cluster.submit(need(), 12, 1, output="/results")
    while (done := cluster.job(job)["succeeded"]) < 12:
        assert done <= len(cluster.storage.remote_files)
        cluster.sleep(0.5)
    assert sorted(cluster.storage.remote_files) == [f"/results/{task:02}" for task in range(12)]
    cluster.sleep(2)
    assert not any(host.task_folders for host in cluster.storage.by_host.values())


def test_a_task_whose_node_dies_with_its_output_runs_again():
    cluster = small()
    cluster.storage.output_bytes = 2 * G
    job = cluster.submit(on(*cluster.seatless()), 1, 1, output="/results")
    cluster.seconds_until(lambda: transfers(cluster))
    cluster.schedulers.crash(cluster.starts[0].node)
    assert cluster.finish(job)["succeeded"] == 1
    assert (len(cluster.starts), list(cluster.storage.remote_files)) == (2, ["/results/0"])
    assert sum(isinstance(item, journal.TaskResult) for item in cluster.items(job)) == 1


def test_tasks_that_run_together_take_no_inputs():
    cluster = small()
    with pytest.raises(Refused, match="--together"):
        cluster.submit(need(together=True), 2, inputs=cluster.archived(1))


def test_eviction_spares_the_pinned_and_takes_the_unwanted_and_the_oldest_first():
    removed = []
    cache = FileCache(4, lambda copy: removed.append(copy.key))
    copies = {
        key: CachedFile(key, key, "/", 0, 1, "") for key in ("pinned", "wanted", "old", "new")
    }
    for now, copy in enumerate(copies.values()):
        assert cache.make_room(1, (), may_evict_wanted=False)
        cache.add(copy, now)
    cache.pin(copies["pinned"])
    assert not cache.make_room(3, {"wanted"}, may_evict_wanted=False)
    assert not cache.make_room(4, {"wanted"}, may_evict_wanted=True)
    assert removed == []
    assert cache.make_room(3, {"wanted"}, may_evict_wanted=True)
    assert removed == ["old", "new", "wanted"]


def test_a_masters_death_stops_no_transfer_that_a_task_waits_for():
    cluster = JobCluster(racks(2, 4), cpus=1)
    home = cluster.seatless()[0]
    job = cluster.submit(
        on(*(n for n in cluster.hosts if n != home)), 7, 1, inputs=cluster.registered([home], G)
    )
    cluster.seconds_until(lambda: len(cluster.leases(job)) == 7)
    cluster.sleep(1)
    master = cluster.job(job)["master"]
    assert master != home
    cluster.schedulers.crash(master)
    cluster.sleep(20)
    assert cluster.finish(job, 900)["succeeded"] == 7


def test_a_node_whose_disk_fails_is_kept_off(monkeypatch):
    def do(driver, request, done, as_usual=SimStagingDriver.do):
        if isinstance(request, io_requests.CreateTaskFolder) and driver._host.name == "r2n2":
            driver._clock.at(
                cluster.now, done, io_requests.IoFailure("no space", is_node_fault=True)
            )
        else:
            as_usual(driver, request, done)

    monkeypatch.setattr(SimStagingDriver, "do", do)
    cluster = small()
    assert run(cluster, cluster.archived(1), 60, 5, output="/results")["succeeded"] == 60


def test_a_job_gets_its_first_input_although_others_keep_every_slot_and_disk_busy():
    cluster = small()
    cluster.submit(need("c"), 3000, 0.5, inputs=cluster.registered(list(cluster.hosts)))
    cluster.sleep(10)
    assert cluster.finish(cluster.submit(need(), 1, 1, inputs=cluster.archived(1)), 20)["succeeded"]


def test_tasks_dont_evict_each_others_copies_while_a_slow_source_is_checked(monkeypatch):
    def do(driver, request, done, as_usual=SimStagingDriver.do):
        delay_s = 0.6 * isinstance(request, io_requests.StatSource)
        driver._clock.at(cluster.now + delay_s, as_usual, driver, request, done)

    monkeypatch.setattr(SimStagingDriver, "do", do)
    cluster = small(cache=150 * M)
    assert run(cluster, cluster.archived(4), 1, 5, on("r1n1"))["succeeded"] == 4
    assert set(cluster.storage.remote_reads.values()) == {1}


def test_a_changed_file_comes_from_its_home_however_many_stale_copies_are_nearer():
    cluster = JobCluster({"/r1": "r1n[1-2]", "/r2": "r2n[1-12]"}, cpus=1)
    inputs = cluster.registered(["r1n1"], 10 * M)
    run(cluster, inputs, 12, 30, on("/r2"))
    cluster.storage.by_host["r1n1"].files[inputs[0].source].generation = 2
    assert run(cluster, inputs, wanted=on("r2n1"))["state"] == "succeeded"
    assert cluster.reads[-1][1] == 2
