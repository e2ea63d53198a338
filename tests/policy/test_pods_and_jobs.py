"""How a policy's keys and templates find Kubernetes' pods and Slurm's jobs."""

import pytest

from rackbank.banking.policy_warnings import policy_warnings
from rackbank.common.errors import BadInput, Failure
from rackbank.policy.access import own_class, require_access
from rackbank.policy.file import parse_policy, shares_as_toml
from rackbank.policy.matching import CgroupMatcher, CgroupTree
from rackbank.policy.owners import Account, Owner
from rackbank.policy.workloads import Pod, SlurmJob

ANA = Owner(Account(1001, "ana"), (Account(50, "bio"), Account(51, "gpu")))
BO = Owner(Account(1002, "bo"), (Account(60, "chem"),))
SCOPE = "/system.slice/n1_slurmstepd.scope"
PODS = {
    "web": Pod("team-a", "web", (("app", "web-1"), ("tier", "front"))),
    "etl": Pod("team-b", "etl", (("tier", "batch"),)),
    "stray": Pod("default", "stray"),
    "dns": Pod("kube-system", "dns", (("tier", "front"),)),
}
JOBS = {
    "job_1": (ANA, SlurmJob("1", "genes", "short")),
    "job_2": (BO, SlurmJob("2", "genes", "long")),
    "job_3": (ANA, SlurmJob("3", "", "long")),
}


def policy_of(tables):
    lines = (
        f'[classes."{name}"]\nmatch = {{ {match} }}' if match else f'[classes."{name}"]'
        for name, match in tables.items()
    )
    return parse_policy("\n".join(lines), "p.toml")


def classes_of(tables):
    """Each unit's class, by the last part of its path, scanned as the agent would."""
    matcher, qos = CgroupMatcher(policy_of(tables)), "/kubepods.slice/kubepods-burstable.slice"
    pods = tuple(CgroupTree(f"{qos}/{name}", workload=pod) for name, pod in PODS.items())
    jobs = [CgroupTree(f"{SCOPE}/{n}", owner=user, workload=job) for n, (user, job) in JOBS.items()]
    scope = CgroupTree(SCOPE, (*jobs, CgroupTree(f"{SCOPE}/system")) * matcher.finds_jobs)
    kubepods = CgroupTree("/kubepods.slice", (CgroupTree(qos, pods),) * matcher.finds_pods)
    result = matcher.assign(CgroupTree("/", (kubepods, CgroupTree("/system.slice", (scope,)))))
    return {unit.path.rpartition("/")[2]: unit.service_class for unit in result.units}


def test_without_keys_for_them_pods_and_jobs_are_one_unit_each():
    tables = {"k8s": 'slices = ["kubepods"]', "hpc": 'units = ["*slurmstepd.scope"]'}
    assert classes_of(tables | {"people": 'users = ["*"]', "people/{user}": ""}) == {
        "kubepods.slice": "k8s",
        "n1_slurmstepd.scope": "hpc",
    }


@pytest.mark.parametrize(
    ("tables", "expected"),
    [
        ({"{namespace}": 'namespaces = ["team-*"]'}, ["team-a", "team-b", None, None]),
        (
            {"{namespace}": 'namespaces = ["*"]', "default": ""},
            ["team-a", "team-b", "default~", None],
        ),
        ({"all": 'namespaces = ["*"]'}, ["all", "all", "all", None]),
        ({"{namespace}": 'namespaces = ["kube-system"]'}, [None, None, None, "kube-system"]),
        ({"a": 'namespaces = ["team-a"]', "b": 'slices = ["kubepods*"]'}, ["a", "b", "b", None]),
        ({"a": 'namespaces = ["team-a"]', "b": 'pod_labels = ["tier"]'}, ["b", "b", None, None]),
        ({"a": 'pod_labels = ["app=web-*,tier==front"]'}, ["a", None, None, None]),
        ({"a": 'pod_labels = ["!app, tier != batch"]'}, [None, None, "a", None]),
        ({"a": 'pod_labels = { app = "*", tier = "batch" }'}, [None] * 4),
        ({"a": 'pod_labels = { tier = "batch" }'}, [None, "a", None, None]),
        (
            {
                "{namespace}": 'namespaces = ["team-*"]',
                "{namespace}/rest": "",
                "{namespace}/low": 'pod_labels = ["tier=batch"]',
            },
            ["team-a/rest", "team-b/low", None, None],
        ),
    ],
)
def test_each_pod_is_a_unit_and_kube_system_must_be_named(tables, expected):
    found = classes_of(tables)
    assert [found[name] for name in PODS] == expected


@pytest.mark.parametrize(
    ("tables", "expected"),
    [
        ({"{user}": 'slurm_partitions = ["*"]'}, ["ana", "bo", "ana"]),
        ({"{group}/{user}": 'slurm_partitions = ["long"]'}, [None, "chem/bo", "bio/ana"]),
        ({"{account}/{user}": 'slurm_accounts = ["*"]'}, ["genes/ana", "genes/bo", "no~owner/ana"]),
        ({"{user}/{account}": 'slurm_accounts = ["genes"]'}, ["ana/genes", "bo/genes", None]),
        ({"a": 'slurm_partitions = ["long"]', "b": "slurm_users = [1002]"}, [None, "b", "a"]),
        ({"a": 'slurm_groups = ["gpu"]', "b": 'users = ["bo"]'}, ["a", None, "a"]),
        ({"a": 'slurm_users = ["bo"]', "b": 'units = ["*slurmstepd.scope"]'}, ["b", "a", "b"]),
    ],
)
def test_each_job_is_a_unit_and_slurms_own_processes_are_left_alone(tables, expected):
    found = classes_of(tables)
    assert [found[name] for name in (*JOBS, "system")] == [*expected, None]


@pytest.mark.parametrize(
    ("tables", "words"),
    [
        ({"{namespace}": 'users = ["*"]'}, "what users finds has no namespace"),
        ({"a": 'slices = ["kubepods"]', "a/{namespace}": ""}, "has no namespace"),
        ({"{account}/{user}": 'users = ["*"]'}, "has no account"),
        ({"{user}": 'namespaces = ["*"]'}, "has no user"),
        ({"{namespace}/{user}": ""}, "a pod has no {user}"),
        ({"{namespace}": "", "{account}": ""}, "collides"),
        ({"a": 'namespaces = ["*"]', "{namespace}": 'namespaces = ["t*"]'}, "the same work"),
        ({"a": 'slurm_accounts = ["*"]', "{user}": 'slurm_partitions = ["*"]'}, "the same work"),
        ({"a": 'namespaces = ["Team_A"]'}, "can never match"),
        ({"a": 'pod_labels = ["app in (a, b)"]'}, "write a selector"),
        ({"a": 'pod_labels = [""]'}, "write a selector"),
        ({"a": 'pod_labels = { app.kubernetes = "x" }'}, "in quotes"),
    ],
)
def test_what_can_never_match_is_refused(tables, words):
    with pytest.raises(BadInput) as error:
        policy_of(tables)
    assert words in str(error.value)


def test_a_table_is_an_exception_only_if_it_matches_by_its_templates_owners():
    tables = {"{namespace}": 'namespaces = ["*"]', "a": 'namespaces = ["a"]', "b": 'users = ["bo"]'}
    policy = policy_of(tables | {"c": 'pod_labels = { tier = "batch" }'})
    assert [policy.find(name).template for name in "abc"] == ["{namespace}", None, None]
    assert parse_policy(shares_as_toml(policy), "again") == policy


@pytest.mark.parametrize("template", ["{namespace}", "{account}/{user}"])
def test_a_user_gets_no_second_share_by_running_work_among_pods_or_jobs(template):
    policy = policy_of({template: ""})
    with pytest.raises(Failure, match="is for"):
        require_access(policy, own_class(policy, template, ANA), ANA)


def test_a_template_for_one_groups_jobs_is_closed_to_other_users():
    policy = policy_of({"bio": 'slurm_groups = ["bio"]', "bio/{user}": ""})
    require_access(policy, "bio/ana", ANA)
    with pytest.raises(Failure, match="isn't open"):
        require_access(policy, "bio/bo", BO)


@pytest.mark.parametrize(
    ("limited", "matching", "count"),
    [("k", "k/{namespace}", 1), ("k/{namespace}", "k", 1), ("web", "web", 1), ("web", "k", 0)],
)
def test_a_memory_limit_that_pods_would_escape_is_named(limited, matching, count):
    tables = dict.fromkeys(("k", "k/{namespace}", "web"), "")
    tables[limited] += 'node_memory_max = "1G"\n'
    tables[matching] += 'match.namespaces = ["*"]\n'
    if matching == "web":
        del tables["k/{namespace}"]
    policy = parse_policy("".join(f'[classes."{n}"]\n{keys}' for n, keys in tables.items()), "test")
    warnings = [each for each in policy_warnings(policy) if "bind pods" in each]
    assert [limited in each for each in warnings] == [True] * count
