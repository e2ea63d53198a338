"""`adopt plan --nodes`, against a stand-in for the local agent."""

import pytest

from rackbank.clients import adoption


@pytest.mark.parametrize(("state", "problem"), [("left", "it has left"), ("dead", "it is dead")])
def test_a_member_that_is_gone_is_not_asked(monkeypatch, tmp_path, state, problem):
    status = {"members": [{"name": "n1", "state": state, "manager_only": False}]}
    monkeypatch.setattr(adoption, "ask", lambda _, kind: {"GetStatus": status}[kind])
    assert adoption._query_nodes(tmp_path, "n1", {}) == {"n1": {"problem": problem}}
