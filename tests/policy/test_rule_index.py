"""`RuleIndex` finds what trying every rule would, and tries few."""

from hypothesis import given
from hypothesis import strategies as st

from rackbank.policy import match_rules
from rackbank.policy.match_rules import MatchRule, RuleIndex, glob_matches
from rackbank.policy.workloads import Pod


def joined(separator, *pieces):
    return st.lists(st.sampled_from(pieces), min_size=1, max_size=4).map(separator.join)


GLOBS = joined("", "a", "b", "/", "*", "?", "[ab]", "[")
SELECTORS = joined(",", "k=a", "k==b", "k=a*", "k!=a", "k", "!k", "j=", " j = a ")
LABELS = st.dictionaries(st.sampled_from("jk"), st.sampled_from(["", "a", "b", "ab"]))


@given(st.lists(GLOBS, max_size=12), joined("", "a", "b", "/", "["))
def test_every_glob_that_matches_is_found(globs, name):
    rules = [MatchRule("c", "users", each) for each in globs]
    expected = {rule for rule in rules if glob_matches(name, rule.pattern)}
    assert set(RuleIndex(rules).find([("users", name), ("groups", "a")])) == expected


@given(st.lists(SELECTORS, max_size=12), LABELS)
def test_every_selector_that_matches_is_found(selectors, labels):
    rules = [MatchRule("c", "pod_labels", each) for each in selectors]
    pod = Pod("n", labels=tuple(labels.items()))
    assert set(RuleIndex(rules).find([], pod)) == {r for r in rules if pod.is_selected(r.written)}


def test_of_many_teams_rules_only_one_teams_are_tried(monkeypatch):
    kinds = {"cgroups": "*/team{}-*", "pod_labels": "tier,team={}"}
    rules = [MatchRule(f"c{n}", k, text.format(n)) for n in range(100) for k, text in kinds.items()]
    monkeypatch.setattr(match_rules, "glob_matches", lambda *_: True)
    monkeypatch.setattr(Pod, "is_selected", lambda *_: True)
    tried = RuleIndex(rules).find([("cgroups", "/a/team7-x")], Pod("n", labels=(("team", "7"),)))
    assert [rule.service_class for rule in tried] == ["c7", "c7"]
