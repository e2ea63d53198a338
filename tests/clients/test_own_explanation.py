"""Plain `explain`, which says why the caller's own work is slow."""

import json

import pytest

from rackbank.agents.daemon.own_class import own_instances
from rackbank.clients.own_explanation import describe
from rackbank.policy.file import parse_policy
from rackbank.policy.owners import Account, Owner
from tests.real import COMMAND, as_json, eventually, rackbank

G = 2**30
CALLER = {"node": "n1", "user": "ana", "class": "bio/ana", "mode": "banking", "memory_limits": {}}
USERS = [
    {"name": "ana", "class": "bio/ana", "usage": 1.0, "memory": 3.9 * G, "programs": []},
    {"name": "bo", "class": "bio/bo", "usage": 3.0, "memory": G, "programs": [{"command": "R"}]},
]


def text_for(limit, usage, demand, here=None, **caller):
    figures = {"name": "bio/ana", "leaf": True, "target": usage, "usage": usage, "demand": demand}
    found = figures | {"limit": limit, "text": "The cause. A note.", "notes": ["A note."]}
    return describe(CALLER | caller, found, [figures | (here or {})], USERS)["text"]


@pytest.mark.parametrize(
    ("limit", "usage", "demand", "mode", "verdict"),
    [
        ("demand", 0, 0, "banking", "You aren't held back. bio/ana is idle."),
        ("demand", 1, 1.05, "banking", "You aren't held back. bio/ana gets 1.00 CPUs"),
        ("none", 1, 4, "banking", "You are sharing the CPUs"),
        ("max", 1, 4, "banking", "You are held back. The cause."),
        ("past_use", 1, 4, "banking", "You are held back. The cause."),
        ("none", 1, 4, "observe", "rackbank isn't holding you back"),
        ("max", 1, 4, "released", "rackbank isn't holding you back"),
    ],
)
def test_the_verdict_follows_the_limit_and_the_mode(limit, usage, demand, mode, verdict):
    text = text_for(limit, usage, demand, mode=mode)
    assert text.splitlines()[1].startswith(verdict)
    assert text.count("A note.") == 1
    assert text.endswith("CPUs in use on n1, by user: bo 3.00 (R), ana 1.00.")


def test_a_user_who_is_short_only_on_this_node_is_told_so():
    text = text_for("demand", 40, 41, here={"usage": 1, "demand": 2})
    assert "aren't held back" not in text
    assert "On n1, it gets 1.00 CPUs and wants 2.00." in text


def test_a_memory_limit_is_named_while_it_is_enforced():
    limits = {"bio/ana": [{"class": "bio/ana", "size": 4 * G}]}
    text = text_for("demand", 1, 1, memory_limits=limits)
    assert "bio/ana may hold 4" in text
    assert "can slow you" in text
    assert "memory" not in text_for("demand", 1, 1, memory_limits=limits, mode="observe")


def test_a_users_instances_are_those_of_the_templates_that_are_open_to_them():
    labs = (f'classes.{n}.match.groups = ["{n}"]\nclasses."{n}/{{user}}".share = 1' for n in "ab")
    owner = Owner(Account(1000, "ana"), (Account(1000, "ana"), Account(7, "b")))
    assert own_instances(parse_policy("\n".join(labs), "test"), owner) == ["b/ana"]


@pytest.mark.slow
def test_real_callers_are_explained_by_the_class_that_they_are_in(up, tmp_path):
    (policy := tmp_path / "policy.toml").write_text("classes.b.share = 1")
    _, loads = up("--racks", 1, "--nodes", 1, "--policy", policy, "--cpus", 0.5)
    loads.start("b", "r1n1")
    eventually(lambda: "b" in {each["name"] for each in as_json("explain")["busiest"]["classes"]})
    assert rackbank("explain").stdout.startswith("You are in no class on r1n1")
    assert "you are in no class" in rackbank("explain", "--at=now", expect=2).stderr
    inside = json.loads(rackbank("exec", "--class=b", "--", *COMMAND, "explain", "--json").stdout)
    assert (inside["name"], inside["in_class"], inside["node"]["name"]) == ("b", True, "r1n1")

    policy.write_text('classes."{user}".node_memory_max = "50%"')
    rackbank("policy", "apply", policy)
    outside = eventually(lambda: (found := as_json("explain"))["name"] and found)
    assert not outside["in_class"]
    assert outside["memory"]["limits"][0]["class"] == outside["name"]
