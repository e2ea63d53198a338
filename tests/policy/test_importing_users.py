"""What Slurm's users get from an imported policy: their shares, their limits and their places."""

import pytest

from rackbank.common.errors import BadInput, Failure
from rackbank.policy.access import own_class, require_access
from rackbank.policy.classes import TOP, CpuAmount
from rackbank.policy.file import parse_policy
from rackbank.policy.importing import convert
from rackbank.policy.matching import CgroupMatcher, CgroupTree
from rackbank.policy.owners import Account, Owner
from tests.policy import samples

LAB = "Account - lab\nParent - lab\n"


def policy_of(text, **options):
    return parse_policy(convert(text, "file", **options).text, "policy")


def owner(name):
    return Owner(Account(1000, name))


def class_of(policy, account, user):
    return policy.find(own_class(policy, account, owner(user)))


@pytest.mark.parametrize(
    ("stated", "shares", "newcomer", "exceptions"),
    [
        (["1", "4", "0"], [1, 4, 0], 1, 2),
        (["parent", "parent", "-1"], [1, 1, 1], 1, 0),
        (["3", "3", "1"], [3, 3, 1], 1, 2),
        (["5", "2"], [5, 2], 1, 2),
        (["100", "200", "100", "parent"], [100, 200, 100, 100], 100, 1),
    ],
)
def test_only_users_with_a_share_of_their_own_get_a_table(stated, shares, newcomer, exceptions):
    policy = policy_of(LAB + "".join(f"User - u{n}:Fairshare={s}\n" for n, s in enumerate(stated)))
    assert [class_of(policy, "lab", f"u{n}").share for n in range(len(stated))] == shares
    assert class_of(policy, "lab", "newcomer").share == newcomer
    assert len(policy.tables) == 2 + exceptions


def test_a_user_has_a_share_in_each_of_their_accounts_and_in_no_other():
    more = "Parent - arts\nUser - u3:Fairshare=2\nParent - bio\nUser - u3:Fairshare=7\n"
    policy = policy_of(samples.DUMP + more)
    for account, share in ("arts", 2), ("science/bio", 7):
        assert class_of(policy, account, "u3").share == share
        require_access(policy, f"{account}/u3", owner("u3"))
    with pytest.raises(Failure, match="isn't open"):
        require_access(policy, "science/geo/u3", owner("u3"))
    with pytest.raises(Failure, match="someone else's"):
        require_access(policy, "arts/u3", owner("u1"))


def test_users_are_weighed_against_the_sub_accounts_beside_them():
    more = "Parent - science\nUser - u3:Fairshare=4\nUser - bio:Fairshare=3\n"
    policy = policy_of(samples.DUMP + more)
    busy = [own_class(policy, "science", owner(user)) for user in ("u3", "bio")]
    assert busy == ["science/u3", "science/bio~"]
    parts = policy.with_instances(busy).relative_share
    assert [parts[name] for name in (*busy, "science/bio")] == pytest.approx([0.4, 0.3, 0.2])
    with pytest.raises(Failure, match="isn't open"):
        require_access(policy, "science/bio/u3", owner("u3"))


@pytest.mark.parametrize("name", ["DOM\\ana", "ana$", "a b", "{user}", "../x", "1234", "é" * 150])
def test_any_user_keeps_their_share_and_their_logins(name):
    policy = policy_of(f"{LAB}User - '{name}':Fairshare=9\nUser - bo\n", match_users=True)
    own = class_of(policy, "lab", name)
    assert own.share == 9
    require_access(policy, own.name, owner(name))
    login = CgroupTree("/user.slice/user-1000.slice", owner=owner(name))
    found = CgroupMatcher(policy).assign(CgroupTree("/", (CgroupTree("/user.slice", (login,)),)))
    assert [unit.service_class for unit in found.units] == [own.name]


def test_a_newcomer_in_the_group_of_an_accounts_name_has_a_place_there():
    text = f"Account - art\nAccount - 7\n{LAB}User - bo\nParent - art\nUser - ana\n"
    policy = policy_of(f"{text}Parent - 7\nUser - cy\n", match_users=True)
    new, ana = (Owner(Account(1000, name), (Account(7, "lab"),)) for name in ("new", "ana"))
    require_access(policy, "lab/new", new)
    for name in "art/new", "7/new":
        with pytest.raises(Failure, match="isn't open"):
            require_access(policy, name, new)
    for user, leaf in (new, "lab/new"), (ana, "art/ana"), (owner("bo"), "lab/bo"):
        logins = CgroupTree("/user.slice", (CgroupTree("/user.slice/user-1000.slice", owner=user),))
        found = CgroupMatcher(policy).assign(CgroupTree("/", (logins,)))
        assert [unit.service_class for unit in found.units] == [leaf]


def test_a_users_limit_on_cpus_is_their_max():
    policy = policy_of(f"{LAB}User - ana:GrpTRES=cpu=4\nUser - bo\n")
    assert [class_of(policy, "lab", user).max for user in ("ana", "bo")] == [CpuAmount(4), None]
    policy = policy_of(f"{LAB}User - ana:GrpTRES=cpu=4\nUser - bo:GrpCPUs=4\n")
    assert class_of(policy, "lab", "newcomer").max == CpuAmount(4)


@pytest.mark.parametrize("form", samples.SLURM_FORMS)
@pytest.mark.parametrize(
    ("line", "hours"),
    [
        ("PriorityDecayHalfLife=14-0 # two weeks", 14 * 24),
        ("PriorityDecayHalfLife   = 1-12:30:00", 36.5),
        ("prioritydecayhalflife=90", 1.5),
        ("PriorityDecayHalfLife=02:00:00", 2),
        ("PriorityDecayHalfLife=0", 400 * 24),
        ("#PriorityDecayHalfLife=7-0", 0),
    ],
)
def test_the_half_life_holds_at_every_level(form, line, hours):
    accounts = samples.SLURM_FORMS[form]
    for policy in map(policy_of, (f"{line}\n{accounts}", f"{accounts}{line}\n")):
        found = {policy.half_life(parent) for parent in (TOP, "science", "science/bio", "arts")}
        assert found == {3600 * hours or None}


def test_a_bad_half_life_is_named():
    with pytest.raises(BadInput, match='line 3: PriorityDecayHalfLife "7 days"'):
        convert(f"{LAB}PriorityDecayHalfLife=7 days\n", "file")


@pytest.mark.parametrize(
    ("text", "leaf", "warned"),
    [
        ("".join(f"Account - a{n}\n" for n in range(1001)), "a0", "no room for a template"),
        (f"Account - {'a' * 150}\n", "a" * 150, "no room for a template"),
        (
            "Account - a\n"
            + "".join(f"Parent - {'a' * n}\nAccount - {'a' * n}a\n" for n in range(1, 8)),
            "/".join("a" * n for n in range(1, 9)),
            "no room for a template",
        ),
        (
            LAB + "".join(f"User - u{n}:Fairshare={n}\n" for n in range(2001)),
            "lab/u9",
            "lose their own",
        ),
    ],
    ids=["accounts", "bytes", "levels", "users"],
)
def test_what_a_policy_has_no_room_for_is_left_out_with_a_warning(text, leaf, warned):
    result = convert(text, "file")
    assert warned in "\n".join(result.warnings)
    assert parse_policy(result.text, "policy").is_leaf(leaf)
