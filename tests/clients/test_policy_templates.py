"""`policy check`, `plan` and `set`, with templates and the keys that came with them."""

import pytest

from rackbank.banking.policy_warnings import change_warnings, policy_warnings
from rackbank.clients import BadInput, check_policy, policies, what_if
from rackbank.policy.changes import changes_between, describe_change, set_class_keys
from rackbank.policy.file import parse_policy

LABS = """# Labs
[classes.bio]
share = 3
half_life = "7d"
match = { groups = ["bio"] }
[classes."bio/{user}"]
max = 50
max_over = "10m"
[classes."bio/head"]
share = 2
[classes.guests]
[classes."guests/{group}/{user}"]
"""


def parsed(text):
    return parse_policy(text, "policy")


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "policy.toml").write_text(LABS)
    return path


def leaves(file, **demand):
    data = check_policy(file, 100, demand)
    assert data["warnings"] == []
    return {each["name"]: each["cpus"] for each in data["classes"] if each["leaf"]}


def test_a_template_counts_as_one_instance_until_some_are_named(file):
    assert leaves(file) == {"bio/{user}": 25, "bio/head": 50, "guests/{group}/{user}": 25}
    named = leaves(file, **{"bio/ana": 99, "bio/DOM\\bo": 3, "guests/x/cy": 99})
    assert named == {"bio/head": 48, "bio/DOM%5Cbo": 3, "bio/ana": 24, "guests/x/cy": 25}
    assert leaves(file, **{"bio/{user}": 0, "bio/head": 5})["guests/{group}/{user}"] == 95
    with pytest.raises(BadInput, match='use one such as "bio/USER"'):
        leaves(file, bio=1)
    with pytest.raises(BadInput, match="has no class"):
        leaves(file, **{"bio/{usr}": 1})


def changed(name, text=LABS, **keys):
    edited = set_class_keys(text, name, keys, create=False)
    assert "# Labs" in edited
    return [describe_change(each) for each in changes_between(parsed(text), parsed(edited))], edited


def test_setting_a_key_of_an_instance_makes_an_exception():
    lines, text = changed("bio/ana", node_memory_max="16G", max="none")
    assert lines == ["bio/ana added"]
    ana = parsed(text).find("bio/ana")
    assert (str(ana.node_memory_max), ana.cap(400)) == ("16G", 400)
    assert changed("bio/ana", text, max=None)[0] == ["bio/ana max 100% -> 50"]


def test_the_keys_of_a_template_and_of_the_top_level_can_be_set():
    assert changed("bio/{user}", max="none")[0][0] == (
        "bio/{user} max 50 -> unset, max_over 10m -> unset"
    )
    lines, text = changed("/", half_life="2h")
    assert lines == ["[top level] half_life 2h"]
    assert changed("/", text, half_life="none")[0] == ["[top level] half_life 2h -> unset"]
    with pytest.raises(BadInput, match="takes only --half-life"):
        changed("/", share=2)


def test_only_a_template_that_goes_is_warned_of():
    without_head = parsed(LABS.replace('[classes."bio/head"]\nshare = 2\n', ""))
    assert change_warnings(parsed(LABS), without_head) == []
    (warning,) = change_warnings(without_head, parsed(LABS.partition("[classes.guests]")[0]))
    assert '"guests/{group}/{user}" counts as unmanaged' in warning


def test_an_exception_repeats_none_of_its_templates_warnings():
    text = '[classes."{group}/{user}"]\nhalf_life = "1h"\n[classes.bio]\n[classes."bio/head"]'
    assert len(policy_warnings(parsed(text), 100)) == 1


def test_a_plan_predicts_the_instances_that_have_work(monkeypatch, tmp_path):
    demand = {"ana": 8, "bo": 8}
    answers = {
        "GetDocuments": {"policy": {"version": 1, "text": '[classes."{user}"]'}},
        "VetEverywhere": {},
        "GetShares": {
            "capacity": 8,
            "mode": "banking",
            "classes": [{"name": name, "demand": cpus} for name, cpus in demand.items()],
        },
        "GetBreakdown": {
            "rows": [{"name": "n1", "capacity": 8, "demand": demand, "usage": {"ana": 4, "bo": 4}}],
            "unreached": [],
        },
    }
    for module in (policies, what_if):
        monkeypatch.setattr(module, "ask", lambda _, request, **__: answers.get(request))
    monkeypatch.setattr(policies, "await_tree", lambda _: None)
    monkeypatch.setattr(what_if, "READINGS", 1)
    text = '[classes.u]\n[classes."u/{user}"]\n[classes."u/bo"]\nshare = 3'
    rows = {r["name"]: r for r in policies.PolicyChange(tmp_path, text, "new").plan()["classes"]}
    assert list(rows) == ["u", "u/bo", "u/ana", "ana", "bo"]
    assert (rows["bo"]["counts_as"], rows["bo"]["usage"]) == ("u/bo", 4)
    assert rows["u/bo"]["after"] == {"fraction": 0.75, "target": 6}
    assert rows["u/ana"]["predicted"] == pytest.approx(2, rel=0.01)
