"""Reading topology files of every format."""

import json
import tracemalloc

import pytest

from rackbank.clients import BadInput, read_topology

RACKS = {"n1": "/r1", "n2": "/r1", "n3": "/r2"}


def node(name, **labels):
    labels = {f"topology.kubernetes.io/{key}": value for key, value in labels.items()}
    return {"metadata": {"name": name, "labels": labels}}


CLEAN = {
    "slurm": "SwitchName=top Switches=r[1-2]\nSwitchName=r1 Nodes=n[1-2]\nSwitchName=r2 Nodes=n3\n",
    "blocks": "BlockName=r1 Nodes=n[1-2]\nBlockName=r2 Nodes=n3\nBlockSizes=2,4\n",
    "yaml": "- topology: t\n  block:\n    blocks:\n      - block: r1\n        nodes: n[1-2]\n"
    "      - block: r2\n        nodes: n3\n",
    "hadoop": "n1 /r1\n10.0.0.1 /r1\nn2 /r1\n10.0.0.2 /r1\nn3 /r2\n10.0.0.3 /r2\n",
    "ambari": "[network_topology]\nn1=/r1\n10.0.0.1=/r1\nn2=/r1\n10.0.0.2=/r1\nn3=/r2\n",
    "ini": "[DEFAULT]\nsite=x\n[nodes]\nn1 = /r1\nn2 = /r1\nn3 = /r2\n",
    "cloudera": '<?xml version="1.0" encoding="UTF-8"?>\n<topology>\n'
    + "".join(f'<node name="{name}" rack="{rack}"/>\n' for name, rack in RACKS.items())
    + "</topology>\n",
    "kubernetes": json.dumps({"items": [node(n, zone=r[1:]) for n, r in RACKS.items()]}, indent=1),
    "labels": "NAME STATUS LABELS\n"
    + "".join(f"{n} Ready a=b,topology.kubernetes.io/zone={r[1:]}\n" for n, r in RACKS.items()),
    "csv": "host,location\nn1,/r1\nn2,/r1\nn3,/r2\n",
    "bare csv": "n1,r1\nn2,r1\nn3,r2\n",
}
SAVED = {
    "as it is": str.encode,
    "CRLF and a BOM": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "comments and blanks": lambda text: f"# racks, 2026\n\n{text}\n\n".replace(
        "\n", " \n"
    ).encode(),
    "a title": lambda text: f"Our racks as of May\n{text}".encode(),
    "a fence": lambda text: f"```\n{text}\n```".encode(),
}


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (tmp_path / "racks").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_topology(tmp_path / "racks", **options)

    return read


def locations(topology):
    return {name: host.location for name, host in topology.hosts.items()}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("form", CLEAN)
def test_each_format_gives_the_same_tree_however_it_was_saved(read, form, saved):
    topology = read(SAVED[saved](CLEAN[form]))
    assert locations(topology) == RACKS
    assert saved == "a title" or not topology.warnings


@pytest.mark.parametrize("form", CLEAN)
def test_letter_case_changes_no_distance(read, form):
    topology = read(
        CLEAN[form]
        .upper()
        .replace("<?XML VERSION", "<?xml version")
        .replace("ENCODING", "encoding")
    )
    assert (topology.hops("n1", "n2"), topology.hops("n1", "n3")) == (1, 3)


@pytest.mark.parametrize(
    "text",
    [
        "Rack list;;\n;;\nHostname;Rack;Owner\nn1;r1;a, b\nn2;r1;\nn3;r2;c\n;;\nTotal;3;\n",
        "sep=;\nLocation;Node name\n/r1;n1\n/r1;n2\n/r2;n3\n",
        '"host"\t"rack"\t"note"\n"n1"\t"/r1/"\t"two\nlines"\n"n2"\t"r1"\n"n3"\t"/r2"\n',
        "Rechner;Standort\nn1;/r1\nn2;/r1\nn3;/r2\n",
        "Rechner,Schrank\nn1,r1\nn2,r1\nn3,r2\n",
        ",host,location\n0,n1,/r1\n1,n2,/r1\n2,n3,/r2\n",
        'n[1,2],/r1\n"n[3]",/r2\n',
        "10.0.0.1 n1 /r1 # old\nn2\t/r1\n10.0.0.3\tn3  /r2\n",
        "n1: /r1\nn2: /r1\nn3: /r2\n",
        "| host | rack |\n|---|---|\n| n1 | r1 |\n| n2 | r1 |\n| n3 | r2 |\n",
        'switchname = "r1" NODES = n1, n2 LinkSpeed=9\nSwitchName=r2 \\\n Nodes=n3;\n'
        "SwitchName=top Switches=R1,r2",
        "SwitchName=top Level=1 Nodes=n[1-3] Switches=r[1-2]\n"
        "SwitchName=r1 Level=0 Nodes=n[1-2]\nSwitchName=r2 Level=0 Nodes=n3 Switches=(null)",
        "RingName=r1 Nodes=n[1-2] ; the old one\nRingName=r2 Nodes=n3",
        "BlockName=r1 BlockIndex=0 Nodes=n[1-2] BlockSize=2\nBlockName=r2 Nodes=n3 BlockSize=2\n"
        "AggregatedBlock=r[1-2] BlockIndex=2 Nodes=n[1-3] BlockSize=4",
        'host,location,notes\nn1,/r1,19" rack\nn2,/r1,\nn3,/r2,19" rack\n',
        'n1,/r1#old\nn2,/r1 # the "old" one\nn3,/r2 #2\n',
        "host\t\tlocation\nn1\t/r1\nn2\t\t/r1\nn3\t/r2",
        "name\tlocation\tlabels\nn1\t/r1\tx\nn2\t/r1\tx\nn3\t/r2\tx",
        "[general]\nversion=2\ndefault_rack=/x\n[nodes]\nn1=/r1\n;n9=/r9\nn2=/r1\nn3=/r2",
        "n1 /r1\nn2 /R1\nn3 /r2",
        "[DEFAULT]\nn1=/r1\nn2=/r1\nn3=/r2",
        "n1 /r1;\nn2,/r1\nn3 /r2\n",
        "#host,site,owner\nn1,r1,a\nn2,r1,b\nn3,r2,c",
        "Host,IP,Rack Location\nn1,N/A,r1\nn2,10.0.0.2/24,r1\nn3,?,r2",
        "Rack: /r1\n   10.0.0.1:50010 (n1)\n   10.0.0.2:1 (n2)\n\nRack: /r2\n   10.0.0.3:1 (n3)",
        "<!-- ours -->\n" + CLEAN["cloudera"] + "# end",
        CLEAN["labels"].partition("\n")[2] + "...\n$",
        "Title: racks\n" + CLEAN["yaml"] + "      - block: r3\n        nodes: null\n",
    ],
)
def test_what_people_and_tools_write_gives_the_same_tree(read, text):
    assert locations(read(text)) == RACKS


@pytest.mark.parametrize(
    "title",
    [
        "DC1 racks",
        "Column1,Column2",
        "Generated from /etc/hosts",
        "$ cat /etc/hadoop/topology.data",
        "Node rack table",
        "Host to rack mapping",
        "Topology: prod",
        "Cluster1 topology 2024",
        "Include racks",
    ],
)
@pytest.mark.parametrize(
    "rows", ["n1 /r1|n2 /r1|n3 /r2", "n1,r1|n2,r1|n3,r2", "10.0.0.1 n1 /r1|n2 /r1|10.0.0.3 n3 /r2"]
)
def test_a_title_is_neither_a_host_nor_a_header(read, title, rows):
    assert locations(read(f"{title}|{rows}".replace("|", "\n"))) == RACKS


@pytest.mark.parametrize(
    ("text", "first"),
    [
        ("master rack1\nslave1 rack1\nslave2 rack2", ("master", "/rack1")),
        ("namenode,core\nsecondary,rack2\ndn1,rack1", ("namenode", "/core")),
        ("host,rack\nn1,Rack # 1\nn2,Rack #A", ("n1", "/Rack # 1")),
        ("Name,Site,Location,Rack\nn1,DC1,Room2,R1", ("n1", "/DC1/Room2/R1")),
        ("host,location,rack\nn1,/dc1,/r1", ("n1", "/dc1/r1")),
        ("host,site,location,rack\nn1,dc1,/dc1/a/r1,r1", ("n1", "/dc1/a/r1")),
        ("host,row,cabinet\nn1,1,1", ("n1", "/1/1")),
        ("Cluster1 topology 2024\nn1 01\nn2 02", ("n1", "/01")),
        ("NAME REGION ZONE\nn1 <none> z", ("n1", "/z")),
    ],
)
def test_the_first_host_and_its_location(read, text, first):
    assert next(iter(locations(read(text)).items())) == first


def test_columns_for_several_levels_make_one_location(read):
    topology = read("Rack,IP address,Host,Row,Site\n2,10.0.0.1,n1,A,ams\n,,n2,A,ams\n")
    assert locations(topology) == {"n1": "/ams/A/2", "n2": "/ams/A"}
    assert topology.host("10.0.0.1").name == "n1"
    assert "line 3: n2 lacks a part" in topology.warnings[0]


def test_a_fat_trees_parents_count_as_one_switch_whichever_way_it_is_cabled(read):
    lines = [f"SwitchName=l{leaf} Nodes=n{leaf}" for leaf in range(4)]
    lines += [
        f"SwitchName=a{pod}{i} Switches=l[{2 * pod}-{2 * pod + 1}]"
        for pod in (0, 1)
        for i in (0, 1)
    ]
    lines += ["SwitchName=c0 Switches=a00,a11", "SwitchName=c1 Switches=a01,a10"]
    for text in ("\n".join(lines), "\n".join(reversed(lines))):
        topology = read(text)
        assert locations(topology) == {f"n{i}": f"/a{i // 2}0/l{i}" for i in range(4)}
        assert sum("count as one switch" in each for each in topology.warnings) == 3


def test_several_roots_are_put_under_one(read):
    topology = read("SwitchName=a Switches=l\nSwitchName=l Nodes=n1\nSwitchName=b Nodes=n2")
    assert locations(topology) == {"n1": "/a/l", "n2": "/b"}
    assert "no switch joins a, b" in topology.warnings[0]


def test_a_host_in_two_places_stays_where_its_formats_owner_would_have_it(read):
    slurm = read("SwitchName=a Nodes=n[1-2]\nSwitchName=b Nodes=n[2-3]\nSwitchName=t Switches=a,b")
    hadoop = read("n2 /a\nN2 /b")
    assert (slurm.host("n2").location, locations(hadoop)) == ("/a", {"n2": "/b"})
    assert "line 2: n2 is in /b, and by line 1 in /a" in hadoop.warnings[0]
    assert len(slurm.warnings) == 1


def test_neighbouring_blocks_pair_up(read):
    blocks = "".join(f"BlockName=b{i} Nodes=n{i}\n" for i in range(5))
    topology = read(blocks + "BlockSizes=1,2,4,8")
    assert [topology.hops("n0", f"n{i}") for i in range(5)] == [0, 3, 5, 5, 7]


def test_block_sizes_may_be_lined_up_with_blanks(read):
    assert locations(read(CLEAN["blocks"].replace("2,4", "2," + " " * 20 + "4"))) == RACKS


def test_includes_are_read_from_the_files_own_folder(read, tmp_path):
    (tmp_path / "leaves").write_text("SwitchName=r1 Nodes=n[1-2]\nSwitchName=r2 Nodes=n3")
    assert locations(read("Include leaves\nSwitchName=t Switches=r[1-2]")) == RACKS


def test_a_yaml_files_default_topology_is_read_unless_another_is_selected(read):
    text = CLEAN["yaml"] + "- topology: u\n  cluster_default: true\n  tree:\n    switches:\n"
    text += "      - {switch: 010, nodes: x1}\n"
    assert locations(read(text)) == {"x1": "/010"}
    assert "u is read, and t left out" in read(text).warnings[0]
    assert locations(read(text, select="t")) == RACKS


@pytest.mark.parametrize(
    ("text", "aliases"),
    [
        ("10.0.0.1 /r\na /r\n10.0.0.2 /r\nb /r", {"a": ("10.0.0.1",), "b": ("10.0.0.2",)}),
        ("a.x.org /r\na /r\n10.0.0.1 /r", {"a.x.org": ("a", "10.0.0.1")}),
        ("a /r\nfd00::1 /r", {"a": ("fd00::1",)}),
        ("10.0.0.1 01\n10.0.0.2 02", {"10.0.0.1": (), "10.0.0.2": ()}),
        (
            "a /r\nb /r\n10.0.0.1 /r\n10.0.0.2 /r",
            dict.fromkeys(["a", "b", "10.0.0.1", "10.0.0.2"], ()),
        ),
        ("a /r\n10.0.0.1 /s", {"a": (), "10.0.0.1": ()}),
    ],
)
def test_names_and_addresses_are_joined_only_where_the_file_says_so(read, text, aliases):
    assert {name: host.aliases for name, host in read(text).hosts.items()} == aliases


def test_kubernetes_labels_old_new_missing_and_the_operators_own(read):
    old = node("b")
    old["metadata"]["labels"] = {"failure-domain.beta.kubernetes.io/zone": "z1", "rack": "7"}
    old["status"] = {"addresses": [{"address": "10.0.0.2"}]}
    text = json.dumps({"items": [node("a", region="eu", zone="z1"), old, node("c")]})
    topology = read(text)
    assert locations(topology) == {"a": "/eu/z1", "b": "/eu/z1", "c": "/default-rack"}
    assert (topology.host("10.0.0.2").name, len(topology.warnings)) == ("b", 1)
    assert read(text, labels=["topology.kubernetes.io/zone", "rack"]).host("b").location == "/z1/7"
    with pytest.raises(BadInput, match='no node has the label "rak"; did you mean "rack"'):
        read(text, labels=["rak"])


def test_kubernetes_yaml(read):
    text = "apiVersion: v1\nitems:\n- kind: Node\n  metadata:\n    name: a\n    labels:\n"
    assert locations(read(text + "      topology.kubernetes.io/zone: no\n")) == {"a": "/no"}


BOMB = '<!DOCTYPE t [<!ENTITY a0 "x">' + "".join(
    f'<!ENTITY a{i} "{f"&a{i - 1};" * 10}">' for i in range(1, 12)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("SwitchName=a Switches=b\n\nSwitchName=b Switches=a", r"line \d: switches form a cycle"),
        ("SwitchName=a Switches=a", "line 1: switches form a cycle, a > a"),
        ("SwitchName=leaf Nodes=n\nSwitchName=t Switches=laef", 'line 2: .*did you mean "leaf"'),
        ("SwitchName=a Nodes=n1\nSwitchName=a Nodes=n2", "line 2: .* defined twice"),
        ("SwitchName=a Node=n1", 'line 1: unknown key "Node"'),
        ("SwitchName=a Nodes=n1\nNodes=n2", "line 2: .* no SwitchName"),
        ("SwitchName=a Nodes=n1\nBlockName=b Nodes=n2", "line 2: .* mixed"),
        ("#\nSwitchName=a Nodes=n[1-999999999999]", "line 2: .* more than 1,000,000"),
        ("host,rack\nn[1-999999999999],r1", "line 2: .* more than 1,000,000"),
        ("SwitchName=a Nodes=n[1-3", "line 1: .* unmatched bracket"),
        ("Include ./racks", "line 1: racks is included twice"),
        ("SwitchName=a Nodes=n1 LinkSpeed 100", "line 1: .* has a blank"),
        ("".join(f"n{i}x[1-999999] /r\n" for i in range(5)), "line 2: .* more than 1,000,000"),
        (
            "items:\n- &a [" + "x," * 3000 + "]\n" + "- *a\n" * 2000,
            r"line \d+: aliases repeat too much",
        ),
        ("BlockName=a Nodes=n1\nBlockSizes=0", "line 2: block sizes"),
        ("BlockName=a Nodes=n1\nBlockSizes=000000000001" + "0" * 5000, "line 2: block sizes"),
        (f'\n{BOMB}]><topology><node name="&a11;" rack="/r"/></topology>', "line 2: a DOCTYPE"),
        ('<topology>\n<node name="a"/></topology>', "line 2: a node needs a name and a rack"),
        ("<topology>\n<node", "line 2: bad XML"),
        ('{"items": [\n{]}', "line 2: bad JSON"),
        ('{"a":' + "[" * 100_000, "nested too deeply"),
        ("items: " + "[" * 99 + "]" * 99, "line 1: nested too deeply"),
        ("items: " + "[" * 100_000, "line 1: .*nest"),
        ("- topology: t\n  flat: true", "line 1: .* flat"),
        ("n1 /a\nn2 /a /b", "line 2: .* two locations"),
        ("n1,a,b\nn2,a,c", "line 1: can't tell the host from the location"),
        ('n1,/a\n"n2,/a', "line 2: a quotation mark"),
        ("host,rack\nn 1,/a", "line 2: .* not a host name"),
        ("n1 /a/../b", "line 1: location"),
        ("n1,/a\nhead,/..\nn2,/..", "line 2: location"),
        ("n1\nn2", "line 1: .* lacks a host or a location"),
        ("", "nothing gives a host's location"),
    ],
    ids=lambda value: value[:40],
)
def test_a_bad_file_is_refused_by_its_line_and_without_the_memory(read, text, message):
    read(CLEAN["kubernetes"]), read(CLEAN["yaml"])  # Importing takes memory too.
    tracemalloc.start()
    try:
        with pytest.raises(BadInput, match=message):
            read(text)
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()
