"""Saved HDFS listings, the block index, and a node's inventory."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rackbank.clients import BadInput, Block, Failure, Host, Locations, Topology, open_storage
from rackbank.common.sizes import parse_range
from rackbank.topology.blocks import BlockIndex
from rackbank.topology.inventory import Inventory, LocalBlock, summary_contains, summary_key

POOL = "BP-1-10.9.9.9-17"


def on(*hosts):
    return "[" + ", ".join(f"DatanodeInfoWithStorage[{h}:9866,DS-1-a,DISK]" for h in hosts) + "]"


FSCK = f"""\
FSCK started by root (auth:SIMPLE) from /10.0.0.9 for path / at Mon
/d <dir>
/d/a b, 1 bytes 150 bytes, replicated: replication=3, 2 block(s):  Under replicated {POOL}:blk_1_1.
 Under replicated {POOL}:blk_2_1. Target Replicas is 3 but found 1 live replica(s).
0. {POOL}:blk_1_1 len=100 Live_repl=2  {on("10.0.0.1", "10.0.0.2")}
1. {POOL}:blk_2_1 len=50 Live_repl=1  [/row/rack 1/10.0.0.3:9866(LIVE), /r/[fd00::4]:1(CORRUPT)]

/d/coded 9 bytes, erasure-coded: policy=RS-3-2-1024k, 1 block(s):  OK
0. {POOL}:blk_-92_1 len=9 Live_repl=2  [blk_-92:{on("10.0.0.1")[1:-1]}, blk_-89:{on("dn2")[1:-1]}]

/d/empty 0 bytes, 0 block(s):  OK
/d/lost 7 bytes, 1 block(s):
/d/lost: CORRUPT blockpool {POOL} block blk_4
 MISSING 1 blocks of total size 7 B
0. {POOL}:blk_4_1 len=7 MISSING!
/d2 5 bytes, 1 block(s), OPENFORWRITE:  OK
0. blk_-5_1{{blockUCState=UNDER_CONSTRUCTION, replicas=[ReplicaUC[[DISK]DS-1:NORMAL:10.0.0.8:50010|RBW]]}} len=5 repl=1 [10.0.0.5:50010]
Status: CORRUPT
 Total size:	171 B
"""  # noqa: E501


@pytest.fixture
def listing(tmp_path):
    def listing(text, encoding="utf-8"):
        (tmp_path / "listing").write_text(text, encoding)
        return open_storage(tmp_path / "listing")

    return listing


@pytest.mark.parametrize(("newline", "encoding"), [("\n", "utf-8"), (" \r\n", "utf-16")])
def test_an_fsck_listing_of_every_kind_of_file(listing, newline, encoding):
    assert listing(FSCK.replace("\n", newline), encoding).get_block_info("/") == [
        ("/d/a b, 1 bytes", 0, 100, "replicated", ("10.0.0.1", "10.0.0.2")),
        ("/d/a b, 1 bytes", 100, 50, "replicated", ("10.0.0.3",)),
        ("/d/coded", 0, 9, "3 of 5", ("10.0.0.1", "dn2")),
        ("/d/lost", 0, 7, "replicated", ()),
        ("/d2", 0, 5, "replicated", ("10.0.0.5",)),
    ]


def test_a_folder_is_not_a_prefix_and_an_empty_file_is_not_a_missing_one(listing):
    storage = listing(FSCK)
    assert len(storage.get_block_info("/d/")) == 4
    assert storage.get_block_info("/d/empty") == []
    with pytest.raises(Failure, match='has no "/d/cod"'):
        storage.get_block_info("/d/cod")


def test_addresses_become_names_where_the_topology_knows_them(listing):
    locations = Locations(topology=Topology([Host("n1", "/r", ("10.0.0.1",))], "test"))
    (block,) = locations.get_block_info("/d/coded", storage=listing(FSCK))
    assert block.nodes == ("dn2", "n1")


def test_a_saved_webhdfs_reply_is_of_whichever_file_is_asked_for(listing):
    blocks = [{"offset": 0, "length": 4, "hosts": [], "names": ["10.0.0.1:9866"]}]
    reply = json.dumps({"BlockLocations": {"BlockLocation": blocks}})
    assert listing(f"HTTP/1.1 200 OK\n\n{reply}").get_block_info("/f") == [
        ("/f", 0, 4, "replicated", ("10.0.0.1",))
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("/f 5 bytes, 1 block(s):  OK", "doesn't say where"),
        ("/f 5 bytes, 1 block(s):  OK\n0. blk_1_1 len=5 repl=1", "doesn't say where"),
        ("\n0. blk_1_1 len=5 repl=1 [a:1]", "line 2: the line of this block's file"),
        ("/f 9 bytes, 2 block(s):\n1. blk_1_1 len=5 repl=1 [a:1]", "line 2: .* block before it"),
        ("/f 9 bytes, 2 block(s):\n0. blk_1_1 len=5 repl=1 [a:1]", "line 1: a block of this file"),
        ("/f 9 bytes, 1 block(s):\n0. blk_1_1 len=9 repl=2 [a:1, b", "line 2: a replica"),
        ("Status: HEALTHY", "lists no file"),
        ('{"RemoteException": {"exception": "StandbyException"}}', "StandbyException"),
        ('{"BlockLocations": {"BlockLocation": [{"offset": -1}]}}', "not WebHDFS's reply"),
        ('{\n"a": }', "line 2: bad JSON"),
    ],
)
def test_a_bad_listing_names_the_cause(listing, text, message):
    with pytest.raises(BadInput, match=message):
        listing(text)


spans = st.tuples(st.integers(0, 40), st.integers(0, 15))


@given(st.lists(st.tuples(st.sampled_from(["/a", "/a/b", "/a-b", "/a0"]), spans)), spans)
def test_the_index_finds_what_a_scan_would(extents, span):
    blocks = [Block(file, *at, "replicated", ()) for file, at in extents]
    start, end = span[0], sum(span)
    bytes_asked = set(range(start, end))
    assert list(BlockIndex("", blocks).overlapping("/a", start, end)) == sorted(
        b
        for b in blocks
        if b.file in ("/a", "/a/b") and bytes_asked & set(range(b.offset, b.offset + b.length))
    )


def test_ranges():
    assert [parse_range(text) for text in ("1K:1.5M", ":10", "2GiB:")] == [
        (1024, 1572864),
        (0, 10),
        (2**31, 2**63 - 1),
    ]
    for text in ("5", "9:1", "a:b", "-1:4", "1:" + "9" * 20):
        with pytest.raises(BadInput):
            parse_range(text)


def local_block(file, offset=0, owner=0):
    return LocalBlock(file, offset, 10, "replicated", owner)


def test_a_summary_has_each_file_and_each_folder_above_it():
    summary = Inventory((local_block("/a/b/c"), local_block("/d"))).summary
    paths = ["/", "/a", "/a/b", "/a/b/c", "/d", "/a/c", "guests"]
    assert [summary_contains(summary, summary_key(path)) for path in paths] == [True] * 5 + [
        False
    ] * 2


def test_a_part_replaces_what_it_overlaps_and_a_whole_file_all_of_it():
    inventory = Inventory((local_block("/f", 0), local_block("/f", 10), local_block("/g")))
    assert len(inventory.with_blocks((local_block("/f", 12),), 0, whole_files=False).blocks) == 3
    assert len(inventory.with_blocks((local_block("/f", 12),), 0, whole_files=True).blocks) == 2


def test_only_root_and_its_owner_may_change_a_registration():
    inventory = Inventory((local_block("/f", owner=7),))
    assert inventory.without_blocks("/", 7) == inventory.without_blocks("/f", 0) == Inventory()
    with pytest.raises(Failure, match="another user"):
        inventory.with_blocks((local_block("/f", owner=8),), 8, whole_files=True)
    with pytest.raises(Failure, match="a user has up to"):
        Inventory().with_blocks(
            tuple(local_block(f"/{i}", owner=8) for i in range(25_001)), 8, whole_files=True
        )
