"""Parsing policy files, and their errors and warnings."""

import codecs

import pytest

from rackbank.agents.folders import read_configuration
from rackbank.banking.policy_warnings import policy_warnings
from rackbank.common.errors import BadInput, Failure
from rackbank.common.text import read_text
from rackbank.policy.access import require_access
from rackbank.policy.classes import CpuAmount
from rackbank.policy.file import parse_policy
from rackbank.policy.owners import Account, Owner

FULL = """\
# Größe
[classes.web]
share = 60
min = "20%"
node_min = "40%"
match = { slices = ["web.slice"], units = ["nginx.service"] }

[classes."batch/etl"]
share = 2
users = ["etl", 1001]

[classes.batch]
share = 30
max = 400
groups = ["staff"]

[classes."batch/adhoc"]
"""


def test_every_key_is_read():
    policy = parse_policy(FULL, "p.toml")
    assert list(policy.classes) == ["web", "batch", "batch/etl", "batch/adhoc"]
    assert list(policy.leaves) == ["web", "batch/etl", "batch/adhoc"]
    web = policy.classes["web"]
    assert (web.share, web.min, web.node_min) == (60, CpuAmount(0.2, relative=True), 0.4)
    assert web.match == (("slices", ("web.slice",)), ("units", ("nginx.service",)))
    assert policy.classes["batch"].max == CpuAmount(400)
    assert policy.classes["batch/adhoc"].share == 1
    assert policy.capped == {"batch/etl", "batch/adhoc"}


def test_the_nearest_class_that_names_users_or_groups_decides_who_may_run():
    policy = parse_policy(FULL, "p.toml")
    guest, staff = Account(7, "guest"), (Account(50, "staff"),)
    require_access(policy, "web", Owner(guest))
    require_access(policy, "batch/etl", Owner(Account(1001)))
    require_access(policy, "batch/adhoc", Owner(guest, staff))
    with pytest.raises(Failure, match="isn't open to you"):
        require_access(policy, "batch/etl", Owner(guest, staff))
    with pytest.raises(Failure, match="isn't open to you"):
        require_access(policy, "batch/adhoc", Owner(Account(8, "etl")))


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + FULL.encode(),
        FULL.replace("\n", "\r\n").encode(),
        FULL.replace("\n", "\r").encode(),
        FULL.replace("\n", "\r\n").encode("utf-16"),
        FULL.encode("utf-16-be"),
        FULL.encode("cp1252"),
        FULL.replace(" = ", "\xa0=\xa0").encode(),
        FULL.replace("\n", " \t\n").rstrip().encode(),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(saved, tmp_path):
    (tmp_path / "p.toml").write_bytes(saved)
    assert parse_policy(read_text(tmp_path / "p.toml"), "p") == parse_policy(FULL, "p")


@pytest.mark.parametrize(
    ("text", "place", "remedy"),
    [
        ("", "classes", "add a table"),
        ("[clases.a]", "clases", 'did you mean "classes"?'),
        ("[classes.a]\nshares = 1", "classes.a.shares", 'did you mean "share"?'),
        ("[classes.a]\nnode-min = 0", "classes.a.node-min", 'did you mean "node_min"?'),
        ("[classes.a]\nMAX = 1", "classes.a.MAX", 'did you mean "max"?'),
        ("[classes.a]\nweight = 1", "classes.a.weight", "use one of share, min"),
        ("[classes.a]\nmatch = {unit = []}", "classes.a.match.unit", 'did you mean "units"?'),
        ("[classes.a]\nmach = {users = []}", "classes.a.mach", 'did you mean "match"?'),
        ("[classes.a]\nshare = -1", "classes.a.share", "at least 0"),
        ("[classes.a]\nshare = nan", "classes.a.share", "finite"),
        ("[classes.a]\nshare = inf", "classes.a.share", "finite"),
        ("[classes.a]\nshare = true", "classes.a.share", "a number"),
        ('[classes.a]\nshare = "60%"', "classes.a.share", "a number"),
        ("[classes.a]\nshare = 1" + "0" * 400, "classes.a.share", "number"),
        ("[classes.a]\nshare = 1" + "0" * 5000, "digits", "shorten"),
        ('[classes.a]\nmin = "120%"', "classes.a.min", "at most 100%"),
        ('[classes.a]\nmin = "20"', "classes.a.min", "write CPUs"),
        ("[classes.a]\nmax = -1", "classes.a.max", "write CPUs"),
        ("[classes.a]\nmin = 5\nmax = 4", "classes.a", "min 5 is above max 4"),
        ("[classes.a]\nnode_min = 0.4", "classes.a.node_min", "write a percentage"),
        ('[classes.a]\nusers = "me"', "classes.a.users", "a list"),
        ('[classes.a]\nnode_min = "70%"\n[classes.b]\nnode_min = "40%"', "a.node_min", "110%"),
        ('[classes."a/b"]', 'classes."a/b"', "add [classes.a]"),
        ("[classes.a.b]\nshare = 1", "classes.a", '[classes."batch/etl"]'),
        ('[classes."../x"]', '"../x"', "not a class name"),
        ('[classes."a\\nb"]', '"a\\nb"', "not a class name"),
        ('[classes.""]', 'classes.""', "not a class name"),
        (f"[classes.{'a' * 201}]", "classes", "longer than 200"),
        ('[classes."a/a/a/a/a/a/a/a/a"]', "classes", "limit of 8"),
        ("".join(f"[classes.c{i}]\n" for i in range(2001)), "classes", "limit of 2,000"),
        ("[classes]\na = 60", "classes.a", "a table"),
        ("[[classes]]", "classes", "a table"),
        ("[classes.a/b]", "line 1", "quote a name"),
        ("[classes.a]\nmin = 20%", "line 2", "quote a percentage"),
        ("[classes.a]\nmin = “20%”", "line 2", "straight quotes"),
        ("[classes.a]\n[classes.a]", "line 2", "once"),
        ("a = " + "[" * 5000, "nested too deeply", "flatten"),
        ("a." * 100_000 + "a = 1", "nested too deeply", "flatten"),
    ],
    ids=lambda value: value[:30],
)
def test_a_wrong_policy_gets_one_line_with_the_file_the_place_and_the_remedy(text, place, remedy):
    with pytest.raises(BadInput) as caught:
        parse_policy(text, "p.toml")
    message = str(caught.value)
    assert message.startswith("p.toml: ")
    assert place in message
    assert remedy in message
    assert "\n" not in message
    assert len(message) < 300


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"#" * (3 << 20), "limit of 2M"), (b"\x7fELF\x02\x01\0\0\0", "not a text file")],
    ids=["huge", "binary"],
)
def test_what_is_not_a_small_text_file_is_refused(content, cause, tmp_path):
    (tmp_path / "p").write_bytes(content)
    with pytest.raises(BadInput, match=cause):
        read_text(tmp_path / "p")


@pytest.mark.parametrize(
    "text", ["n1,/dc/физика\n", "Account|Share\nمختبر|1\n", "```\n$ cat it\n\n"]
)
def test_short_utf8_is_not_taken_for_another_encoding(text, tmp_path):
    (tmp_path / "p").write_bytes(text.encode())
    assert read_text(tmp_path / "p") == text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "cp1252", "utf-16"])
def test_a_cluster_toml_opens_however_an_editor_saved_it(encoding, tmp_path):
    text = '# Müller’s cluster\r\nformat = 1\r\nport = 7440\r\nseeds = ["head1"]\r\n'
    (tmp_path / "cluster.toml").write_bytes(text.encode(encoding))
    assert read_configuration(tmp_path) == {"format": 1, "port": 7440, "seeds": ["head1"]}


def test_the_largest_policy_is_accepted():
    deep = "".join(f'[classes."{"/".join("d" * level)}"]\n' for level in range(1, 9))
    wide = "".join(f"[classes.c{i}]\n" for i in range(1992))
    assert len(parse_policy(deep + wide, "p").classes) == 2000


def test_what_may_surprise_is_warned_of():
    text = '[classes.a]\nmin = 150\n[classes.b]\nnode_min = "10%"\nmatch = {units = ["x"]}'
    text += '\n[classes.c]\nmatch = {units = ["x.service"]}\n[classes."c/d"]'
    keys = [warning.partition(":")[0] for warning in policy_warnings(parse_policy(text, "p"), 100)]
    assert keys == [
        "classes.c.match",
        "classes.c.match.units",
        "classes.a.min",
        "classes.b.node_min",
    ]
    assert policy_warnings(parse_policy('[classes.a]\nmin = "20%"', "p"), 100) == []
