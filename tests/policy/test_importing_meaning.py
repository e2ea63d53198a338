"""An imported setting means what it means to YARN or to Slurm."""

import pytest

from rackbank.common.errors import BadInput
from tests.policy.samples import DOMINANT, capacity, fair
from tests.policy.test_importing import accounts_of, imported


def lines(text):
    return "".join(f"yarn.scheduler.capacity.{line}\n" for line in text.split("|"))


LABELLED = (
    "root.queues=main,gpu|root.main.capacity=100|root.gpu.capacity=0|root.gpu.maximum-capacity=0|"
    "root.gpu.accessible-node-labels=a100|root.gpu.accessible-node-labels.a100.capacity=100"
)
ABSOLUTE = (
    "root.queues=big,small|root.big.capacity=[memory=90000,vcores=1]|"
    "root.small.capacity=[memory=10000,vcores=1]|"
    "root.small.maximum-capacity=[memory=20000,vcores=1]"
)


@pytest.mark.parametrize(
    ("more", "gpu"),
    [
        ("", {"share": 100}),
        ("|root.gpu.accessible-node-labels.a100.maximum-capacity=60", {"share": 100, "max": "60%"}),
        ("|root.main.accessible-node-labels.a100.capacity=300w", None),
        ("|root.gpu.accessible-node-labels=h100", {"share": 0, "max": "0%"}),
    ],
)
def test_a_queue_that_lives_on_labelled_nodes_can_run(more, gpu):
    text = lines(LABELLED + more)
    classes, warnings = imported(text.replace("a100.capacity=100", "a100.capacity=100w"))
    assert classes == {"main": {"share": 100}, "gpu": gpu or {"share": 25}}
    assert ('labelled "a100"' in warnings) == ("h100" not in more)


@pytest.mark.parametrize("plain", [[], ["root.gpu.a.capacity=50", "root.gpu.b.capacity=50"]])
def test_the_children_of_a_labelled_queue_divide_it_by_their_parts_of_the_label(plain):
    parts = (f"root.gpu.{q}.accessible-node-labels.a100.capacity={n}" for q, n in ["a3", "b1"])
    classes, _ = imported(lines("|".join([LABELLED, "root.gpu.queues=a,b", *parts, *plain])))
    assert (classes["gpu/a"], classes["gpu/b"]) == ({"share": 75}, {"share": 25})


def test_vcores_count_only_with_the_dominant_calculator():
    classes, warnings = imported(lines(ABSOLUTE))
    assert classes == {"big": {"share": 90000}, "small": {"share": 10000}}
    assert '"root.small" gets no max' in warnings
    dominant = lines(f"{ABSOLUTE}|resource-calculator={DOMINANT['resource-calculator']}")
    assert imported(dominant)[0] == {
        "big": {"share": 1, "min": 1},
        "small": {"share": 1, "min": 1, "max": 1},
    }


@pytest.mark.parametrize("most", ["40", "[memory=40%,vcores=5%]"])
def test_a_limit_on_memory_in_percent_is_said_to_be_new_for_cpu(most):
    settings = {"root.queues": "a", "root.a.capacity": "100", "root.a.maximum-capacity": most}
    classes, warnings = imported(capacity(settings))
    assert classes["a"]["max"] == "40%"
    assert 'CPU of "root.a" is new' in warnings
    assert "is new" not in imported(capacity(settings | DOMINANT))[1]


def test_an_amount_of_memory_beside_percentages_isnt_starved():
    text = lines("root.queues=a,b|root.a.capacity=[memory=9,vcores=2]|root.b.capacity=100")
    classes, warnings = imported(text)
    assert classes == {"a": {"share": 100}, "b": {"share": 100}}
    assert '"a" are guesses' in warnings


CLOSED = {
    "root.queues": "q",
    "root.q.capacity": "100",
    "root.acl_submit_applications": "ops",
    "root.acl_administer_queue": "ops",
}


@pytest.mark.parametrize(
    ("acl", "users", "groups"),
    [
        ("ana,*", ["ops", "ana"], None),
        ("ana lab,*", ["ops", "ana"], ["lab"]),
        ("ana *", None, None),
        ("* lab", None, None),
        ("\n  *\n", None, None),
        ("ana, bo", ["ops", "ana"], ["bo"]),
        (" lab ", ["ops"], ["lab"]),
        ("ana lab, domain users", ["ops", "ana"], ["lab", "domain users"]),
        ("${yarn.scheduler.capacity.root.acl_administer_queue},ana", ["ops", "ana"], None),
    ],
)
def test_an_acl_is_split_as_hadoop_splits_it(acl, users, groups):
    queue = imported(capacity(CLOSED | {"root.q.acl_submit_applications": acl}))[0]["q"]
    assert (queue.get("users"), queue.get("groups")) == (users, groups)


def test_a_stopped_queue_admits_nobody_and_acls_may_be_switched_off():
    stopped = "root.queues=a|root.a.capacity=100|root.a.state=STOPPED|root.a.queues=b"
    assert imported(lines(stopped))[0]["a/b"]["users"] == []
    closed = lines("|".join(map("=".join, CLOSED.items())))
    assert imported(closed)[0]["q"]["users"] == ["ops"]
    assert imported(closed + "yarn.acl.enable = false")[0]["q"] == {"share": 100}


def test_no_property_or_line_is_dropped_without_a_word():
    text = lines("root.queues=a|root.a.capacity=100") + "yarn.sheduler.x=1\nroot.a.capacity 5\n"
    warnings = imported(text)[1]
    assert "yarn.sheduler.x" in warnings
    assert "root.a.capacity 5" in warnings


DRF = "<schedulingPolicy>drf</schedulingPolicy>"
ALL_DRF = "<defaultQueueSchedulingPolicy>DRF</defaultQueueSchedulingPolicy>"
FAIR = "<schedulingPolicy>fair</schedulingPolicy>"


@pytest.mark.parametrize(
    ("top", "parent", "own", "floor"),
    [
        ("", "", "", None),
        ("", "", DRF, 70),
        ("", DRF, "", 70),
        (ALL_DRF, "", "", 70),
        (ALL_DRF, FAIR, FAIR, None),
    ],
)
def test_the_vcores_of_a_fair_minimum_count_only_under_drf(top, parent, own, floor):
    bounds = "".join(f"<{t}Resources>9 mb,70 vcores</{t}Resources>" for t in ("min", "max"))
    queues = f'<queue name="p">{parent}<queue name="q">{bounds}{own}</queue></queue>{top}'
    classes, warnings = imported(fair(queues))
    assert (classes["p/q"].get("min"), classes["p/q"]["max"]) == (floor, 70)
    assert ("gets no min" in warnings) == (floor is None)


SSHARE = "Account|User|RawShares|FairShare\nroot|||\n chem||30|\n  chem|ana|1|1.0\n phys||70|\n"


def test_sshare_without_every_user_shuts_nobody_out():
    classes, warnings = imported(SSHARE)
    assert accounts_of(classes) == {"chem": {"share": 30}, "phys": {"share": 70}}
    assert "sshare -a" in warnings
    classes, warnings = imported(SSHARE.replace(" chem||", " root|root|1|1.0\n chem||"))
    assert (classes["chem"]["users"], classes["phys"]["users"]) == (["ana"], [])
    assert "sshare -a" not in warnings


@pytest.mark.parametrize(
    "text",
    [
        "Account|User|RawShares\nsci||3\n bio||2\n geo||1\n",
        "Account|User|RawShares\nroot||\n sci||3\n  bio||2\n  geo||1\nTotal||6\n",
        "Account|Share|Lineage\nroot|1|/\nbio|2|/sci/bio/\ngeo|1|/sci/geo/\nsci|3|/sci/\n",
        "Account     RawShares RawUsage  FairShare\n---------- ---------- -------- ----------\n"
        "root                  123456789012            \n"
        " sci                3        0\n  bio               2        0\n  geo               1\n",
        "Account - sci:\\\n  Fair=3\nParent - sci\nAccount - bio:Share=2\nAccount - geo\n",
    ],
)
def test_each_way_in_which_slurm_shows_a_tree(text):
    shares = {name: each["share"] for name, each in accounts_of(imported(text)[0]).items()}
    assert shares == {"sci": 3, "sci/bio": 2, "sci/geo": 1}


def test_a_users_limits_in_several_partitions_add_up():
    rows = (f"User - ana:Partition={p}:GrpTRES=cpu={n}\n" for p, n in ["a4", "b8", "b8"])
    assert imported("Account - lab\nParent - lab\n" + "".join(rows))[0]["lab/ana"]["max"] == 12


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (capacity(CLOSED | {"root.acl_administer_queue": "${admins}"}), "has a variable"),
        (lines("a=" + "x" * 600_000 + "|b=" + "${yarn.scheduler.capacity.a}" * 2), "variables add"),
        ("Account|User|NormShares|FairShare\na||0.5|\n", "Share is not a column"),
        (f"CLUSTER: a\n{SSHARE}\nCLUSTER: b\n{SSHARE}", "line 8: a second cluster"),
    ],
    ids=lambda value: value[:20],
)
def test_what_has_no_right_reading_is_refused(text, said):
    with pytest.raises(BadInput, match=said):
        imported(text)


def test_a_queues_unknown_attribute_is_named():
    classes, warnings = imported('<allocations><queue name="a" weight="3"/></allocations>')
    assert classes == {"a": {"share": 1}}
    assert "the attribute weight" in warnings


def test_a_table_of_accounts_may_list_one_that_is_in_no_cluster():
    rows = "Account|Descr|Cluster|ParentName|Share|GrpTRES", "a|a|c|root|3|1=64", "new|n||||"
    classes, warnings = imported("\n".join(rows))
    assert (classes["a"], "new" in classes) == ({"share": 3, "max": 64}, False)
    assert '"new" is in no cluster' in warnings


def test_a_row_of_totals_beneath_accounts_with_parents_is_no_account():
    classes, warnings = imported("Account,ParentName,Share\nroot,,1\na,root,3\nTotal,,4\n")
    assert [*classes] == ["a", "a/{user}"]
    assert "a row of totals is skipped" in warnings


def test_a_propertys_value_may_be_in_quotes():
    text = lines("""root.queues="a,b"|root.a.capacity="70"|root.b.capacity='30'""")
    assert imported(text)[0] == {"a": {"share": 70}, "b": {"share": 30}}
