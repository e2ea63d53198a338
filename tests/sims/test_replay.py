"""Predictions, replays and exports, held against the whole simulator and against arithmetic."""

import math
import random
from array import array

import numpy as np
import pytest

from rackbank.banking.water_filling import water_fill
from rackbank.clients import BadInput
from rackbank.policy.file import parse_policy
from rackbank.sims.replay import comparison, export, prediction, vectorized
from rackbank.sims.replay.class_mapping import changed_matches, map_classes
from rackbank.sims.replay.prediction import NodeLoad
from rackbank.sims.replay.recording import NodeMinutes, Recording, classes_in
from rackbank.sims.run import algorithm_factory, simulate
from rackbank.sims.scenario.reader import parse_scenario

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
START = 1_800_000_000
GAP = None


def toml(classes):
    return "".join(
        f'[classes."{n}"]\n{keys.replace("; ", chr(10))}\n' for n, keys in classes.items()
    )


def policy(classes):
    return parse_policy(toml(classes), "policy")


def shares(**by_class):
    return policy({name: f"share = {share}; node_min = 0" for name, share in by_class.items()})


def scattered(names, count, seed):
    """Nodes of three sizes; each class is on a part of them, and wants much or little."""
    rng = random.Random(seed)
    parts = {name: rng.uniform(0.25, 1) for name in names}
    return [
        NodeLoad(
            cpus := rng.choice([8, 16, 32]),
            {
                name: cpus * rng.choice([1, rng.random(), rng.random() ** 3])
                for name in names
                if rng.random() < parts[name]
            },
        )
        for _ in range(count)
    ]


def stepped(tried, names, nodes):
    capacity = np.array([[node.capacity for node in nodes]], "f")
    demand = np.array([[[node.demand.get(name, 0) for node in nodes]] for name in names], "f")
    usage = vectorized.settled_usage(tried, names, capacity, demand)
    assert (usage.sum(0) <= capacity * 1.001).all()
    assert (usage <= demand * 1.001).all()
    return dict(zip(names, usage.sum((1, 2)).tolist(), strict=True))


def played(text):
    return simulate(parse_scenario(text, "scenario"), algorithm_factory("banking")).samples


def simulated(classes, nodes):
    """By members that form a tree over the simulated network: the mean of the last 15 s of 30."""
    text = "duration = 30\n" + toml(classes)
    for at, node in enumerate(nodes):
        text += f'[[nodes]]\nnames = "n{at}"\nlocation = "/r{at % 3}"\ncpus = {node.capacity}\n'
        for name, cpus in node.demand.items():
            text += f'[[demand]]\nclass = "{name}"\nnodes = "n{at}"\ncpus = {cpus}\n'
    samples = played(text)[30:]
    return {name: sum(s.usage[name] for s in samples) / 30 for name in samples[0].usage}


def assert_within(points, found, expected, nodes):
    margin = points / 100 * sum(node.capacity for node in nodes)
    assert dict.fromkeys(expected, 0) | found == pytest.approx(expected, abs=margin)


CASES = {
    "placement": {"a": "share = 60", "b": "share = 30", "c": "share = 10"},
    "nested": {"a": "", "b": "share = 2", "b/x": "share = 3", "b/y": "", "b/y/p": "", "b/y/q": ""},
    "min": {"a": "share = 9", "b": "share = 5", "c": 'min = "30%"', "d": "min = 20"},
    "max": {"a": 'share = 9; max = "20%"', "b": "share = 2", "c": "max = 15", "d": ""},
    "parent's max": {"a": "", "b": 'share = 5; max = "25%"', "b/x": "share = 2", "b/y": ""},
    "node_min": {"a": "share = 9; node_min = 0", "b": 'node_min = "45%"', "c": "share = 3"},
    "share of 0": {"a": "share = 3", "b": "", "c": "share = 0"},
    "all at once": {
        "a": 'share = 4; node_min = "20%"',
        "b": 'min = "35%"',
        "b/x": 'max = "10%"',
        "b/y": "",
        "c": 'share = 6; max = "15%"',
        "d": "node_min = 0",
    },
}


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize("case", CASES)
def test_prediction_and_replay_are_within_a_point_of_the_whole_simulator(case, seed):
    tried = policy(CASES[case])
    nodes = scattered(tried.leaves, 12, seed)
    expected = simulated(CASES[case], nodes)
    assert_within(
        1,
        prediction.predict_usage(tried, prediction.merge_similar_nodes(tried, nodes)),
        expected,
        nodes,
    )
    assert_within(1, stepped(tried, list(tried.leaves), nodes), expected, nodes)


@pytest.mark.parametrize("case", CASES)
def test_the_numpy_model_is_within_a_point_of_the_node_controller(case):
    tried = policy(CASES[case])
    nodes = scattered(names := list(tried.leaves), 20, 3)
    assert_within(1, stepped(tried, names, nodes), prediction.predict_usage(tried, nodes), nodes)


@pytest.mark.parametrize("case", ["placement", "share of 0", "min", "max"])
def test_prediction_and_replay_agree_on_work_that_has_no_class(case):
    tried = policy(CASES[case])
    nodes = scattered(names := [*tried.leaves, "gone"], 12, 4)
    assert_within(1, stepped(tried, names, nodes), prediction.predict_usage(tried, nodes), nodes)


@pytest.mark.parametrize("capped", [False, True])
def test_the_numpy_model_gives_each_of_many_tenants_what_the_node_controller_does(capped):
    rng, classes, nodes = random.Random(5), {}, [NodeLoad(32, {}) for _ in range(16)]
    for number in range(40):
        cap = f'; max = "{rng.uniform(0.5, 3):.1f}%"' if capped and number % 4 == 0 else ""
        classes[f"t{number}"] = f"share = {rng.choice([1, 2, 5, 10])}{cap}"
        for each in rng.sample(nodes, rng.choice([1, 2, 4, 8])):
            each.demand[f"t{number}"] = 32 * rng.choice([1, rng.random(), rng.random() ** 3])
    tried = policy(classes)
    expected = prediction.predict_usage(tried, nodes)
    assert stepped(tried, list(classes), nodes) == pytest.approx(expected, rel=0.025)


@pytest.mark.parametrize("case", ["min", "max", "parent's max", "all at once"])
def test_merged_nodes_predict_what_the_nodes_would_do_apart(case):
    tried = policy(CASES[case])
    kinds = zip(scattered(tried.leaves, 8, 5), [1, 40, 3, 10] * 2, strict=True)
    nodes = [each for each, count in kinds for _ in range(count)]
    found = prediction.predict_usage(tried, prediction.merge_similar_nodes(tried, nodes))
    assert_within(0.2, found, stepped(tried, list(tried.leaves), nodes), nodes)


def test_a_staged_rollout_meets_a_min_on_its_banking_nodes_and_a_max_on_all():
    nodes = [NodeLoad(8, {"a": 8, "b": 8}, static) for static in (False, False, True)]
    tried = policy({"a": "min = 9; node_min = 0", "b": "share = 4; node_min = 0"})
    assert prediction.predict_usage(tried, nodes) == pytest.approx({"a": 9, "b": 15}, abs=0.05)
    nodes[2] = NodeLoad(8, {"a": 8}, static=True)
    found = prediction.predict_usage(policy({"a": "max = 3", "b": "node_min = 0"}), nodes)
    assert found["a"] == pytest.approx(3, abs=0.05)


def test_filling_many_nodes_at_once_is_filling_each():
    rng = np.random.default_rng(1)
    weights = (10 ** rng.uniform(-12, 2, (7, 1, 300))).astype("f")
    floors, limits = (rng.random((2, 7, 1, 300)) ** 3 * [[[[1]]], [[[8]]]]).astype("f")
    found = vectorized.water_fill_nodes(np.full((1, 300), 8, "f"), weights, floors, limits)
    for node in range(300):
        bids = list(zip(*(a[:, 0, node].tolist() for a in (weights, floors, limits)), strict=True))
        assert found[:, 0, node].tolist() == pytest.approx(water_fill(8, bids), abs=0.001)


def test_static_nodes_keep_plain_weights():
    def usage(static):
        nodes = [NodeLoad(8, {"a": 8, "b": 8}, static), NodeLoad(8, {"a": 8}, static)]
        return prediction.predict_usage(shares(a=3, b=1), nodes)

    assert usage(static=True) == pytest.approx({"a": 14, "b": 2}, abs=0.05)
    assert usage(static=False) == pytest.approx({"a": 12, "b": 4}, abs=0.05)


@pytest.mark.slow
def test_a_sample_stands_for_a_large_cluster_and_keeps_a_rare_class():
    tried = policy(CASES["all at once"] | {"rare": ""})
    nodes = scattered(list(tried.leaves)[:-1], 5000, 1)
    nodes[77] = NodeLoad(8, {"rare": 2})
    merged = prediction.merge_similar_nodes(tried, nodes)
    assert prediction.needs_sampling(merged)
    few = prediction.sample_nodes(merged)
    assert len(few) < len(nodes) / 5
    found = prediction.predict_usage(tried, few)
    assert_within(1, found, stepped(tried, list(tried.leaves), nodes), nodes)
    assert found["rare"] == pytest.approx(2)


def test_work_follows_the_leaf_that_inherits_it_or_its_match():
    match = 'match = { units = ["nginx.service"] }'
    before = policy({"web": match, "b": "", "b/x": "", "b/y": "", "split": "", "gone": ""})
    after = policy({"www": match, "b": "", "b/x": "", "split": "", "split/p": "", "split/q": ""})
    leaves = {"web": "www", "b/x": "b/x", "b/y": "b/x", "split": "split/p", "gone": "gone"}
    assert map_classes(before.leaves, before, after, adopting=True) == leaves
    assert map_classes(before.leaves, before, after, adopting=False) == leaves | {"web": "web"}
    assert changed_matches(before, after) == []
    assert changed_matches(before, policy({"web": match.replace("nginx", "*")})) == ["web"]


def node(name, *minutes, cpus=8):
    """Each minute is a demand by class, or a gap. The usage is that of equal weights."""
    made = NodeMinutes(name, "/r1", cpus, array("f", [cpus] * len(minutes)))
    for at, demand in enumerate(minutes):
        if demand is GAP:
            made.capacity[at] = math.nan
            continue
        usage = water_fill(cpus, [(1, 0, wanted) for wanted in demand.values()])
        for (leaf, wanted), used in zip(demand.items(), usage, strict=True):
            for series, amount in ((made.demand, wanted), (made.usage, used)):
                series.setdefault(leaf, array("f", [0] * len(minutes)))[at] = amount
    return made


def recording(*nodes):
    return Recording(START, len(nodes[0].capacity), list(nodes), [])


def replayed(recorded, before, after, **options):
    leaves = map_classes(classes_in(recorded), before, after, adopting=False)
    result = comparison.compare_policies(recorded, before, after, leaves, **options)
    return result, {each["name"]: each for each in result["classes"]}


BOTH, ONLY_A = {"a": 8, "b": 8}, {"a": 8}


def test_a_replay_finds_who_loses_where_and_for_how_long():
    recorded = recording(
        node("n1", *[ONLY_A] * 8),
        node("n2", BOTH, ONLY_A, BOTH, BOTH, BOTH, ONLY_A, ONLY_A, ONLY_A),
    )
    steps = []
    result, rows = replayed(
        recorded, shares(a=7, b=1), shares(a=5, b=3), progress=lambda *step: steps.append(step)
    )
    figures = [rows["b"][key] for key in ("demand", "recorded", "before", "after")]
    assert figures == pytest.approx([1 / 4, 1 / 8, 1 / 16, 3 / 16], abs=0.002)
    assert rows["a"]["worst"] == {
        "node": "n2",
        "loss": pytest.approx(4, abs=0.05),
        "peak_loss": pytest.approx(4, abs=0.05),
        "seconds": 240,
        "longest_seconds": 180,
        "longest_since": START + 120,
    }
    assert rows["b"]["worst"] is None
    assert (result["capacity"], result["coverage"], steps[-1]) == (16, 1, (8, 8))


def test_gaps_count_for_nothing_and_break_a_run_of_losses():
    recorded = recording(
        node("early", GAP, BOTH, BOTH, GAP, BOTH, GAP, GAP),
        node("late", GAP, GAP, GAP, GAP, BOTH, BOTH, GAP),
    )
    result, rows = replayed(recorded, shares(a=3, b=1), shares(a=1, b=3))
    assert (result["since"], result["until"]) == (START + 60, START + 360)
    assert (result["minutes"], result["coverage"]) == (4, 0.5)
    assert [rows["a"]["before"], rows["a"]["after"]] == pytest.approx([0.75, 0.25], abs=0.002)
    worst = rows["a"]["worst"]
    assert (worst["node"], worst["seconds"], worst["longest_seconds"]) == ("early", 180, 120)


def test_the_policy_in_force_costs_nobody_and_shows_what_banking_would_have_done():
    _, rows = replayed(recording(node("n1", BOTH)), shares(a=3, b=1), shares(a=3, b=1))
    assert rows["a"]["recorded"] == 0.5
    assert rows["a"]["before"] == rows["a"]["after"] == pytest.approx(0.75, abs=0.002)
    assert rows["a"]["worst"] is None


def test_a_replay_follows_classes_that_are_split_or_removed():
    after = policy({"a": "max = 2", "a/x": "", "a/y": "", "c": ""})
    _, rows = replayed(recording(node("n1", BOTH | {"c": 2})), shares(a=1, b=1, c=2), after)
    assert {name: row["after"] for name, row in rows.items()} == pytest.approx(
        {"a": 0.25, "a/x": 0.25, "a/y": 0, "b": 0.5, "c": 0.25}, abs=0.01
    )
    assert rows["a/x"]["before"] is None
    assert rows["a/x"]["worst"]["loss"] == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    ("minute", "used"),
    [({}, 0), ({"a": 0}, 0), ({"gone": 8}, 0), ({"(other)": 2, "a": 8}, 1), ({"(other)": 8}, 0)],
)
def test_idle_and_classless_minutes_replay(minute, used):
    after = policy({"a": "min = 1", "b": "max = 0"})
    _, rows = replayed(recording(node("n1", minute)), shares(a=1), after)
    assert rows["a"]["after"] == pytest.approx(used)


def random_demand(nodes, minutes):
    rng = random.Random(1)
    return recording(
        *(
            node(f"n{at}", *({n: rng.uniform(0, 8) for n in "abc"} for _ in range(minutes)))
            for at in range(nodes)
        )
    )


def test_processes_and_blocks_change_nothing(monkeypatch):
    arguments = random_demand(3, 240), shares(a=1, b=2, c=3), shares(a=3, b=2, c=1)
    alone, _ = replayed(*arguments)
    monkeypatch.setattr(comparison, "BLOCK_CELLS", 9 * 120)
    assert replayed(*arguments, processes=2)[0] == alone


def test_an_export_plays_as_it_replays():
    recorded = recording(
        node("n1", GAP, ONLY_A, ONLY_A, GAP, {"a": 0.03}),
        node("n2", GAP, BOTH, {"a": 8, "b/old": 1, "gone": 3}, GAP, GAP),
    )
    scenario = export.export_scenario(recorded, shares(a=5, b=3))
    assert (scenario.steps, scenario.step_minutes, scenario.left_out) == (3, 1, ["gone"])
    assert [sample.usage for sample in played(scenario.text)[19::20]] == [
        pytest.approx(usage, abs=0.02)
        for usage in ({"a": 10, "b": 6}, {"a": 15, "b": 1}, {"a": 0.03, "b": 0})
    ]


def test_an_export_merges_minutes_to_fit_and_keeps_the_mean(monkeypatch):
    monkeypatch.setattr(export, "FILE_BYTES_MAX", 20_000)
    recorded = random_demand(10, 120)
    scenario = export.export_scenario(recorded, shares(a=1, b=1, c=1))
    assert len(scenario.text) < 20_000
    assert 1 < scenario.step_minutes < 30
    read = parse_scenario(scenario.text, "export")
    held, wanted = {}, 0
    for step in range(scenario.steps):
        for table in read.file.demand:
            if table.at == step * export.STEP_S and table.service_class == "a":
                held |= dict.fromkeys(read.nodes_of(table), table.cpus)
        wanted += sum(held.values()) * min(
            scenario.step_minutes, 120 - step * scenario.step_minutes
        )
    assert wanted == pytest.approx(sum(sum(n.demand["a"]) for n in recorded.nodes), rel=0.01)

    monkeypatch.setattr(export, "FILE_BYTES_MAX", 300)
    with pytest.raises(BadInput, match="--nodes"):
        export.export_scenario(recorded, shares(a=1, b=1, c=1))


@pytest.mark.parametrize("seed", [6, 7])
def test_a_min_that_lies_between_two_plateaus_settles(seed):
    tried = policy(CASES["min"])
    nodes = scattered(list(tried.leaves), 20, seed)
    floor = 0.3 * sum(node.capacity for node in nodes)
    assert prediction.predict_usage(tried, nodes)["c"] == pytest.approx(floor, rel=0.01)
