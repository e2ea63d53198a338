"""Fifty-four agents in two rows of three racks, on a network that the kernel really breaks."""

import contextlib
import time

import pytest

from rackbank.clients import Cluster
from rackbank.common.serialization import as_dict
from tests.failures.namespaces import Namespaces
from tests.real import eventually

pytestmark = [pytest.mark.namespaces, pytest.mark.cgroups]
LOCATIONS = {
    f"w{row}r{rack}n{node}": f"/w{row}/r{rack}"
    for row in (1, 2)
    for rack in (1, 2, 3)
    for node in range(1, 10)
}


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with contextlib.ExitStack() as cleanup:
        yield Namespaces(tmp_path_factory.mktemp("namespaces"), LOCATIONS, cleanup)


@pytest.fixture(autouse=True)
def seats(rig):
    """Each test starts from one whole tree."""
    rig.drop()
    rig.start(*(name for name in LOCATIONS if name not in rig.running()))
    return rig.steady_seats()


def within(prefix):
    return [name for name in LOCATIONS if name.startswith(prefix)]


def test_a_tenth_of_all_packets_lost_deposes_nobody(rig, seats):
    rig.drop("numgen random mod 10 == 0")
    time.sleep(15)
    rig.drop()
    assert rig.steady_seats() == seats


def test_both_sides_of_a_partition_go_on_then_merge_and_flag_their_conflict(rig, seats):
    sides = within("w1r1") + within("w2r3n1"), sorted({*LOCATIONS} - {*within(("w1r1", "w2r3n1"))})
    rig.partition(sides[0])
    terms = [eventually(lambda side=side: rig.seats(side))["/"][1] for side in sides]
    for side, leaf in zip(sides, "xy", strict=True):
        document = as_dict(rig.folder.sign("policy", 2, f"[classes.{leaf}]"))
        assert rig.ask(side[-2], "Publish", document=document)["copies"] == 3
    rig.drop()
    assert rig.steady_seats()["/"][1] > max(terms)
    for name in ("w1r1n5", "w2r2n5"):
        eventually(lambda name=name: len(rig.ask(name, "GetStatus")["policy"]["conflicts"]) == 1)
    assert len({rig.ask(name, "GetDocuments")["policy"]["text"] for name in LOCATIONS}) == 1


def test_one_way_links_at_two_levels_cost_no_seat(rig, seats):
    """Each in a domain with a sibling to ask, which the root's, with its two rows, is not."""
    row = seats["/w1"][0]
    rack = next(seats[each][0] for each in ("/w1/r1", "/w1/r2") if seats[each][0] != row)
    manager = seats["/w2/r2"][0]
    node = next(name for name in within("w2r2") if name != manager)
    rig.drop(rig.traffic([rack], [row]), rig.traffic([manager], [node]))
    time.sleep(8)
    assert eventually(lambda: rig.seats(asked=row)) == seats


def test_the_root_dies_with_its_successor_and_its_whole_rack(rig, seats):
    root = seats["/"][0]
    rig.kill(*{*within(root[:4]), *(seats[domain][0] for domain in ("/w1", "/w2"))})
    after = rig.steady_seats()
    assert after["/"][1] > seats["/"][1]

    def dead():
        members = Cluster(rig.folder.path).status()["members"]
        return {member["name"] for member in members if member["state"] == "dead"}

    eventually(lambda: dead() == LOCATIONS.keys() - rig.running())


def test_the_cluster_key_rotates_under_loss_and_deposes_nobody(rig, seats):
    rig.drop("meta l4proto udp numgen random mod 10 == 0")
    assert Cluster(rig.folder.path).rotate_key()["retired"]
    rig.drop()
    assert rig.steady_seats() == seats
