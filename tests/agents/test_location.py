"""How an agent finds its own machine in a topology file."""

import socket

import pytest

from rackbank.agents.daemon.location import find_location
from rackbank.clients import BadInput


def test_only_the_manager_that_is_named_after_its_host_stands_where_the_host_does(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(socket, "gethostname", lambda: "n7")
    (racks := tmp_path / "racks.csv").write_text("n7,/r1\nn8,/r2\n")
    assert find_location(racks, (), "n7-manager", "127.0.0.1:7441", None) == "/r1"
    with pytest.raises(BadInput, match="doesn't list this machine"):
        find_location(racks, (), "n8-manager", "127.0.0.1:7441", None)
