"""Policies from the files of YARN and Slurm."""

import tomllib
from xml.sax.saxutils import quoteattr

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rackbank.common.errors import BadInput
from rackbank.policy.importing import convert
from tests.fuzz.targets import foreign_policy
from tests.policy import samples
from tests.policy.samples import capacity, fair


def imported(text, **options):
    """The classes' tables, and the warnings."""
    result = convert(text, "file", **options)
    return tomllib.loads(result.text)["classes"], "\n".join(result.warnings)


def accounts_of(classes):
    return {name: keys for name, keys in classes.items() if not name.endswith("{user}")}


def siblings(*capacities):
    names = "abcd"[: len(capacities)]
    stated = {f"root.{name}.capacity": each for name, each in zip(names, capacities, strict=True)}
    return capacity({"root.queues": ",".join(names)} | stated | samples.DOMINANT)


def test_fair_queues_keep_weights_bounds_and_everyone_whom_an_acl_above_admits():
    classes, warnings = imported(samples.FAIR)
    assert classes == {
        "web": {"share": 3, "min": 4},
        "batch": {"share": 1, "max": "40%"},
        "batch/etl": {"share": 2, "users": ["keeper", "loader", "cron"], "groups": ["data", "ops"]},
        "batch/adhoc": {"share": 1, "users": ["keeper"], "groups": ["data"]},
    }
    assert "maxRunningApps, memory in maxResources" in warnings


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        ("100mb,8vcores", 8),
        ("8 VCores 100 MB", 8),
        ("vcores=8, memory-mb=100, yarn.io/gpu=1", 8),
        ("memory-mb=10%, vcores=12.5%", "12.5%"),
        ("30.0%", "30%"),
        ("0.00001%", "0.00001%"),
        ("0 mb, 0 vcores", 0),
        ("100 mb, 0 vcores", None),
        ("memory-mb=100", None),
        ("100%", None),
        ("1 mb, 2147483647 vcores", None),
    ],
)
def test_each_spelling_of_a_fair_maximum(stated, expected):
    text = fair(f'<queue name="a"><maxResources>{stated}</maxResources></queue>')
    assert imported(text)[0]["a"].get("max") == expected


def test_the_default_maximum_caps_queues_without_their_own_and_a_minimum_yields_to_it():
    classes, warnings = imported(
        fair(
            '<queue name="a"><minResources>1 mb, 9 vcores</minResources></queue>'
            '<queue name="b"><maxResources>100%</maxResources></queue>'
            "<queueMaxResourcesDefault>1 mb, 5 vcores</queueMaxResourcesDefault>"
            "<defaultQueueSchedulingPolicy>drf</defaultQueueSchedulingPolicy>"
        )
    )
    assert classes == {"a": {"share": 1, "min": 5, "max": 5}, "b": {"share": 1}}
    assert "lowered to its maximum" in warnings


def test_an_acl_under_an_open_root_restricts_nobody():
    classes, warnings = imported(fair('<queue name="a"><aclSubmitApps>u1</aclSubmitApps></queue>'))
    assert classes == {"a": {"share": 1}}
    assert 'anyone may use "root.a"' in warnings


def test_a_queue_may_be_named_by_its_path_and_given_twice():
    classes, warnings = imported(
        fair(
            '<queue name="root.a.b"><weight>2</weight></queue>'
            '<queue name="a"><queue name="b"><weight>5f</weight></queue></queue>'
        )
    )
    assert classes == {"a": {"share": 1}, "a/b": {"share": 5}}
    assert "weight twice" in warnings


@pytest.mark.parametrize("form", samples.CAPACITY_FORMS)
def test_a_maximum_capacity_is_a_part_of_the_parents_maximum(form):
    assert imported(samples.CAPACITY_FORMS[form])[0] == {
        "web": {"share": 75},
        "batch": {"share": 25, "max": "50%"},
        "batch/etl": {"share": 80},
        "batch/adhoc": {"share": 20, "max": "20%"},
    }


@pytest.mark.parametrize(
    ("capacities", "shares", "minima", "warned"),
    [
        (["1w", "2.5w"], [1, 2.5], [None, None], ""),
        (["60", "1w", "3w"], [60, 10, 30], [None] * 3, ""),
        (["100", "1w"], [100, 0], [None, None], "leave nothing"),
        (["60", "20"], [60, 20], [None, None], "add up to 80%"),
        (["100", ""], [100, 0], [None, None], "no capacity"),
        (["[memory=1,vcores=6]", "[memory=9,vcores=2]"], [6, 2], [6, 2], "memory in capacity"),
        (["[memory=2Gi]", "[memory=1024,vcores=2]"], [2048, 1024], [None, 2], "follow memory"),
        (["[vcores=8]", "25", "[memory=5%,vcores=2w]"], [0, 25, 75], [8, None, None], "share of 0"),
    ],
)
def test_each_kind_of_capacity(capacities, shares, minima, warned):
    classes, warnings = imported(siblings(*capacities))
    assert [each["share"] for each in classes.values()] == shares
    assert [each.get("min") for each in classes.values()] == minima
    assert warned in warnings if warned else not warnings


def test_a_percentage_beneath_an_absolute_maximum_is_in_cpus():
    unlabelled = {key: value for key, value in samples.QUEUES.items() if "labels" not in key}
    most = {"root.batch.maximum-capacity": "[memory=1,vcores=30]"}
    settings = unlabelled | most | samples.DOMINANT
    assert imported(capacity(settings))[0]["batch/adhoc"]["max"] == 12


def test_only_listed_queues_count_and_a_final_property_stands():
    text = capacity(samples.QUEUES | {"root.old.capacity": "9", "root.old.state": "RUNNING"})
    final = "<property><name>yarn.scheduler.capacity.root.web.capacity</name><value>70</value>"
    classes, warnings = imported(text.replace("\n", f"{final}<final>true</final></property>", 1))
    assert "old" not in classes
    assert classes["web"]["share"] == 70
    assert warnings.count("old") == 1


@pytest.mark.parametrize("form", samples.SLURM_FORMS)
def test_accounts_become_classes_with_their_users(form):
    assert imported(samples.SLURM_FORMS[form])[0] == {
        "science": {"share": 30, "max": 64},
        "science/bio": {"share": 2, "users": ["u1", "u2"], "groups": ["bio"]},
        "science/bio/{user}": {"share": 1},
        "science/geo": {"share": 1, "users": []},
        "science/geo/{user}": {"share": 1},
        "arts": {"share": 10, "users": ["u1"], "groups": ["arts"]},
        "arts/{user}": {"share": 1},
    }


def test_the_users_of_root_get_a_class_that_takes_no_accounts_name():
    classes, _ = imported("Account - users\nUser - u3:Fairshare=4\nUser - u4\n")
    assert classes["users-2"] == {"share": 5, "users": ["u3", "u4"]}
    assert classes["users-2/u3"] == {"share": 4}
    assert classes["users"] == {"share": 1, "users": []}


def test_an_account_with_its_parents_share_passes_its_children_up():
    classes, _ = imported(
        "Account - a:Fairshare=parent\nAccount - b:Fairshare=7\nParent - a\n"
        "Account - c:Fairshare=2147483647\nUser - u1:Fairshare=2\nUser - u2:Fairshare=3\n"
        "Parent - c\nAccount - d:Fairshare=4\n"
    )
    shares = {name: each["share"] for name, each in accounts_of(classes).items()}
    assert shares == {"a": 5, "a/u1": 2, "a/u2": 3, "d": 4, "b": 7}


@pytest.mark.parametrize(
    "text",
    [
        "Account|Share\nroot|1\na|2\nb|3\n",
        "Account;Share;ParentName\na;2;\nb;3;\n",
        "Account Share\n------- -----\n   root     1\n      a     2\n      b     3\n",
    ],
)
def test_a_listing_without_parents_is_flat_and_says_so(text):
    classes, warnings = imported(text)
    assert accounts_of(classes) == {"a": {"share": 2}, "b": {"share": 3}}
    assert 'no parent is given for "a", "b"' in warnings


def test_an_aligned_limit_may_be_cut_short_after_its_cpus():
    assert (
        imported(samples.listing(widths=10).replace("    cpu=64", "cpu=64,me+"))[0]
        == (imported(samples.DUMP)[0])
    )


def test_sshare_is_read_by_its_raw_shares():
    text = "Account|User|RawShares|FairShare\nroot|||\n root|root|1|1\n a||4|0.5\n  a|u1|1|0.25\n"
    assert accounts_of(imported(text)[0]) == {"a": {"share": 4, "users": ["u1"], "groups": ["a"]}}


def test_a_user_is_matched_in_one_class_at_most():
    def matches(text):
        classes, warnings = imported(text, match_users=True)
        users = {name: c.get("match", {}).get("users") for name, c in classes.items()}
        return {name: each for name, each in users.items() if each}, warnings

    by_default, warnings = matches(samples.DUMP + "User - root\nUser - 'u*'\n")
    assert by_default == {"science/bio": ["u2"], "arts": ["u1"]}
    assert '"u*" is not matched' in warnings
    without_defaults, warnings = matches(samples.listing())
    assert without_defaults == {"science/bio": ["u2"]}
    assert '"u1" is not matched, as they are in science/bio, arts' in warnings
    assert matches(samples.FAIR)[0] == {"batch/etl": ["loader", "cron"]}


@pytest.mark.parametrize(
    ("name", "renamed"),
    [("../x", "_.._x"), ('a"b', "a_b-2"), ("a/b", "a_b-2"), ("-", "_-"), ("a\x1b", "a_")],
)
def test_a_name_that_no_class_may_have_is_changed_and_reported(name, renamed):
    classes, warnings = imported(f"Account - '{name}':Fairshare=2\nAccount - a_b\nAccount - é.1\n")
    assert accounts_of(classes) == {renamed: {"share": 2}, "a_b": {"share": 1}, "é.1": {"share": 1}}
    assert f'is renamed "{renamed}"' in warnings


@given(st.lists(st.text(max_size=6), min_size=1, max_size=4), st.text(max_size=6))
def test_any_names_give_a_class_each_or_one_line_of_error(names, source):
    text = fair("".join(f"<queue name={quoteattr(name)}/>" for name in names))
    foreign_policy(text.encode())
    sound = {name.strip() for name in names if name.strip().isprintable()} - {""}
    sound = [name for name in sound if "." not in name and name.lower() != "root"]
    queues = "".join(f"<queue name={quoteattr(name)}/>" for name in [*sound, "a&#10;long one"])
    assert len(tomllib.loads(convert(fair(queues), source).text)["classes"]) == len(sound) + 1


@given(st.sampled_from([*samples.FILES.values()]), st.data())
def test_a_damaged_file_gives_a_sound_policy_or_one_line_of_error(text, data):
    start = data.draw(st.integers(0, len(text)))
    patch = data.draw(st.text("<>/&;\"'|:=,.%[]-+ \n019aw\\", max_size=4))
    foreign_policy((text[:start] + patch + text[start + data.draw(st.integers(0, 9)) :]).encode())


CHAIN = "".join(f"Account - a{n}\nParent - a{n}\n" for n in range(9))
WRONG = [
    ("", "no line names a queue or an account"),
    ("[classes.web]\nshare = 1\n", "no line names a queue or an account"),
    ("<topology/>", 'line 1: the outermost element is "topology"'),
    ("<allocations>\n<queue>", "line 2: bad XML"),
    ('<!DOCTYPE a [<!ENTITY b "c">]><allocations/>', "line 1: a DOCTYPE"),
    (fair("<a>" * 70), "line 2: nested deeper than the limit of 64"),
    (fair(""), "no queue beneath root"),
    (fair("<queue/>"), "line 2: a queue has no name"),
    (fair('<queue name="../x"/>'), '"../x" has a dot'),
    (fair('<queue name="cpu.weight"/>'), '"cpu.weight" has a dot'),
    (fair(f'<queue name="{"é" * 101}"/>'), "limit of 200 bytes"),
    (fair("".join(f'<queue name="q{n}"/>' for n in range(2001))), "limit of 2,000"),
    *(
        (fair(f'<queue name="a">\n<weight>{weight}</weight></queue>'), "line 3: weight")
        for weight in ("-1", "NaN", "1e999", "2,5", "")
    ),
    *(
        (fair(f'<queue name="a">\n<maxResources>{most}</maxResources></queue>'), "line 3: maxRes")
        for most in ("12", "4 vcors", "-4 vcores", "150%", "1,5 vcores", "")
    ),
    (capacity({"maximum-applications": "5"}), "root.queues: missing"),
    (siblings("101"), 'line 3: capacity "101"'),
    (siblings("${part}"), "line 3: capacity"),
    (capacity(samples.QUEUES | {"root.web.maximum-capacity": "2w"}), "line 4: maximum-capacity"),
    ('{"yarn.scheduler.capacity.root.queues": ["a"]}', '"root.queues": the value is not text'),
    ('{"a": ' * 5000, "nested too deeply"),
    ("Cluster - a\n", "no account but root"),
    ("Cluster - a\nCluster - b\n", 'line 2: "b" is a second cluster'),
    ("Account - lab\nParent - lbb\n", 'line 2: the parent "lbb" has no Account line; did you mean'),
    ("Account - a\nParnet - 'a'\n", "line 2"),
    ("Account - 'a:Fairshare=1\n", "never closed"),
    ("Account - a:Fairshare\n", "write settings as in"),
    ("Account - a:Fairshare=1.000\n", "a whole number"),
    ("Account - a\nAccount - A:Fairshare=2\n", "differs from that on line 1"),
    ("Account - a\nUser - 'u\x07'\n", "line 2"),
    ("Parent - a\nAccount - b\nParent - b\nAccount - a\n", "run in a circle"),
    (CHAIN, 'line 17: "a8" lies deeper than the limit of 8'),
    ("Account|User|Share\na|u1|1\n", "every row is a user's"),
    ("Account|User|Share\na||1\nb|u1|1\n", 'line 3: the account "b" has no row'),
    (samples.listing(widths=10).replace("    cpu=64", "cpu=12345+"), "cut the GrpTRES"),
    ("Account - a" + ":b=1" * 20_000, "line 1: longer than the limit of 65,536"),
    ("Account|Share" + "|x" * 2000 + "\na|1" * 2000, "more cells than the limit"),
    (siblings("[" + "a=1," * 300 + "]"), "capacity is longer than the limit"),
    ("\n" * 500_001, "more lines than the limit"),
    ("Account|User\na|\n", "Share is not a column"),
    ("Account|Share\na|1\na|1\n", "no User column"),
    ("Account|User|Share\na|\n", "line 2: the row has 2 cells"),
    ("Account|User|Share|\na|b||1|\n", "line 2: the row has 5 cells"),
    ("Cluster|Account|Share\nc1|a|1\nc2|a|1\n", "line 3: there are several clusters"),
    (samples.listing(widths=10).replace("   science", "long-name+"), "cut the Account"),
    (samples.listing(widths=10).replace("       geo", "geo"), "line 9: the row is out of line"),
]


@pytest.mark.parametrize(("text", "said"), WRONG, ids=[said for _, said in WRONG])
def test_a_bad_file_gets_one_line_that_names_the_place(text, said):
    with pytest.raises(BadInput, match=r"\Afile: .*\Z") as caught:
        convert(text, "file")
    assert said in str(caught.value)


def test_a_policy_too_large_to_check_is_never_written():
    users = "".join(f"User - {'u' * 200}{n}\n" for n in range(11_000))
    with pytest.raises(BadInput, match="larger than the limit of 2M"):
        convert(f"Account - a\nParent - a\n{users}", "file")
