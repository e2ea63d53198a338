import pytest

from rackbank.policy.file import parse_policy
from rackbank.policy.matching import CgroupMatcher, CgroupTree
from rackbank.policy.owners import Account, Owner

ANA = Owner(Account(1000, "ana"), (Account(1000, "ana"), Account(50, "staff")))
ROOT = Owner(Account(0, "root"), (Account(0, "root"),))


def branch(path, *children, owner=None):
    found = (CgroupTree(f"{path}/{c}", owner=ROOT) if isinstance(c, str) else c for c in children)
    return CgroupTree(path or "/", tuple(found), owner)


MACHINE = branch(
    "",
    branch("/machine.slice", "machine-qemu\\x2d1\\x2dvm.scope", "libpod-9f.scope"),
    branch(
        "/system.slice",
        *("nginx.service", "ssh.service", "docker.service", "docker-ab12.scope", "_cpu.service"),
        CgroupTree("/system.slice/notebook.service", owner=ANA),
        CgroupTree("/system.slice/idle.service", skip_reason="cpu.idle is set"),
    ),
    branch(
        "/user.slice",
        branch("/user.slice/user-0.slice", "session-1.scope", owner=ROOT),
        branch(
            "/user.slice/user-1000.slice",
            CgroupTree("/user.slice/user-1000.slice/session-2.scope"),
            owner=ANA,
        ),
    ),
)


def assigned(**matches):
    text = "".join(
        f'[classes."{name.replace("_", "/")}"]\nmatch = {{ {match} }}\n'
        for name, match in matches.items()
    )
    assignment = CgroupMatcher(parse_policy(text, "test")).assign(MACHINE)
    classes = {u.path.rpartition("/")[2]: u.service_class for u in assignment.units}
    return {name: each for name, each in classes.items() if each}, assignment


@pytest.mark.parametrize(
    ("match", "expected"),
    [
        ('units = ["nginx.service"]', ["nginx.service"]),
        ('units = [" nginx "]', ["nginx.service"]),
        ('units = ["docker*"]', ["docker-ab12.scope"]),
        ('units = ["cpu.service"]', ["_cpu.service"]),
        ("units = ['machine-qemu\\x2d1*']", ["machine-qemu\\x2d1\\x2dvm.scope"]),
        ('slices = ["machine"]', ["machine.slice"]),
        ('cgroups = ["/sys/fs/cgroup/machine.slice/"]', ["machine.slice"]),
        ('cgroups = ["/*/libpod-*"]', ["libpod-9f.scope"]),
        ('users = ["ana"]', ["notebook.service", "user-1000.slice"]),
        ("users = [1000]", ["notebook.service", "user-1000.slice"]),
        ('groups = ["sta*"]', ["notebook.service", "user-1000.slice"]),
        ('slices = ["user.slice"]', ["user-1000.slice"]),
        ('units = ["ssh.service"]', ["ssh.service"]),
    ],
)
def test_what_each_kind_of_match_finds(match, expected):
    classes, assignment = assigned(a=match)
    assert classes == dict.fromkeys(expected, "a")
    assert (assignment.conflicts, assignment.unmatched) == ([], {})


@pytest.mark.parametrize(
    "match", ['units = ["*"]', 'slices = ["*"]', 'cgroups = ["/"]', 'users = ["*"]', "groups = [0]"]
)
def test_no_wide_match_takes_what_the_machine_needs(match):
    classes, _ = assigned(a=match, default="")
    assert classes["nginx.service"] == "a"
    assert not classes.keys() & {"ssh.service", "docker.service", "user-0.slice", "idle.service"}
    assert not classes.keys() & {"system.slice", "user.slice", "session-1.scope"}


def test_a_default_class_takes_the_rest_but_only_once_some_class_adopts():
    classes, _ = assigned(web='units = ["nginx"]', default="")
    assert (classes["nginx.service"], classes["machine.slice"]) == ("web", "default")
    assert assigned(web="", default="")[0] == {}


@pytest.mark.parametrize(
    ("loser", "winner"),
    [
        ('slices = ["system.slice"]', 'units = ["notebook"]'),
        ('units = ["note*"]', 'users = ["ana"]'),
        ('groups = ["staff"]', 'users = ["ana"]'),
        ('users = ["ana"]', 'units = ["notebook"]'),
    ],
)
def test_of_two_classes_the_closer_match_wins_and_both_are_named(loser, winner):
    classes, assignment = assigned(a=loser, b=winner)
    assert classes["notebook.service"] == "b"
    assert assignment.conflicts[0].startswith('/system.slice/notebook.service is matched by "b"')
    assert 'and by "a"' in assignment.conflicts[0]


def test_a_parent_and_its_child_are_no_conflict():
    classes, assignment = assigned(a='slices = ["machine"]', a_x="", a_y='units = ["libpod-*"]')
    assert (sorted(classes.values()), assignment.conflicts) == (["a/x", "a/y"], [])


@pytest.mark.parametrize(
    ("match", "said"),
    [
        ('units = ["ngnix"]', "finds nothing"),
        ('cgroups = ["/system.slice/../user.slice"]', "finds nothing"),
        ('users = ["[", "ana\\nx"]', "finds nothing"),
        ('units = ["machine.slice"]', "list it under slices"),
        ('cgroups = ["/system.slice/nginx.service/workers"]', "match that as a whole"),
    ],
)
def test_a_match_that_finds_nothing_is_reported(match, said):
    classes, assignment = assigned(a=match)
    assert classes == {}
    assert assignment.unmatched
    assert all(said in text and "\n" not in text for text in assignment.unmatched.values())


@pytest.mark.parametrize("blank", [" ", "/sys/fs/cgroupsystem.slice"])
def test_a_slip_in_a_path_finds_nothing(blank):
    policy = parse_policy(f'[classes.a]\nmatch.cgroups = ["{blank}"]', "test")
    assignment = CgroupMatcher(policy).assign(MACHINE)
    assert {unit.service_class for unit in assignment.units} == {None}
    assert len(assignment.unmatched) == 1


@pytest.mark.parametrize("name", ["sshd", "ssh", "getty", "serial\\x2dgetty"])
def test_the_slice_that_awaits_a_login_keeps_its_weight_while_it_is_empty(name):
    machine = branch("", branch("/system.slice", "web.service", f"system-{name}.slice"))
    policy = parse_policy('[classes.default]\nmatch.slices = ["system"]', "test")
    units = CgroupMatcher(policy).assign(machine).units
    assert [unit.path for unit in units if unit.service_class] == ["/system.slice/web.service"]


def test_the_slice_of_logins_is_never_taken_whole_as_root_may_yet_log_in():
    matcher = CgroupMatcher(parse_policy('[classes.a]\nmatch.slices = ["user"]', "test"))
    found = branch("", branch("/user.slice", "user-1000.slice"))
    assert [unit.path for unit in matcher.assign(found).units] == ["/user.slice/user-1000.slice"]


def test_cluster_daemons_are_spared_and_work_with_a_similar_name_is_not():
    spared = ["k3s", "etcd", "keepalived", "gpfs", "ceph-osd@3", "sbd", "systemd-journald"]
    work = ["systemd-nspawn@db", "systemd-vmspawn@vm", "rpc-gateway", "nfs-backup", "k3s-demo"]
    machine = branch("", branch("/system.slice", *(f"{n}.service" for n in spared + work)))
    policy = parse_policy('[classes.a]\nmatch.units = ["*"]', "test")
    adopted = [
        unit.path for unit in CgroupMatcher(policy).assign(machine).units if unit.service_class
    ]
    assert adopted == [f"/system.slice/{name}.service" for name in work]
