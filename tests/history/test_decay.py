"""Decayed usage from a node's hours."""

import math

from pytest import approx  # noqa: PT013

from rackbank.agents.history.decay import decayed_usage
from tests.history.nodes import Node


def test_history_gives_what_the_ledger_would_have_counted(tmp_path):
    node, half_life = Node(tmp_path), 7200
    node.work(half_life, web=2)
    node.work(half_life, batch=1)
    node.work(1800, batch=1)
    steady = half_life / math.log(2)
    assert decayed_usage(node.writer.hours, half_life, node.at) == approx(
        {"web": steady * 0.5**1.25, "batch": steady * (1 - 0.5**1.25)}
    )
