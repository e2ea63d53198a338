"""The cache of users, against a stand-in for NSS that can hang, fail and change."""

import os
import shutil
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import pytest

from rackbank.agents import directory as module
from rackbank.agents.directory import THREADS_MAX, UserDirectory, look_up
from rackbank.agents.network import local_server
from rackbank.agents.network.local_server import Caller
from rackbank.common.errors import Failure
from rackbank.policy.owners import Account, Owner
from tests.real import eventually

BIO, STAFF = Account(50, "bio"), Account(60, "staff")
ANA = Owner(Account(2001, "ana"), (STAFF, BIO))


class Nss:
    def __init__(self, monkeypatch):
        self.users, self.groups = {2001: ("ana", [60, 50])}, dict([BIO, STAFF])
        self.hung, self.released, self.calls = set(), threading.Event(), 0
        monkeypatch.setattr(module.pwd, "getpwuid", self._user)
        monkeypatch.setattr(module.grp, "getgrgid", self._group)
        monkeypatch.setattr(module, "_group_ids", lambda name, _: dict(self.users.values())[name])

    def _user(self, uid):
        self.calls += 1
        if uid in self.hung:
            self.released.wait()
        name, gids = self.users[uid]
        return SimpleNamespace(pw_name=name, pw_gid=gids[0])

    def _group(self, gid):
        return SimpleNamespace(gr_name=self.groups[gid])


@pytest.fixture
def nss(monkeypatch):
    yield (nss := Nss(monkeypatch))
    nss.released.set()


def test_hung_look_ups_hold_up_nobody_else_and_take_few_threads(nss, monkeypatch):
    monkeypatch.setattr(module, "SLOW_S", 0.0)
    users, nss.hung = UserDirectory(), set(range(3000, 3100))
    assert users.owner(3000) is None
    assert eventually(lambda: users.owner(2001)) == ANA
    before = threading.active_count()
    assert not any(users.owner(uid) for uid in [*nss.hung] * 3)
    assert threading.active_count() - before <= THREADS_MAX
    assert users.owner(2001) == ANA
    nss.released.set()
    eventually(lambda: all(map(users.owner, nss.hung)))


@pytest.mark.parametrize(
    ("users", "groups"),
    [({}, {}), ({2001: ("ana", [60])}, {60: "staff"}), ({2001: ("ana", [60, 50])}, {})],
)
def test_an_outage_changes_no_name_and_no_group(nss, users, groups):
    nss.users, nss.groups = users, groups
    assert look_up(2001, ANA) == (ANA, False)


def test_real_changes_are_followed(nss):
    nss.users = {2001: ("ana", [60])}
    assert look_up(2001, ANA) == (Owner(ANA.user, (STAFF,)), True)
    nss.users, nss.groups = {2001: ("ana", [60, 70])}, {60: "staff", 70: "chem"}
    assert look_up(2001, ANA)[0].groups == (STAFF, Account(70, "chem"))
    nss.users = {2001: ("ben", [60])}
    assert look_up(2001, ANA)[0] == Owner(Account(2001, "ben"), (STAFF,))


@pytest.mark.parametrize("name", ["DOM\\ana", "ana b", "é" * 100, "an\udce9"])
async def test_names_outlast_a_restart_during_an_outage(nss, tmp_path, name):
    nss.users = {2001: (name, [60, 50])}
    first, second = UserDirectory(), UserDirectory()
    known = await first.current(2001)
    first.save(tmp_path / "users.json")
    nss.users = {}
    second.load(tmp_path / "users.json")
    assert await second.current(2001) == known == Owner(Account(2001, name), ANA.groups)
    assert second.named(name) == known


async def test_a_missing_name_is_asked_for_again_soon_and_a_known_one_is_not(nss, monkeypatch):
    users = UserDirectory()
    await users.current(2001)
    assert await users.current(2002) == Owner(Account(2002))
    nss.users[2002], nss.calls, version = ("ben", [60]), 0, users.version()
    later = SimpleNamespace(monotonic=lambda: time.monotonic() + 2)
    monkeypatch.setattr(module, "time", later)
    eventually(lambda: users.owner(2001) and users.owner(2002).user.name == "ben")
    assert nss.calls == 1
    assert users.version() > version


async def test_a_caller_is_served_from_memory_while_the_directory_hangs(nss, monkeypatch):
    monkeypatch.setattr(local_server, "directory", UserDirectory())
    caller = Caller(os.getpid(), 2001, 60)
    assert await caller.owner() == ANA
    nss.hung = {2001, 2002}
    assert await caller.owner() == ANA
    monkeypatch.setattr(module, "FIRST_ANSWER_S", 0.01)
    with pytest.raises(Failure, match="hasn't said who uid 2002 is"):
        await Caller(os.getpid(), 2002, 60).owner()


async def test_a_remembered_group_counts_for_a_caller_only_if_the_process_has_it(nss, monkeypatch):
    monkeypatch.setattr(local_server, "directory", UserDirectory())
    await (caller := Caller(0, 2001, 60)).owner()
    nss.users = {}
    assert await caller.owner() == Owner(ANA.user, (STAFF,))


@pytest.mark.parametrize("name", ["root", "no such user"])
def test_the_c_library_lists_the_same_groups_as_python(name):
    assert module._group_ids(name, 3_000_000) == os.getgrouplist(name, 3_000_000)


def test_a_name_that_is_not_utf8_has_groups():
    assert module._group_ids("an\udce9", 60) == [60]


WAITS_FOR_A_BYTE = """
#include <unistd.h>
int getgrouplist(const char *user, unsigned gid, unsigned *gids, int *count) {
    char byte;
    if (*count < 1000) { *count = 1000; return -1; }
    if (write(100, "w", 1) != 1 || read(100, &byte, 1) != 1) return -1;
    for (int i = 0; i < 1000; i++) gids[i] = i;
    return *count = 1000;
}
"""
ANSWERS_MEANWHILE = """
import os, socket
from concurrent.futures import ThreadPoolExecutor
from rackbank.agents.directory import look_up
ours, theirs = socket.socketpair()
os.dup2(theirs.fileno(), 100)
found = ThreadPoolExecutor().submit(look_up, 0, None)
ours.send(ours.recv(1))
assert len(found.result()[0].groups) == 1000
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_other_threads_run_while_the_c_library_waits_for_a_long_list_of_groups(tmp_path):
    library = tmp_path / "slow.so"
    compiler = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(compiler, input=WAITS_FOR_A_BYTE, text=True, check=True)
    environment = os.environ | {"LD_PRELOAD": str(library)}
    subprocess.run(
        [sys.executable, "-c", ANSWERS_MEANWHILE], env=environment, check=True, timeout=60
    )
