"""Hops, bandwidth and table metrics, and exporting a topology."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rackbank.clients import (
    AsyncLocations,
    BadInput,
    Failure,
    Host,
    Locations,
    Topology,
    read_topology,
)
from rackbank.topology.export import as_hadoop, as_slurm, hadoop_racks
from rackbank.topology.location import domains

TOPOLOGY = Topology(
    [
        Host("a.x.org", "/dc/r1", ("10.0.0.1",)),
        Host("b", "/dc/r1"),
        Host("c.x.org", "/dc/r2"),
        Host("c.y.org", "/far"),
        Host("vm1", "/dc/r1", guest_of="b"),
        Host("vm2", "/dc/r1", guest_of="b"),
    ],
    "test",
)
paths = st.lists(st.sampled_from(["a", "b", "a-b", "a b", "nodes", "root"]), max_size=4)
machines = st.lists(paths, min_size=1, max_size=12).map(
    lambda all: [Host(f"n{i}", "/" + "/".join(path)) for i, path in enumerate(all)]
)


@pytest.mark.parametrize(
    ("first", "second", "hops"),
    [
        ("b", "B", 0),
        ("a", "10.0.0.1:9866", 0),
        ("A.X.ORG.", "b.x.org", 1),
        ("b", "c.x.org", 3),
        ("b", "c.y.org", 4),
        ("vm1", "b", 0.5),
        ("vm1", "vm1", 0),
        ("vm1", "vm2", 1),
        ("vm1", "c.x.org", 3.5),
    ],
)
def test_hops(first, second, hops):
    assert TOPOLOGY.hops(first, second) == TOPOLOGY.hops(second, first) == hops


@pytest.mark.parametrize(
    ("name", "message"),
    [("c", "may be c.x.org, c.y.org"), ("vm3", "did you mean"), ("a.y.org", "has no host")],
)
def test_an_unknown_or_ambiguous_host_is_an_error(name, message):
    with pytest.raises(BadInput, match=message):
        TOPOLOGY.hops("b", name)


@given(machines, st.randoms(use_true_random=False))
def test_all_pairs_agree_with_counting_the_switches_on_the_way(hosts, rng):
    guests = [
        Host(f"vm{i}", h.location, guest_of=h.name) for i, h in enumerate(rng.choices(hosts, k=3))
    ]
    topology, names = Topology(hosts + guests, "test"), [h.name for h in hosts + guests]
    rng.shuffle(names)
    matrix = Locations(topology=topology).get_all_metrics(names)
    for a in hosts:
        for b in hosts:
            switches = len(set(domains(a.location)) ^ set(domains(b.location))) + 1
            assert matrix[a.name, b.name] == (0 if a is b else switches)
    assert [list(row) for row in matrix.rows] == [
        [topology.hops(a, b) for b in names] for a in names
    ]


@given(machines)
def test_slurms_format_keeps_every_rack_and_has_one_root(tmp_path_factory, hosts):
    path = tmp_path_factory.mktemp("export") / "topology.conf"
    path.write_text(as_slurm(before := Topology(hosts, "test")))
    after = read_topology(path)
    assert not after.warnings
    assert not any(
        "Nodes=" in line and "Switches=" in line for line in path.read_text().split("\n")
    )
    is_leaf = {
        h.name: not any(h.location in domains(o.location)[:-1] for o in hosts) for h in hosts
    }
    for a in before.hosts:
        for b in before.hosts:
            assert (after.hops(a, b) == 1) == (before.hops(a, b) == 1)
            assert after.hops(a, b) == before.hops(a, b) or not (is_leaf[a] and is_leaf[b])


def test_hadoop_gets_one_word_for_each_host_all_equally_deep():
    assert hadoop_racks(TOPOLOGY, ["10.0.0.1", "c.y.org", "c", "new"]) == [
        "/dc/r1",
        "/default/far",
        "/default/default-rack",
        "/default/default-rack",
    ]
    assert as_hadoop(Topology([Host("a", "/rack 1", ("10.0.0.1",))], "")) == (
        "a /rack_1\n10.0.0.1 /rack_1\n"
    )


@pytest.fixture
def configured(tmp_path):
    def configured(settings, table=""):
        (tmp_path / "locations.toml").write_text(settings)
        (tmp_path / "cost.csv").write_text(table)
        return Locations(topology=TOPOLOGY, settings=tmp_path / "locations.toml")

    return configured


def test_bandwidth_is_that_of_the_slowest_link_in_each_direction(configured):
    locations = configured(
        '[bandwidth]\nnode = "10G"\nuplink = "40G"\n'
        '[bandwidth.links]\n"/far" = { up = "1G", down = "100M" }\n"a" = "2.5G"'
    )
    matrix = locations.get_all_metrics(metric="bandwidth")
    pairs = [("b", "c.y.org"), ("c.y.org", "b"), ("b", "c.x.org"), ("a", "b"), ("vm1", "b")]
    assert [matrix[pair] for pair in pairs] == [1e8, 1e9, 1e10, 2.5e9, math.inf]
    assert locations.nearest(["c.y.org", "a", "c.x.org"], "b", "bandwidth")[0] == ("c.x.org", 1e10)


def test_the_operators_table_goes_by_its_narrowest_row(configured):
    table = "Costs\nfrom;to;cost\n/dc;/dc;2\n/dc/r1;/dc/r2;3,5\n10.0.0.1;c.x.org;7\nc.x.org;a;8\n"
    locations = configured('[metrics.cost]\nfile = "cost.csv"', table)
    pairs = [("a", "b"), ("c.x.org", "b"), ("a", "c.x.org"), ("c.x.org", "a"), ("vm1", "b")]
    assert [locations.get_metric(*pair, "cost") for pair in pairs] == [2, 3.5, 7, 8, 0]
    assert [name for name, _ in locations.nearest(["c.y.org", "a"], "b", "cost")] == [
        "a.x.org",
        "c.y.org",
    ]
    with pytest.raises(Failure, match="no value from b to c"):
        locations.get_metric("b", "c.y.org", "cost")


def test_a_first_row_of_infinity_is_not_taken_for_a_header(configured):
    locations = configured('[metrics.cost]\nfile = "cost.csv"', "a,b,inf\n/dc,/dc,2\n")
    assert locations.get_metric("a", "b", "cost") == math.inf


@pytest.mark.parametrize(
    ("settings", "table", "message"),
    [
        ('[metrics.cots]\nfile = "cost.csv"', "", 'no metric "cost"; did you mean "cots"'),
        ('[metrics.cost]\nfile = "cost.csv"', "a,b,1\na,b,x", "line 2: .* write from, to and a"),
        ('[metrics.cost]\nfile = "cost.csv"', "a,b,1\na,b,2", "line 2: .* another value"),
        ('[metrics.cost]\nfile = "cost.csv"', "a;b;1,250", "line 1: .* thousands or decimals"),
        ('[metrics.cost]\nfile = "cost.csv"', "from,to,x\na,b,5x", "line 2: .* write from, to"),
        ('[metrics.cost]\nfile = "cost.csv"', "a,bb,1", 'line 1: .* no host "bb"'),
        ('[metrics.cost]\nfile = "cost.csv"', "a,/dc/r3,1", 'line 1: .* no domain "/dc/r3"'),
        ('[metrics.hops]\nfile = "cost.csv"', "", "metrics.hops: is built in"),
        ('[bandwidth]\nnode = "fast"', "", "bits a second"),
        ('[storage."/a"]\nserver = "x"\nlisting = "y"', "", "just one of"),
        ('[storage."a"]\nserver = "x"', "", "starts with a slash"),
    ],
)
def test_bad_settings_name_their_place(configured, settings, table, message):
    with pytest.raises(BadInput, match=message):
        configured(settings, table).get_metric("a", "b", "cost")


def test_a_program_may_bring_its_own_metric():
    class ByName:
        more_is_nearer = False

        def measure(self, sources, targets):
            return [[len(a.name) - len(b.name) for b in targets] for a in sources]

    assert Locations(topology=TOPOLOGY).get_metric("vm1", "b", ByName()) == 2


async def test_the_same_answers_come_under_trio():
    locations = AsyncLocations(topology=TOPOLOGY)
    assert await locations.get_metric("vm1", "a") == 1.5
    assert await locations.nearest(["c.x.org", "a"], to="b") == [("a.x.org", 1), ("c.x.org", 3)]
