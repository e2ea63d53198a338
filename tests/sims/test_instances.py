"""Instances of templates, in the whole simulator."""

import pytest
from pytest import approx  # noqa: PT013

from benchmarks.simulated.common import run
from rackbank.banking import reports
from rackbank.policy.classes import Policy
from rackbank.sims.algorithm import ALGORITHMS
from rackbank.sims.run import Simulation, algorithm_factory, summarise
from rackbank.sims.scenario import reader
from tests.sims.test_tenants import cluster

LABS = 'classes.bio.share = 3; classes."{group}/{user}".share = 1'


def test_users_get_the_same_however_many_nodes_they_use():
    text = cluster(
        'classes."{user}".share = 1',
        'class = "ana"; cpus = 16',
        'class = "bo"; cpus = 16; nodes = "n1"',
        nodes=2,
    )
    # bo is due a whole node, less ana's node_min of a quarter.
    assert run(text).samples[-1].usage == approx({"ana": 20, "bo": 12}, rel=0.01)


def test_a_lab_is_divided_among_its_busy_users_on_all_nodes():
    crowd = [f'class = "bio/u{n}"; cpus = 16; nodes = "n[1-3]"' for n in range(11)]
    alone = 'class = "bio/ana"; cpus = 16; nodes = "n4"'
    usage = run(cluster(LABS, *crowd, alone, 'class = "chem/bo"; cpus = 16')).samples[-1].usage
    # bo keeps a node_min of 2 CPUs on each crowded node. ana and bo share the rest 4 to 16.
    assert usage["bio/u3"] == approx(42 / 11, rel=0.02)
    assert (usage["bio/ana"], usage["chem/bo"]) == approx((4.4, 17.6), rel=0.02)


def test_a_new_user_has_a_full_share_from_the_first_period():
    crowd = [f'class = "bio/u{n}"; cpus = 16' for n in range(3)]
    text = cluster(LABS, *crowd, 'at = 10; class = "bio/new"; cpus = 16', nodes=2)
    first, _, third, *_ = (each.usage["bio/new"] for each in run(text).samples if each.t > 10)
    assert first >= 8
    assert third == approx(8, rel=0.02)


def test_a_max_holds_for_each_instance():
    loads = [f'class = "{name}"; cpus = 16' for name in ("ana", "bo", "head")]
    text = cluster('classes."{user}".max = 5; classes.head.max = 9', *loads)
    assert run(text).samples[-1].usage == approx({"ana": 5, "bo": 5, "head": 9}, rel=0.02)


def test_the_ideal_follows_past_use_and_a_bucket():
    hog, late = 'class = "ana"; cpus = 16', 'at = 10; class = "bo"; cpus = 16'
    result = run(cluster('classes."{user}" = {}', hog, late, more='half_life = "1h"', duration=12))
    assert result.samples[-1].ideal["bo"] > 1.5 * result.samples[-1].ideal["ana"]
    assert result.samples[-1].usage == approx(result.samples[-1].ideal, rel=0.1)

    samples = run(cluster('classes."{user}" = { max = 8, max_over = "30s" }', hog)).samples
    assert (samples[5].ideal["ana"], samples[-1].ideal["ana"]) == approx((64, 8))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_algorithm_runs_instances_that_come_and_go(algorithm):
    loads = [f'class = "{name}"; cpus = 16' for name in ("bio/ana", "bio/gone", "chem/cy")]
    loads += ['at = 2; class = "bio/gone"; cpus = 0', 'at = 3; class = "bio/bo"; cpus = 16']
    text = cluster(f'{LABS}; classes."chem/{{user}}".max = 8', *loads, duration=12)
    expected = {"bio/ana": 28, "bio/bo": 28, "bio/gone": 0, "chem/cy": 8}
    assert run(text, algorithm).samples[-1].usage == approx(expected, abs=0.6)


def test_of_very_many_instances_only_the_busy_are_sampled_or_kept(monkeypatch):
    monkeypatch.setattr(reader, "CLASSES_MAX", 5)
    loads = [f'at = {n + s}; class = "u{n}"; cpus = {1 - s}' for n in range(8) for s in (0, 1)]
    text = cluster('classes."{user}" = {}', *loads, 'class = "ana"; cpus = 1', duration=14)
    simulation = Simulation(reader.parse_scenario(text, "many"), algorithm_factory("banking"))
    samples = list(simulation.periods())
    assert samples[6].usage == approx({"ana": 4, "u3": 4})
    assert list(simulation.world.hosts["n1"].machine.demand()) == ["ana"]
    assert summarise(simulation.result).long_run_error == approx(0, abs=1e-6)


@pytest.mark.parametrize(
    ("classes", "named", "leaves"),
    [
        (LABS, "", ["g1/u7", "g1/u8", "g2/u9"]),
        (LABS, 'classes = ["bio"]', ["bio/u7", "bio/u8", "bio/u9"]),
        ('classes."{group}" = {}', 'classes = ["{group}"]', ["g1", "g2"]),
    ],
)
def test_the_users_of_a_trace_play_as_instances(tmp_path, classes, named, leaves):
    jobs = [(0, 7, 1), (0, 8, 1), (0, 9, 2), (500, 10, 2)]
    lines = [
        f"1 {at} 0 60 2 -1 -1 2 -1 -1 1 {user} {group} -1 1 -1 -1 -1" for at, user, group in jobs
    ]
    (trace := tmp_path / "log.swf").write_text("\n".join(lines))
    text = cluster(classes, f'file = "{trace}"; {named}', kind="traces", duration=2)
    usage = run(text).samples[-1].usage
    assert (sorted(usage), sum(usage.values())) == (leaves, approx(6))


def test_a_trace_without_users_says_so(tmp_path):
    (trace := tmp_path / "log.tsv").write_text("job0\t0\t0\t1000\t0\t0\n")
    text = cluster('classes."{user}" = {}', f'file = "{trace}"', kind="traces")
    (warning,) = reader.parse_scenario(text, "swim").warnings()
    assert '"no~owner"' in warning


def test_jobs_run_in_the_instances_that_a_scenario_names():
    jobs = [f'at = 3; class = "bio/{n}"; tasks = 4; cpus = 1; seconds = 3' for n in ("ana", "bo")]
    result = run(cluster(LABS, *jobs, kind="submit", nodes=2, duration=12))
    assert [job.succeeded for job in result.jobs] == [4, 4]
    assert {"bio/ana": 4, "bio/bo": 4} in [approx(each.usage) for each in result.samples]


def test_instances_beyond_the_limit_keep_their_local_plain_weights(monkeypatch):
    monkeypatch.setattr(reports, "ROWS_MAX", 3)
    loads = [f'class = "u{n}"; cpus = {16 - n}' for n in range(5)]
    usage = run(cluster('classes."{user}" = {}', *loads, nodes=2)).samples[-1].usage
    assert usage == approx(dict.fromkeys(usage, 32 / 5), rel=0.05)
    rows = {f"u{n}": (1.0, float(n), 1.0) for n in range(5)}
    total = reports.sum_reports([reports.UsageReport(8.0, rows)])
    assert (sorted(total.loads), total.capacity) == (["u2", "u3", "u4"], 6)
    assert total.unmanaged == {reports.BEYOND_LIMIT: 2}


def test_under_steady_load_no_member_builds_a_tree(monkeypatch):
    text = cluster(LABS, 'class = "bio/ana"; cpus = 16', 'class = "bio/bo"; cpus = 16', duration=8)
    simulation = Simulation(reader.parse_scenario(text, "steady"), algorithm_factory("banking"))
    for sample in simulation.periods():
        if sample.t == 5:
            monkeypatch.setattr(Policy, "with_classes", lambda *_: pytest.fail("built a tree"))
