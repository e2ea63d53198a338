from rackbank.agents.jobs.leases import stored_leases


def test_a_lease_that_a_killed_agent_left_half_made_is_removed(tmp_path):
    for name in ("a-1.draft", "a-2.new", "a-3.sock"):
        (tmp_path / name).touch()
    assert list(stored_leases(tmp_path)) == []
    assert list(tmp_path.iterdir()) == []
