"""What kubectl and hdfs print for people, and Hadoop's questions by address."""

import socket

import pytest

from rackbank.clients import BadInput, open_storage, read_topology
from rackbank.topology.export import as_hadoop, hadoop_racks
from rackbank.topology.layout import Host, Topology
from rackbank.topology.lookups import identify, with_addresses
from tests.topology.test_readers import locations

ZONE = "topology.kubernetes.io/zone"
PLAIN = ["NAME", "STATUS", "ROLES", "AGE", "VERSION"]
K1 = ["k1", "Ready,SchedulingDisabled", "control-plane,etcd", "9d", "v1.31.0"]
K2 = ["k2", "NotReady", "<none>", "9d", "v1.31.0"]


@pytest.fixture
def read(tmp_path):
    def read(text, reader=read_topology, **options):
        (tmp_path / "file").write_text(text)
        return reader(tmp_path / "file", **options)

    return read


def aligned(*rows):
    widths = [max(map(len, column)) + 3 for column in zip(*rows, strict=True)]
    return "".join("".join(map(str.ljust, row, widths)).rstrip() + "\n" for row in rows)


def nodes(titles, first, second):
    return aligned(PLAIN + titles, K1 + first, K2 + second)


@pytest.mark.parametrize(
    "text",
    [
        nodes(["ZONE"], ["z1"], [""]),
        nodes(["ZONE", "INSTANCE-TYPE"], ["z1", "large"], ["", "large"]),
        nodes(["ZONE"], ["z1"], [""]).replace("NotReady", "\x1b[31mNotReady\x1b[0m"),
        nodes(["ZONE", "ZONE"], ["", "z1"], ["", ""]),
        nodes(["OS-IMAGE", "ZONE"], ["Debian GNU/Linux 12 (bookworm)", "z1"], ["Talos (v1)", ""]),
        nodes(["OS-IMAGE", "ZONE"], ["Windows Server  2019", "z1"], ["Talos (v1)", ""]),
        nodes(["LABELS"], [f"a=b,{ZONE}=z1"], ["<none>"]),
        nodes(["LABELS"], [f"{ZONE}=z1"], ["a=b"]).partition("\n")[2],
        aligned([*PLAIN, "ZONE"], [*K1, "z1"]) + aligned([*PLAIN, "ZONE"], [*K2, ""]),
        "\n".join(map("\t".join, [[*PLAIN, "ZONE"], [*K1, "z1"], [*K2, ""]])),
        aligned(["NAME", "ZONE"], ["k1", "z1"], ["k2", "<none>"]),
        f"Name:   k1\nRoles:  <none>\nLabels: a=b\n        {ZONE}=z1\nAnnotations: c: d\n\n"
        f"Name:   k2\nRoles:  <none>\nLabels: <none>\nAnnotations: e: {ZONE}=z9\n",
    ],
)
def test_each_of_kubectls_printouts_places_nodes_as_its_json_would(read, text):
    topology = read(text)
    assert locations(topology) == {"k1": "/z1", "k2": "/default-rack"}
    (warning,) = topology.warnings
    assert "k2 lacks the label" in warning


def test_kubectls_columns_give_addresses_regions_and_the_operators_labels(read):
    titles = ["INTERNAL-IP", "RACK", "ZONE", "REGION"]
    text = nodes(titles, ["10.0.0.1", "r1", "z1", "eu"], ["10.0.0.2", "r2", "z1", ""])
    topology = read(text)
    assert locations(topology) == {"k1": "/eu/z1", "k2": "/eu/z1"}
    assert topology.host("10.0.0.2").name == "k2"
    assert "leave out RACK" in topology.warnings[0]
    by_rack = read(text, labels=[ZONE, "example.org/rack"])
    assert (locations(by_rack), by_rack.warnings) == ({"k1": "/z1/r1", "k2": "/z1/r2"}, ())


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (nodes([], [], []), "line 1: no column .* --show-labels"),
        (nodes(["ZONE"], ["z1"], ["z2"]).partition("\n")[2], "line 1: the row has no labels"),
        ("\n".join(map(" ".join, [[*PLAIN, "ZONE", "A"], [*K1, "a"]])), "line 2: .* out of line"),
        ("/f 1 bytes, 1 block(s): OK\n0. blk_1 len=1 repl=1 [/r/10.0.0.1:1]\n", "-printTopology"),
    ],
)
def test_a_printout_that_doesnt_say_where_nodes_are_is_refused(read, text, said):
    with pytest.raises(BadInput, match=said):
        read(text)


REPORT = """\
Configured Capacity: 100 (100 B)
-------------------------------------------------
Live datanodes (3):

Name: 10.0.0.1:9866 (n1.example.org)
Hostname: n1
Rack: /dc/r1
Decommission Status : Normal
Last contact: Mon Jan 04 10:00:00 UTC 2027

Name: 10.0.0.2:9866
Hostname: localhost
Rack: /dc/R1

Name: 10.0.0.3:9866 (n3)
Hostname: n3

Dead datanodes (3):

Name: 10.0.0.1:50010 (n1.example.org)
Hostname: n1

Name: 10.0.0.4:9866 (n4)
Hostname: n4
Rack: /dc/r2
"""


def test_dfsadmins_report_gives_every_data_node(read):
    topology = read(REPORT)
    racks = {"n1": "/dc/r1", "10.0.0.2": "/dc/R1", "n3": "/default-rack", "n4": "/dc/r2"}
    assert locations(topology) == racks
    assert topology.host("n1").aliases == ("n1.example.org", "10.0.0.1")
    assert "only 2 of the 3 dead" in topology.warnings[0]


@pytest.mark.parametrize("indent", ["   ", ""])
def test_a_data_node_without_a_name_isnt_taken_for_its_neighbour(read, indent):
    rows = "10.0.0.1:9866 (n1) In Service", "10.0.0.2:9866 In Service", "fd00::3:9866 (n3)"
    topology = read("Rack: /r1\n" + "".join(f"{indent}{row}\n" for row in rows) + "and so on\n")
    aliases = {name: host.aliases for name, host in topology.hosts.items()}
    assert aliases == {"n1": ("10.0.0.1",), "10.0.0.2": (), "n3": ("fd00::3",)}
    assert "line 5" in topology.warnings[0]


@pytest.mark.parametrize(
    ("text", "dropped"),
    [
        ("[nodes]\nn1=/r1\nn2=/r1\nn3=r2\n", "n3 r2"),
        ("host,rack\nn1,r1\nname,site\nn2,a\n", "n1 r1"),
        ('{"items": [{"metadata": {"name": "a"}}, {"kind": "Pod"}]}', "items[1]"),
    ],
)
def test_nothing_is_dropped_without_a_word(read, text, dropped):
    assert dropped in "".join(read(text).warnings)


def test_fsck_gives_only_replicas_that_can_be_read_and_says_what_it_left_out(read):
    storage = read(
        "/f 2 bytes, 2 block(s): \n/f: CORRUPT blockpool BP-1 block blk_7\n"
        "0. BP-1:blk_7_1 len=1 Live_repl=0 [/r/10.0.0.1:1]\n"
        "1. BP-1:blk_71_1 len=1 Live_repl=1 [/r/10.0.0.1:1(ud=a)(CORRUPT), "
        "/r/10.0.0.2:1(ud=b)(LIVE), /r/10.0.0.3:1(ud=c)(IN MAINTENANCE)]\n"
        " Total symlinks: 0 (Files currently being written: 2)\n",
        open_storage,
    )
    assert [block.nodes for block in storage.get_block_info("/f")] == [(), ("10.0.0.2",)]
    assert "-openforwrite" in storage.warnings[0]
    with pytest.raises(BadInput, match="several replies"):
        read('{"BlockLocations": {"BlockLocation": []}}\n' * 2, open_storage)


def test_a_listing_that_fsck_didnt_finish_is_not_taken_for_whole(read):
    start = "FSCK started by ana\n/d/f 8 bytes, 1 block(s): OK\n0. blk_1 len=8 repl=1 [n1:1]\n"
    assert not read(start + "Status: HEALTHY\n", open_storage).warnings
    assert "files may be missing" in read(start, open_storage).warnings[0]
    with pytest.raises(BadInput, match="line 5: fsck failed"):
        read(start + "Permission denied\nFsck on path '/d' FAILED\n", open_storage)


def test_a_node_without_the_label_of_a_custom_column_is_in_the_default_rack(read):
    topology = read(aligned(["NAME", "RACK"], ["k1", "r1"], ["k2", "<none>"]))
    assert locations(topology) == {"k1": "/r1", "k2": "/default-rack"}
    assert "k2 has no location" in topology.warnings[0]


@pytest.mark.parametrize(
    ("titles", "label"), [(["NAME", "OS"], "rack.example.org/name"), (["ZONE", "ZONE"], "a/zone")]
)
def test_a_label_whose_title_two_columns_have_is_refused(read, titles, label):
    with pytest.raises(BadInput, match="can't tell which column"):
        read(nodes(titles, ["a", "b"], ["c", "d"]), labels=[label])


def test_a_region_is_not_guessed_from_a_zone_that_two_regions_have(read):
    rows = [*K1, "a", "1"], [*K2, "b", "1"], ["k3", *K2[1:], "", "1"]
    topology = read(aligned([*PLAIN, "REGION", "ZONE"], *rows))
    assert locations(topology) == {"k1": "/a/1", "k2": "/b/1", "k3": "/1"}
    assert "k3 lacks the label" in topology.warnings[0]


def test_one_page_of_a_node_list_is_said_to_be_so(read):
    page = '{"metadata": {"continue": "x"}, "items": [{"metadata": {"name": "k1"}}]}'
    assert "nodes are missing" in read(page).warnings[0]


@pytest.fixture
def resolver(monkeypatch):
    """n7's reverse record is out of date, and n8 has none."""
    forward = {"n7": "10.4.0.7", "n8": "10.4.0.8", "n9.example.org": "10.4.0.9", "n1": "10.4.0.1"}
    reverse = {"10.4.0.7": "n8", "10.4.0.9": "n9.example.org"}

    def known(table, key):
        if key not in table:
            raise socket.gaierror
        return table[key]

    monkeypatch.setattr(socket, "getaddrinfo", lambda n, *_, **__: [[*"1234", [known(forward, n)]]])
    monkeypatch.setattr(socket, "gethostbyaddr", lambda at: (known(reverse, at), [], [at]))


NAMED = Topology([Host(f"n{n}", f"/s{n}") for n in (7, 8, 9)] + [Host("10.4.0.1", "/s1")], "")


@pytest.mark.usefixtures("resolver")
def test_hadoop_may_ask_by_address_or_name_whichever_the_file_has():
    asked = "10.4.0.7", "10.4.0.8:9866", "10.4.0.9", "n1", "10.4.0.99", "nowhere"
    racks = hadoop_racks(*identify(NAMED, asked))
    assert racks == ["/s7", "/s8", "/s9", "/s1", "/default-rack", "/default-rack"]


@pytest.mark.usefixtures("resolver")
def test_hadoops_table_has_a_row_for_each_address():
    topology = with_addresses(NAMED)
    rows = "n7 /s7", "10.4.0.7 /s7", "n8 /s8", "10.4.0.8 /s8", "n9 /s9", "10.4.0.1 /s1"
    assert as_hadoop(topology).splitlines() == [*rows]
    (warning,) = topology.warnings
    assert "no address is known for n9;" in warning


def test_members_that_share_an_address_and_a_rack_answer_for_it():
    hosts = [Host(name, "/r1", ("10.0.0.1",)) for name in ("n1", "n1-manager")]
    assert hadoop_racks(Topology(hosts, ""), ["10.0.0.1"]) == ["/r1"]
