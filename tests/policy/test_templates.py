"""Templates: how owners are spelt, what instances inherit, who may use them, and bad policies."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rackbank.common.errors import BadInput, Failure
from rackbank.policy.access import own_class, present_class, require_access
from rackbank.policy.changes import changes_between, describe_change, set_class_keys
from rackbank.policy.classes import CpuAmount, effective_leaf
from rackbank.policy.file import parse_policy, shares_as_toml
from rackbank.policy.matching import CgroupMatcher, CgroupTree
from rackbank.policy.owners import Account, Owner, decode_part, encode_part, is_owner_part

LABS = """
half_life = "1d"
[classes.bio]
share = 20
half_life = "7d"
[classes."bio/{user}"]
match = { groups = ["bio"] }
max = 8
max_over = "10m"
node_memory_max = "25%"
[classes."bio/head"]
share = 2
[classes.others]
match = { slices = ["user.slice"] }
[classes."others/{user}"]
[notices]
mail = "{user}@example.org"
"""
NESTED = """
[classes."{group}/{user}"]
match = { users = ["*"] }
max = 4
[classes.bio]
share = 3
[classes."{group}/head"]
share = 2
[classes.web]
match = { units = ["nginx"] }
"""


def owner(name, *groups, uid=1000):
    return Owner(Account(uid, name), tuple(Account(50 + n, g) for n, g in enumerate(groups)))


def parsed(text):
    return parse_policy(text.replace("; ", "\n"), "p.toml")


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("ana.b-c@lab", "ana.b-c@lab"),
        ("DOM\\ana", "DOM%5Cana"),
        ("DOM%5Cana", "DOM%255Cana"),
        ("ana$", "ana%24"),
        ("ana b", "ana%20b"),
        ("..", "%2E."),
        ("a/b", "a%2Fb"),
        ("uid~7", "uid%7E7"),
        ("{user}", "%7Buser%7D"),
        ("\x1b[2J", "%1B%5B2J"),
        ("Zoë", "Zoë"),
        ("a\udcff", "a%FF"),
    ],
)
def test_an_owners_name_is_encoded_and_read_back(name, part):
    assert (encode_part(name), decode_part(part)) == (part, name)


@given(st.lists(st.text(min_size=1, max_size=200), min_size=2, max_size=2, unique=True))
def test_any_two_names_get_their_own_leaves(names):
    policy = parsed(NESTED)
    one, other = (policy.leaf_for("{group}/{user}", owner("x" * 60 + n, n)) for n in names)
    assert one.split("/")[0] != other.split("/")[0]
    assert one.split("/")[1] != other.split("/")[1]
    assert policy.is_leaf(one)
    assert len(one.encode()) <= 200
    assert all(map(is_owner_part, one.split("/")))


def test_an_id_with_no_name_differs_from_a_name_of_digits():
    policy = parsed(LABS)
    assert policy.leaf_for("bio", owner("", uid=7)) == "bio/uid~7"
    assert policy.leaf_for("bio", owner("7")) == "bio/7"


def test_an_exception_overrides_only_the_keys_that_it_sets():
    policy = parsed(LABS)
    ana, head = policy.find("bio/ana"), policy.find("bio/head")
    assert (ana.share, head.share) == (1, 2)
    assert (head.max, head.max_over, head.node_memory_max.size(400)) == (CpuAmount(8), 600, 100)
    assert head.owners == {"{user}": "head"}
    assert (policy.half_life(""), policy.half_life("bio")) == (86400, 7 * 86400)


def test_the_tree_has_only_the_instances_that_are_asked_for():
    policy = parsed(NESTED)
    assert list(policy.classes) == ["web"]
    tree = policy.with_instances(["chem/bo", "bio/head", "bio/ana", "a b", "web/x", "a/b/c"])
    assert list(tree.leaves) == ["web", "bio/ana", "bio/head", "chem/bo"]
    assert tree.relative_share["bio"] == pytest.approx(3 / 5)
    assert tree.relative_share["bio/head"] == pytest.approx(2 / 3)
    assert tree.capped == {"bio/ana", "bio/head", "chem/bo"}
    assert tree.classes["chem/bo"].owners == {"{group}": "chem", "{user}": "bo"}


def test_an_ordinary_class_beside_a_template_is_nobodys_instance():
    policy = parsed(NESTED)
    assert policy.leaf_for("{group}", owner("ana", "web")) == "web~/ana"
    assert policy.find("web~/ana").owners == {"{group}": "web", "{user}": "ana"}
    assert (policy.find("web").template, policy.is_leaf("web")) == (None, True)


def test_work_in_a_class_that_gains_a_template_stays_under_its_cap():
    policy = parsed(LABS)
    leaf = effective_leaf(policy, "bio")
    assert leaf == "bio/no~owner"
    assert policy.with_instances([leaf]).capped == {leaf}


def test_the_node_mins_of_many_instances_shrink_beside_a_named_one():
    policy = parsed(
        'classes.web.node_min = "40%"; classes.u.share = 1; classes."u/{user}".node_min = "10%"'
    )
    assert policy.with_instances(["u/a", "u/b"]).node_mins()["u/a"] == pytest.approx(0.1)
    crowded = policy.with_instances([f"u/n{n}" for n in range(20)]).node_mins()
    assert (crowded["web"], crowded["u/n3"]) == pytest.approx((0.4, 0.03))


def test_logins_go_to_their_users_instances_without_a_warning():
    def login(uid, *names):
        path = f"/user.slice/user-{uid}.slice"
        return CgroupTree(path, (CgroupTree(f"{path}/session-1.scope"),), owner(*names, uid=uid))

    logins = login(1, "ana", "ana", "bio"), login(2, "DOM\\bo", "chem"), login(0, "root", "root")
    machine = CgroupTree("/", (CgroupTree("/user.slice", logins),))
    found = CgroupMatcher(parsed(LABS)).assign(machine)
    assert [unit.service_class for unit in found.units] == ["bio/ana", "others/DOM%5Cbo", None]
    assert found.conflicts == []


def test_a_user_gets_their_own_instance_and_only_in_their_own_lab():
    policy, ana, bo = parsed(LABS), owner("ana", "bio"), owner("DOM\\bo", "chem")
    assert own_class(policy, "bio", ana) == own_class(policy, "bio/{user}", ana) == "bio/ana"
    assert own_class(policy, "others/DOM\\bo", bo) == "others/DOM%5Cbo"
    require_access(policy, "bio/ana", ana)
    require_access(policy, "others/DOM%5Cbo", bo)
    require_access(policy, "bio/head", ana, any_instance=True)
    with pytest.raises(Failure, match='someone else\'s; for yours, use "bio"'):
        require_access(policy, "bio/head", ana)
    with pytest.raises(Failure, match="isn't open to you"):
        require_access(policy, own_class(policy, "bio", bo), bo)
    with pytest.raises(Failure, match="someone else's"):
        require_access(parsed(NESTED), "chem/ana", ana)


@pytest.mark.parametrize(
    ("parent", "match"),
    [
        ("others", 'match.users = ["*"]'),
        ("others", 'match.slices = ["user.slice"]'),
        ("default", ""),
    ],
)
def test_the_template_for_everyone_else_gives_a_lab_member_no_second_share(parent, match):
    labs = [f'[classes.{n}]; match.groups = ["{n}"]; [classes."{n}/{{user}}"]' for n in "ab"]
    rest = [f"[classes.{parent}]", match, f'[classes."{parent}/{{user}}"]']
    policy = parsed("; ".join([*labs, *rest, '[classes.batch]; [classes."batch/{user}"]']))
    require_access(policy, f"{parent}/bo", owner("bo", "staff"))
    for name in "a/ana", "b/ana", "batch/ana":
        require_access(policy, name, ana := owner("ana", "a", "b"))
    with pytest.raises(Failure, match="isn't open to you"):
        require_access(policy, f"{parent}/ana", ana)


def test_a_class_that_adopts_other_work_gives_a_user_with_an_instance_no_second_share():
    ordinary = (
        '[classes.web]; match.units = ["nginx"]; [classes."web/a"]; [classes.default]; '
        '[classes.ci]; match.units = ["ci"]; groups = ["bio"]; [classes.pool]; '
        '[classes.lab]; match.groups = ["chem"]; '
    )
    policy = parsed(ordinary + '[classes.u]; [classes."u/{user}"]; match.users = ["ana"]')
    ana, cy = owner("ana", "bio"), owner("cy", "bio", uid=1001)
    for name in "web/a", "default", "lab":
        with pytest.raises(Failure, match="isn't open to you"):
            require_access(policy, name, ana)
        require_access(policy, name, ana, any_instance=True)
        require_access(policy, name, cy)
        require_access(parsed(ordinary), name, ana)
    for name in "ci", "pool":
        require_access(policy, name, ana)
    require_access(policy, "lab", owner("ana", "chem"))


def test_a_services_account_may_enter_its_class_beside_a_template_for_all_users():
    require_access(parsed(NESTED), "web", Owner(Account(33, "www-data"), is_system=True))


@pytest.mark.parametrize("text", [LABS, NESTED])
def test_an_exception_that_adopts_a_user_is_their_instance(text):
    policy = parsed(text + '[classes."bio/guests"]; match.users = ["cy"]; max = 1')
    cy, ana = owner("cy", "bio"), owner("ana", "bio")
    assert own_class(policy, "bio", cy) == own_class(policy, "bio/{user}", cy) == "bio/guests"
    assert present_class(policy, "bio/cy", cy) == "bio/guests"
    assert own_class(policy, "bio", ana) == present_class(policy, "bio/ana", ana) == "bio/ana"
    require_access(policy, "bio/guests", cy)
    with pytest.raises(Failure, match='for yours, use "'):
        require_access(policy, "bio/cy", cy)


@pytest.mark.parametrize("text", [NESTED, "[classes.a]"])
@pytest.mark.parametrize("name", ["a/" * 450, "a/" * 2_000_000, "é" * 2_000_000], ids=len)
def test_a_huge_class_name_is_only_an_unknown_class(text, name):
    policy = parsed(text)
    assert policy.lineage(name) == []
    with pytest.raises(BadInput, match="has no class"):
        policy.require_leaf(own_class(policy, name, owner("ana", "bio")))


@pytest.mark.parametrize("text", [LABS, NESTED])
def test_shares_read_back_the_same(text):
    policy = parsed(text)
    again = parsed(shares_as_toml(policy))
    for name, each in policy.outline.classes.items():
        same = again.outline.classes[name]
        assert (same.share, same.max, same.max_over) == (each.share, each.max, each.max_over)
        assert (same.template, same.half_life) == (each.template, each.half_life)


def test_setting_a_key_of_an_instance_adds_an_exception():
    edited = set_class_keys(LABS.replace('"1d"', '"2d"'), "bio/DOM\\bo", {"max": 2}, create=False)
    changes = map(describe_change, changes_between(parsed(LABS), parsed(edited)))
    assert list(changes) == ["bio/DOM%5Cbo added", "[top level] half_life 1d -> 2d"]


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ('[classes."{user}"]; [classes."{group}"]', 'collides with "{user}"'),
        ('[classes."{group}/{user}"]; [classes."a/{group}"]', 'collides with "a/{user}"'),
        ('[classes."{user}/{user}"]', "comes twice"),
        ('[classes."{usr}"]', "did you mean"),
        ('[classes."lab-{user}"]', "must be a whole part"),
        ('[classes."a/{user}"]', "its parent has no table"),
        ("[classes.'{user}']; [classes.'DOM\\ana']", 'is spelt "DOM%5Cana"'),
        ('[classes."a%20b"]', "not a class name"),
        (f'[classes.{"a" * 140}]; [classes."{"a" * 140}/{{user}}"]', "could be longer than 200"),
        (
            '[classes.a]; [classes."a/{user}"]; match.groups = ["x"]; '
            '[classes.b]; [classes."b/{user}"]; match.groups = ["x"]',
            'b/{user}": it can never match, since "a/{user}"',
        ),
        ('[classes."{user}"]; max = 2; [classes.ana]; min = 4', "ana: min 4 is above max 2"),
        ('[classes.a]; max_over = "1h"', "set max too"),
        ('[classes.a]; half_life = "soon"', 'such as "10m" or "7d"'),
        ("[classes.a]; node_memory_max = 16", "at least 1M"),
        ('[classes.a]; [notices]; mail = "-t {user}"', "write one address"),
        ('[classes.a]; [notices]; mail = "{user}@a@b"', "write one address"),
        ('[classes."{user}"]; match.users = []', "its match lists nothing"),
        ('[classes.a]; [notices]; command = ["tell"]', "full path"),
    ],
)
def test_a_bad_policy_gets_an_error_that_names_the_cause(text, error):
    with pytest.raises(BadInput) as raised:
        parsed(text)
    assert error in str(raised.value)
