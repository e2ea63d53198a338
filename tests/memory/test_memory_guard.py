"""The guard on trees of plain files. They show what is written, and not what the kernel does."""

import os
import shutil
from functools import partial
from types import SimpleNamespace

import pytest

from rackbank.agents.adoption.meters import MeteredUnit
from rackbank.agents.adoption.scanner import CgroupHandle
from rackbank.agents.adoption.settings import MEMORY_ORIGINALS, ReleaseMarker
from rackbank.agents.adoption.systemd import UNSET, Systemd
from rackbank.agents.cgroups.cgroup import Cgroup
from rackbank.agents.cgroups.memory import LIMIT_FILES, node_bytes
from rackbank.agents.memory import guard, service, usage
from rackbank.agents.memory.guard import MemoryGuard
from rackbank.banking.memory import MIB
from rackbank.clients import Failure, release
from rackbank.hierarchy.events import KilledForMemory, OverMemoryLimit
from rackbank.policy.file import parse_policy
from rackbank.policy.matching import CgroupUnit

POLICY = '[classes.free]\nmatch.units = ["x"]\n[classes."{user}"]\nnode_memory_max = "1000M"'
ANA, BO = "/user.slice/user-1000.slice", "/user.slice/user-1001.slice"
FILES = {"MemoryMax": "memory.max", "MemorySwapMax": "memory.swap.max"}


class FakeSystemd(Systemd):
    """Keeps one unit's limits, and writes all its files whenever one is set, as systemd does."""

    def __init__(self, root):
        super().__init__(root / "run")
        self.folder, self.unit_file = root / ANA.lstrip("/"), root / "unit"
        self.properties, self.is_up = dict.fromkeys(FILES, UNSET), True

    def drop_ins(self):
        return sorted(self._runtime.rglob("*.conf"))

    def _call(self, path, interface, method, signature, *body):
        if not self.is_up:
            raise Failure("the bus is down")
        if method == "Get":
            files = {"FragmentPath": self.unit_file, "DropInPaths": self.drop_ins()}
            return [("v", (files | self.properties)[body[1]])]
        if method == "GetUnit":
            return [body[0]]
        unit, _, [(name, (_, size))] = body
        self.properties[name] = size
        (folder := self._runtime / f"system.control/{unit}.d").mkdir(parents=True, exist_ok=True)
        (folder / f"50-{name}.conf").write_text(f"{name}={'infinity' if size == UNSET else size}\n")
        for key, size in self.properties.items() if self.folder.exists() else ():
            (self.folder / FILES[key]).write_text("max" if size == UNSET else str(size))
            (self.folder / "cpu.max").write_text("50000 100000")
        return []


class Node:
    """A guard, and the cgroups that it is given. Sizes are in megabytes."""

    def __init__(self, root, version):
        self.root, self.version, self.cgroups, self.kills = root, version, {}, 0
        self.state, self.proc, self.systemd = root / "state", root / "proc", FakeSystemd(root)
        self.state.mkdir()
        self.proc.mkdir()
        (self.proc / "vmstat").write_text("nr_free_pages 1\noom_kill 0\n")
        self.policy = parse_policy(POLICY, "test")
        self.guard = MemoryGuard(self.state, self.systemd, self.proc)

    def write(self, path, **files):
        for name, text in files.items():
            (self.root / path.lstrip("/") / name.replace("__", ".")).write_text(f"{text}\n")

    def add(self, path, name, held=10, unit=None, **more):
        (folder := self.root / path.lstrip("/")).mkdir(parents=True)
        for file in LIMIT_FILES[self.version].values():
            (folder / file).write_text("max" if self.version == 2 else str(2**63 - 4096))
        self.write(path, cgroup__procs="", memory__oom_control="", cgroup__event_control="")
        self.write(path, memory__events="oom 0\noom_kill 0", memory__events__local="oom 0")
        self.hold(path, held, **more)
        cgroup = Cgroup(self.version, str(folder), str(folder), None)
        handle = CgroupHandle(path, folder.stat().st_ino, cgroup, unit)
        self.cgroups = self.cgroups | {path: (name, handle)}

    def remove(self, path):
        shutil.rmtree(self.root / path.lstrip("/"))
        self.cgroups = {each: found for each, found in self.cgroups.items() if each != path}

    def hold(self, path, held, cache=0, dirty=0, swap=0):
        stat = {"anon": held, "inactive_file": cache, "file_dirty": dirty}
        if self.version == 1:
            stat = {"active_anon": held, "inactive_file": cache, "dirty": dirty, "swap": swap}
        prefix, total = "total_" * (self.version == 1), (held + cache) * MIB
        lines = "\n".join(f"{prefix}{name} {size * MIB}" for name, size in stat.items())
        self.write(path, memory__stat=lines, memory__swap__current=swap * MIB)
        self.write(path, memory__current=total, memory__usage_in_bytes=total)
        self.write(path, memory__max_usage_in_bytes=total)

    def kill(self, path, at_own_limit=True):
        self.kills += 1
        (self.proc / "vmstat").write_text(f"nr_free_pages 1\noom_kill {self.kills}\n")
        self.write(path, memory__events=f"oom {self.kills}\noom_kill {self.kills}")
        if at_own_limit and self.version == 2:
            self.write(path, memory__events__local=f"oom {self.kills}")
        elif at_own_limit:
            alarm = (self.root / path.lstrip("/") / "cgroup.event_control").read_text().split()[0]
            os.eventfd_write(int(alarm), 1)

    def update(self, busy=None, is_enforcing=True):
        busy = set(self.cgroups if busy is None else busy)
        return self.guard.update(self.policy, self.cgroups, busy, is_enforcing=is_enforcing)

    def limit(self, path, kind="memory"):
        text = (self.root / path.lstrip("/") / LIMIT_FILES[self.version][kind]).read_text().strip()
        return None if text in ("max", "-1", str(2**63 - 4096)) else int(text) / MIB

    def set_limit(self, path, size):
        self.write(path, **{LIMIT_FILES[self.version]["memory"]: size * MIB})


@pytest.fixture(params=[1, 2], ids=["v1", "v2"])
def node(request, tmp_path):
    yield (node := Node(tmp_path, request.param))
    node.guard.close()


@pytest.fixture
def v2(tmp_path):
    return Node(tmp_path, 2)


def test_only_classes_with_a_limit_get_one_and_swap_is_no_way_out(node):
    node.add(ANA, "ana")
    node.add("/x.service", "free")
    node.update()
    assert (node.limit(ANA), node.limit("/x.service")) == (1000, None)
    assert node.limit(ANA, "swap") == (1000 if node.version == 1 else 0)


@pytest.mark.parametrize(
    ("memory", "limit"),
    [
        ({"held": 2000}, 2250),
        ({"held": 400, "swap": 1600}, 2250),
        ({"held": 400, "cache": 1600, "dirty": 1600}, 2250),
        ({"held": 400, "cache": 1600}, 1000),
    ],
)
def test_a_limit_leaves_room_for_what_cant_be_given_up(node, memory, limit):
    node.add(ANA, "ana", **memory)
    node.update()
    assert node.limit(ANA) == limit
    node.hold(ANA, 100)
    node.update()
    assert node.limit(ANA) == 1000


def test_cache_that_refuses_to_go_keeps_the_limit_up(v2, monkeypatch):
    def refuse(*_):
        raise BlockingIOError

    monkeypatch.setattr(usage, "write", refuse)
    v2.add(ANA, "ana", 400, cache=1600)
    v2.update()
    assert v2.limit(ANA) == 2016


def test_growth_since_the_plan_is_allowed_for(node, monkeypatch):
    node.add(ANA, "ana", 500)
    monkeypatch.setattr(guard, "make_room", lambda _, size: node.hold(ANA, 1600) or size)
    node.update()
    assert node.limit(ANA) == 1800


def test_the_cgroups_of_a_class_share_its_limit_until_one_goes(node):
    node.add(ANA, "ana", 300)
    node.add("own:ana", "ana", 100)
    node.update()
    assert (node.limit(ANA), node.limit("own:ana")) == (900, 700)
    node.remove("own:ana")
    node.update(busy=[])
    assert node.limit(ANA) == 1000
    assert "own:ana" not in (node.state / MEMORY_ORIGINALS).read_text()


@pytest.mark.parametrize("how", ["policy", "observe", "release"])
def test_the_originals_come_back(node, how):
    node.add(ANA, "ana")
    node.add(BO, "bo")
    node.set_limit(BO, 3000)
    node.update()
    assert (node.limit(ANA), node.limit(BO)) == (1000, 1000)
    node.guard.close()
    node.guard = MemoryGuard(node.state, node.systemd, node.proc)  # The agent has restarted.
    if how == "policy":
        node.policy = parse_policy('[classes."{user}"]', "test")
    if how == "release":
        assert release.release([node.state])["restored"] == [ANA, BO]
    node.update(is_enforcing=how != "observe")
    assert (node.limit(ANA), node.limit(BO), node.limit(ANA, "swap")) == (None, 3000, None)
    assert not (node.state / MEMORY_ORIGINALS).exists()


def test_an_administrators_limit_is_never_raised_and_becomes_the_original(node):
    node.add(ANA, "ana")
    node.set_limit(ANA, 200)
    node.update()
    assert (node.limit(ANA), node.limit(ANA, "swap")) == (200, None)
    for theirs, in_force in ((5000, 1000), (300, 300), (4000, 1000)):
        node.set_limit(ANA, theirs)
        node.update()
        assert node.limit(ANA) == in_force
    node.update(is_enforcing=False)
    assert node.limit(ANA) == 4000


def test_a_damaged_or_deleted_file_of_originals_is_written_again(node):
    node.add(ANA, "ana")
    node.update()
    for harm in (lambda file: file.write_text("{"), lambda file: file.unlink()):
        harm(node.state / MEMORY_ORIGINALS)
        node.update()
    release.release([node.state])
    assert node.limit(ANA) is None


def test_observing_says_who_is_over_and_writes_nothing(node):
    node.add(ANA, "ana", 1200)
    node.add(BO, "bo", 900, cache=5000)
    assert node.update(is_enforcing=False) == [OverMemoryLimit("ana", 1200 * MIB, 1000 * MIB)]
    assert node.update(is_enforcing=False) == []
    assert (node.limit(ANA), list(node.state.iterdir())) == (None, [])


def test_a_kill_at_the_limit_is_reported_once_with_its_command_made_harmless(node):
    (process := node.proc / "77").mkdir()
    (process / "statm").write_text(f"0 {900 * MIB // os.sysconf('SC_PAGE_SIZE')} 0")
    (process / "comm").write_bytes(b"a\x1b[2J\n\xff\n")
    (process / "status").write_text("Name:\ta\nUid:\t1000\t1000\n")
    node.add(ANA, "ana")
    node.add(BO, "bo")
    node.update()
    node.write(ANA, cgroup__procs=77)
    node.hold(ANA, 950)
    node.update()
    shutil.rmtree(process)
    node.kill(ANA)
    assert node.update() == [KilledForMemory("ana", 1, 1000 * MIB, "a?[2J?\ufffd", 1000)]
    assert node.update() == node.update() == []
    node.kill(ANA, at_own_limit=False)
    assert node.update() == node.update() == []


def test_a_service_that_ends_with_its_victim_is_reported(node):
    node.add("/web.service", "ana", 900)
    node.update()
    node.kill("/web.service")
    node.remove("/web.service")
    assert node.update() == [KilledForMemory("ana", 1, 1000 * MIB)]


def test_idle_logins_are_read_only_in_rotation(node, monkeypatch):
    for number in range(50):
        node.add(f"/user-{number}.slice", f"u{number}")
    node.update(), node.update()
    read = []
    for name in ("read_memory", "read_usage"):
        real = getattr(guard, name)
        monkeypatch.setattr(guard, name, lambda c, real=real: read.append(c) or real(c))
    node.update(busy=["/user-7.slice"])
    assert len(read) <= guard.CHECKED_PER_PASS + 1


def test_a_unit_is_set_through_systemd_and_keeps_its_exact_quota(v2):
    v2.add(ANA, "ana", unit="user-1000.slice")
    v2.write(ANA, cpu__weight=100, cpu__max="50500 100000")
    v2.update()
    assert v2.systemd.properties == {"MemoryMax": 1000 * MIB, "MemorySwapMax": 0}
    assert (v2.systemd.folder / "cpu.max").read_text() == "50500 100000"
    v2.remove(ANA)  # The user has logged out.
    v2.update()
    assert (set(v2.systemd.properties.values()), v2.systemd.drop_ins()) == ({UNSET}, [])


@pytest.mark.parametrize(
    ("written", "size"), [("200M", 200 * MIB), ("0.5G", 512 * MIB), ("0.1%", node_bytes() // 1000)]
)
def test_a_lower_limit_in_a_units_file_isnt_masked(v2, written, size):
    v2.add(ANA, "ana", unit="user-1000.slice")
    v2.policy = parse_policy(POLICY.replace("1000M", "50%"), "test")
    v2.update()
    v2.systemd.unit_file.write_text(f"[Slice]\nMemoryMax={written}\n")
    os.utime(v2.systemd._runtime, ns=(1, 1))  # As a reload does.
    v2.update()
    assert v2.systemd.properties == {
        "MemoryMax": pytest.approx(size, abs=1),
        "MemorySwapMax": UNSET,
    }
    assert v2.systemd.drop_ins() == []


def test_a_bus_that_is_down_loses_no_kill_and_the_limit_comes_later(v2):
    v2.add(BO, "bo")
    v2.update()
    v2.add(ANA, "ana", 2000, unit="user-1000.slice")
    v2.systemd.is_up = False
    v2.kill(BO)
    assert v2.update() == [KilledForMemory("bo", 1, 1000 * MIB, uid=1001)]
    v2.systemd.is_up = True
    v2.update(busy=[])
    assert v2.limit(ANA) == 2250


def test_a_released_node_is_left_alone(node):
    node.add(ANA, "ana")
    ReleaseMarker(node.state).set()
    node.update()
    assert node.limit(ANA) is None


async def entering(node, monkeypatch, name):
    """What the service says when a process in ana's login enters a class."""
    folder = partial(os.path.join, node.root)
    node.add(f"/work/class-{name}", name)
    work = Cgroup(node.version, folder("work"), folder("work"), None)
    home = SimpleNamespace(cgroup=work, work=work, class_memory_v1=partial(folder, "work"))
    own = SimpleNamespace(home=home, class_meters=lambda: {name: (1, 0.0)})
    login = MeteredUnit(CgroupUnit(ANA, "ana", ""), node.cgroups[ANA][1], None)
    idle, scanner = SimpleNamespace(awake={}), SimpleNamespace(path="/")
    subtree = SimpleNamespace(units={ANA: login}, idle=idle, scanner=scanner)

    def find_folders(path=None, pid=None):
        return dict.fromkeys(["", "memory"], folder(ANA[1:]) if pid else str(node.root))

    monkeypatch.setattr(service, "find_folders", find_folders)
    documents = SimpleNamespace(policy=node.policy)
    running = service.MemoryService(node.guard, own, subtree, documents, lambda: True, print)
    return await running.before_move(name, 1)


async def test_exec_may_enter_its_own_class_which_has_its_limit_by_then(node, monkeypatch):
    node.add(ANA, "ana", 300)
    left, joined = await entering(node, monkeypatch, "ana")
    assert {file.name for file in left} == set(LIMIT_FILES[node.version].values())
    assert joined == (str(node.root / "work/class-ana") if node.version == 1 else None)
    assert node.limit("/work/class-ana") == 700


async def test_exec_into_a_class_without_a_limit_is_no_way_out(node, monkeypatch):
    node.add(ANA, "ana")
    if node.version == 1:
        assert await entering(node, monkeypatch, "free") == (frozenset(), None)
    else:
        with pytest.raises(Failure, match='node_memory_max of "ana"'):
            await entering(node, monkeypatch, "free")


@pytest.mark.parametrize(
    ("name", "theirs", "reason"),
    [("bo", None, "node_memory_max"), ("ana", 5000, f" = {5000 * MIB} in ")],
)
async def test_exec_escapes_neither_to_another_limit_nor_from_an_original(
    node, monkeypatch, name, theirs, reason
):
    node.add(ANA, "ana")
    if theirs:
        node.set_limit(ANA, theirs)
    with pytest.raises(Failure, match=reason):
        await entering(node, monkeypatch, name)
