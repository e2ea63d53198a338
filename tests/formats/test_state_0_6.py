"""What release 0.6 added to the cluster folder and the state folder, on a machine of its own."""

import pytest

from rackbank.agents import program
from rackbank.agents.adoption import settings
from rackbank.agents.adoption.originals import OriginalSetting
from rackbank.agents.cgroups.home import HomeCgroup
from rackbank.agents.cluster_folder import ClusterFolder
from rackbank.agents.directory import UserDirectory
from rackbank.agents.notices.spool import NoticeSpool
from rackbank.agents.state_folder import NOTICES, USERS, StateFolder
from rackbank.banking.ledger import PastUseLedger, UsageAccount
from rackbank.hierarchy.documents.store import revisions
from rackbank.hierarchy.notices.messages import Notice
from rackbank.hierarchy.wire.requests import NoticeDetails
from rackbank.policy.classes import MemoryAmount, NoticeRules, TopLevelKeys
from rackbank.policy.owners import Account, Owner, encode_part
from rackbank.topology.inventory import LocalBlock
from tests.formats.frozen import frozen, unpack_frozen
from tests.history.nodes import NOON

UNIT = "/system.slice/web.service"


@pytest.fixture
def folder(tmp_path):
    unpack_frozen("state-0.6.json", tmp_path)
    return ClusterFolder.open(tmp_path / "cluster")


@pytest.fixture
def state(folder, tmp_path):
    yield (state := StateFolder(tmp_path / "state", folder.configuration.id))
    state.close()


def test_a_policy_has_its_templates_and_keys(folder, state):
    state.load_documents(documents := folder.load_documents())
    assert [(e.document.version, e.lost) for e in revisions(documents.history)] == [
        (2, False),
        (1, False),
    ]
    policy = documents.policy
    notices = NoticeRules(True, "{user}@example.org", ("/usr/bin/logger", "-t", "rackbank"), 300)
    assert (policy.top, policy.half_life("bio")) == (TopLevelKeys(3 * 86400, notices), 7 * 86400)
    ana, head = policy.find("bio/ana"), policy.find("bio/head")
    assert (ana.cap(100), ana.max_over, ana.node_memory_max) == (8, 600, MemoryAmount(0.25, True))
    assert (head.share, head.max_over, head.node_memory_max) == (2, 600, MemoryAmount(16 << 30))
    assert {name: dict(each.match) for name, each in policy.tables.items() if "{" in name} == {
        "bio/{user}": {"groups": ("bio",)},
        "labs/{group}": {"slurm_users": ("bo",), "slurm_groups": ("chem",)},
        "pods/{namespace}": {"namespaces": ("team-*",), "pod_labels": ("app=web,tier!=test",)},
        "slurm/{account}": {"slurm_accounts": ("physics",), "slurm_partitions": ("long",)},
    }


def test_owners_keep_the_class_names_under_which_their_usage_is_stored():
    for owner, name in frozen("state-0.6.json")["instances"].items():
        assert f"bio/{encode_part(owner)}" == name


def test_the_member_is_read(folder, state):
    assert not folder.configuration.names_other_machines
    home = HomeCgroup.from_record(state.record.work, "rackbank-n1")
    assert (state.record.per_thread, home.parent_had_cpu) == (True, False)
    block = LocalBlock("/data/p", 128, 64, "3 of 5", 1000, "/srv/blocks/p.1", 100)
    assert state.load_inventory().blocks == (block,)


def test_originals_of_quotas_and_memory_are_read(state, monkeypatch):
    def read(name):
        (saved := settings.OriginalSettings(state.path, name)).refresh()
        return list(saved.originals.values())

    monkeypatch.setattr(settings, "_boot_id", lambda: "0f0e0d0c-0b0a-4908-8706-050403020100")
    (quota,), (memory, swap) = read(settings.ORIGINALS), read(settings.MEMORY_ORIGINALS)
    assert (quota.path, quota.kind, quota.value, quota.written) == (UNIT, "quota", 1.5, (0.25, 0.5))
    assert (quota.unit_value, quota.configured, quota.had_drop_in) == (1_500_000, 2_000_000, True)
    assert (quota.period_usec, quota.written_period_usec) == (50_000, 1_000_000)
    assert (memory.kind, memory.unit, memory.value) == ("memory", "web.service", None)
    assert (memory.in_kernel(memory.unit_value), memory.written) == (None, (1 << 30,))
    place = "/caf\udce9", "swap", 1, "/sys/fs/cgroup/memory/caf\udce9", 72
    assert swap == OriginalSetting(*place, 8 << 30, written=(1 << 30, 2 << 30))


def test_users_are_known_without_the_directory(state):
    (users := UserDirectory()).load(state.path / USERS)
    groups = Account(100, "bio"), Account(101, "caf\udce9"), Account(102)
    assert users.named("ana") == Owner(Account(1000, "ana"), groups)
    assert users.named("www-data").is_system


@pytest.mark.parametrize("added_later", [(), (0.0, 0.0, 4.0, 9.0)])
def test_past_use_has_its_debt_and_each_roots_part(state, added_later):
    rows = {name: row + added_later for name, row in state.load_ledger().rows.items()}
    (ledger := PastUseLedger()).merge(rows, 100.0)
    parts = {3: 500, 4: 400}, {3: 450, 4: 200}
    assert ledger.accounts == {
        "bio/ana": UsageAccount(70, 6, 604800, 8, 600, 900, 600, 2.5, *parts)
    }


def test_an_event_has_the_details_of_its_notice(state):
    (event,) = state.load_events()
    kills = 1000, 2, 1 << 30, "python", NOON - 1.5
    told, senders = (("ana", 1000), ("bo", None)), (("mail", "n3"),)
    assert event.notice == NoticeDetails("memory", "began", *kills, 3, told, "n2", senders, 4)


def test_a_notice_still_waits_for_mail_and_isnt_repeated_on_terminals(state):
    (queued,) = (spool := NoticeSpool(state.path / NOTICES, nursery=None)).waiting
    assert (queued.channel, queued.taken_at, queued.failures) == ("mail", NOON, 2)
    about = "ana", 1000, "bio/ana", "max", "began", "Your work is held to 8 CPUs."
    commands = ("python", 3, 7.5), ("make", 1, None)
    assert queued.notice == Notice(*about, commands, ("n1", "n2"), 90, "a1")
    assert spool.take("terminal", [queued.notice]) == []


def test_the_command_that_install_wrote_is_recognised(tmp_path, monkeypatch):
    unpack_frozen("state-0.6.json", tmp_path)
    monkeypatch.setattr(program, "COMMAND", tmp_path / "rackbank")
    assert program._is_own_command()
