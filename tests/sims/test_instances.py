"""Instances of templates, in the whole simulator."""

from pytest import approx  # noqa: PT013

from benchmarks.simulated.common import run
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
