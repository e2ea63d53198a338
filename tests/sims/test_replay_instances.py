"""Predictions, replays and exports under templates, past use and `max_over`."""

import pytest
from pytest import approx  # noqa: PT013

from rackbank.policy.file import parse_policy
from rackbank.policy.owners import Account, Owner
from rackbank.sims.replay import export, prediction
from rackbank.sims.replay.class_mapping import changed_matches, map_classes
from rackbank.sims.replay.prediction import NodeLoad, predict_usage
from rackbank.sims.scenario.reader import parse_scenario
from tests.sims.test_replay import GAP, node, policy, recording, replayed, toml

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
USERS = {"{user}": ""}
BIO = {"bio": "", "bio/{user}": ""}
EVERYONE = 'match = { users = ["*"] }'


@pytest.mark.parametrize(
    ("before", "after", "name", "leaf"),
    [
        (BIO, BIO | {"bio/ana": "share = 2"}, "bio/ana", "bio/ana"),
        (USERS, BIO, "ana", "bio/ana"),
        (USERS, BIO, "DOM%5Cana", "bio/DOM%5Cana"),
        (USERS, BIO, "uid~1007", "bio/uid~1007"),
        (BIO, USERS, "bio/ana", "ana"),
        (BIO, {"bio": ""}, "bio/ana", "bio"),
        (BIO, {"web": ""}, "bio/ana", "bio/ana"),
        ({"bio": ""}, BIO, "bio", "bio/no~owner"),
        ({"bio": "", "bio/ana": ""}, BIO, "bio/ana", "bio/ana"),
        ({"{group}/{user}": ""}, USERS, "lab/ana", "ana"),
        ({"{group}/{user}": ""}, {"{group}": ""}, "lab/ana", "lab"),
        ({"{group}/{user}": ""}, {"u": "", "u/{group}/{user}": ""}, "lab/ana", "u/lab/ana"),
        ({"{group}": ""}, {"{group}/{user}": ""}, "lab", "lab/no~owner"),
        ({"{namespace}": ""}, {"k": "", "k/{namespace}": ""}, "team-a", "k/team-a"),
        ({"{account}/{user}": ""}, USERS, "genes/ana", "ana"),
        ({"{account}/{user}": ""}, {"{account}": ""}, "genes/ana", "genes"),
        (BIO, {"u": "", "u/bio": "", "u/bio/{user}": "", "u/{user}": ""}, "bio/bo", "u/bio/bo"),
    ],
)
def test_an_instances_work_follows_its_owner(before, after, name, leaf):
    assert map_classes([name], policy(before), policy(after), adopting=False) == {name: leaf}


def test_users_go_where_the_new_policy_would_adopt_their_logins():
    before = policy({"{user}": EVERYONE})
    labs = {f"{lab}/{{user}}": f'match = {{ groups = ["{lab}"] }}' for lab in ("bio", "chem")}
    after = policy({"bio": "", "chem": ""} | labs)
    directory = {
        "ana": Owner(Account(1001, "ana"), (Account(1, "ana"), Account(2, "bio"))),
        "cy": Owner(Account(1002, "cy"), (Account(3, "chem"),)),
    }
    mapped = map_classes(
        ["ana", "cy", "left"], before, after, adopting=True, find_user=directory.get
    )
    assert mapped == {"ana": "bio/ana", "cy": "chem/cy", "left": "left"}


PODS, JOBS = 'match.namespaces = ["*"]', 'match.slurm_partitions = ["*"]'


@pytest.mark.parametrize(
    ("before", "after", "name", "leaf"),
    [
        ({"{namespace}": PODS}, {"k": PODS, "k/{namespace}": ""}, "a", "k/a"),
        ({"{namespace}": PODS}, {"{namespace}": PODS, "w": 'match.namespaces = ["a"]'}, "a", "w"),
        ({"w": 'match.namespaces = ["a"]'}, {"{namespace}": PODS}, "w", "a"),
        ({"{account}/{user}": JOBS}, {"{user}/{account}": JOBS}, "genes/ana", "ana/genes"),
        ({"j": JOBS, "j/{user}": ""}, {"j": JOBS, "j/{user}": "", "p": EVERYONE}, "j/ana", "j/ana"),
    ],
)
def test_pods_and_jobs_follow_their_owners_and_not_anyones_logins(before, after, name, leaf):
    find_user = {"ana": Owner(Account(1001, "ana"))}.get
    mapped = map_classes([name], policy(before), policy(after), adopting=True, find_user=find_user)
    assert mapped == {name: leaf}


def test_a_templates_match_moves_as_a_classes_does():
    before = policy({"{user}": EVERYONE})
    after = policy({"a": EVERYONE, "a/{user}": "", "b": "", "b/{user}": ""})
    assert map_classes(["ana"], before, after, adopting=True) == {"ana": "a/ana"}
    assert changed_matches(before, after) == []


def test_a_replay_divides_each_minute_among_those_busy_in_it():
    minutes = [{"ana": 8, "bo": 8}, {"ana": 8, "cy": 8, "di": 8, "ed": 8}]
    after = policy({"u": "", "u/{user}": "", "u/ana": "share = 3"})
    _, rows = replayed(recording(node("n1", *minutes)), policy(USERS), after)
    assert rows["ana"]["before"] == approx((1 / 2 + 1 / 4) / 2, abs=0.002)
    assert rows["u/ana"]["after"] == approx((3 / 4 + 1 / 2) / 2, abs=0.002)
    assert rows["u/bo"]["worst"]["loss"] == approx(2, abs=0.02)


def test_a_replay_makes_a_hog_yield_and_forgets_over_a_gap():
    after = parse_policy('half_life = "2h"\n' + toml(USERS), "after")

    def newcomers_cpus(gap):
        minutes = [{"hog": 8}] * 120 + [GAP] * gap + [{"hog": 8, "new": 8}] * 4
        _, rows = replayed(recording(node("n1", *minutes)), policy(USERS), after)
        return rows["new"]["after"] * 8 * 124 / 4

    assert newcomers_cpus(0) == approx(0.79 * 8, abs=0.15)
    assert newcomers_cpus(3000) == approx(0.5 * 8, abs=0.6)


def test_a_replay_spends_and_refills_a_bucket():
    minutes = [{"ana": 8}] * 100 + [{}] * 5 + [{"ana": 8}] * 95
    after = policy({"{user}": 'max = 2; max_over = "10m"'})
    _, rows = replayed(recording(node("n1", *minutes)), policy(USERS), after)
    assert rows["ana"]["after"] * 8 * 200 == approx(2 * 200 + 2 * 10, rel=0.005)


def test_a_prediction_is_for_the_long_run():
    tried = policy({"{user}": 'max = 2; max_over = "1d"', "head": "max = 5"})
    usage = predict_usage(tried, [NodeLoad(16, {"ana": 16, "head": 16})])
    assert usage == approx({"ana": 2, "head": 5}, rel=0.02)


def test_a_sample_of_the_nodes_keeps_every_user(monkeypatch):
    monkeypatch.setattr(prediction, "LOADS_MAX", 10)
    nodes = [NodeLoad(8, {"small": 0.1, f"u{n}": 8}) for n in range(30)]
    sample = prediction.sample_nodes(nodes)
    assert sum(len(each.demand) for each in sample) == 60


def test_an_export_keeps_instances_and_shortens_the_policys_times():
    recorded = recording(node("n1", {"bio/ana": 8}, {"bio/bo": 8}))
    exported = export.export_scenario(recorded, policy(BIO | {"bio": 'half_life = "1h"'}))
    scenario = parse_scenario(exported.text, "export")
    assert (list(scenario.sampled.leaves), exported.left_out) == (["bio/ana", "bio/bo"], [])
    assert scenario.policy.half_life("bio") == 600
