"""Who is told what, and when, in a simulated cluster whose machines are made up."""

import pytest

from rackbank.common.rpc import ErrorReply
from rackbank.hierarchy import events
from rackbank.hierarchy.notices.messages import CHANNELS, DELIVERIES, AvailableChannels
from rackbank.hierarchy.queries.users import ROWS, UserWork
from rackbank.hierarchy.wire.local import GetEvents
from rackbank.hierarchy.wire.requests import NodeReply, Unanswered
from tests.simulated import PERIOD, Simulated, racks

NOTICES = '[notices]\nterminal = true\nmail = "{user}"\ncommand = ["/bin/tell"]\nafter = "10s"\n'
CAPPED = '[classes."{user}"]\nmax = 2\n'
UIDS = {"ana": 1001, "bo": 1002, "cy": 1003}


class Site(Simulated):
    def __init__(self, policy=CAPPED, layout=None, notices=NOTICES):
        super().__init__(layout or racks(2, 2), policy + notices, start=False)
        self.members.wall_offset_s, self.members.answer_query = 1e9, self.answer
        self.sent, self.users, self.machines, self.mailers = [], {}, {}, set(self.hosts)
        for name in self.hosts:
            self.members.start(name)
        self.wait(8)

    def wait(self, seconds):
        self.world.clock.run_until(self.now + seconds)

    def answer(self, node, query):
        if query.topic == "processes":
            rows = [
                UserWork(UIDS.get(user), user, name, cpus, programs={f"{user}-sim": (4, cpus)})
                for name, demand in self.hosts[node].machine.demand().items()
                for user, cpus in self.users.get(name, {name.split("/")[-1]: 1.0}).items()
                if demand
            ]
            return NodeReply(ROWS.dump_json(rows).decode())
        if query.text:
            deliver = DELIVERIES.validate_json(query.text)
            taken = {each.id for *to, each in self.sent if to == [deliver.channel, node]}
            self.sent += [(deliver.channel, node, e) for e in deliver.notices if e.id not in taken]
        installed = ("mail", "command") if node in self.mailers else ()
        reply = AvailableChannels(self.machines.get(node, node), installed)
        return NodeReply(CHANNELS.dump_json(reply).decode())

    def mails(self):
        return [notice for channel, _, notice in self.sent if channel == "mail"]

    def told(self):
        return [(each.user, each.state) for each in self.mails()]

    def kill_for_memory(self, node, name="ana", **fields):
        event = events.KilledForMemory(name, limit_bytes=2**30, **fields)
        self.members.deliver(self.members.agents[node], event)

    def events(self, kind):
        listed = self.ask(self.running()[0], GetEvents()).data["events"]
        return [each for each in listed if each["kind"] == kind]


@pytest.fixture
def site():
    """ana has been told that she is held back."""
    site = Site()
    site.demand("ana", 4)
    site.demand("bo", 0.2)
    site.wait(8)
    assert not site.sent
    site.wait(7)
    assert site.told() == [("ana", "began")]
    return site


def test_a_user_on_many_nodes_is_told_once_and_once_more_at_the_end(site):
    site.wait(60)
    assert sorted(channel for channel, _, _ in site.sent) == ["command", "mail", *["terminal"] * 4]
    (notice,) = site.mails()
    assert "at most 2.00 CPUs" in notice.text
    assert "ana-sim (16 processes, 4.00 CPUs)" in notice.text
    assert "This ends when" in notice.text
    site.demand("ana", 0)
    site.wait(60)
    assert site.told() == [("ana", "began"), ("ana", "ended")]
    assert [each["text"] for each in site.events("notice")] == [
        "ana is held back by a max; notice to ana",
        "ana is no longer held back by a max; notice to ana",
    ]


@pytest.mark.parametrize("fault", ["root dies", "all restart", "root is cut off"])
def test_an_episode_outlives_its_root(site, fault):
    root = site.manager("/")
    if fault == "root dies":
        site.members.kill(root)
    elif fault == "all restart":
        for name in site.hosts:
            site.members.kill(name)
        for name in site.hosts:
            site.members.start(name)
    else:
        site.demand("ana", 0, root)
        site.partition([root])
        site.wait(40)
        site.heal()
    site.wait(40)
    assert site.told() == [("ana", "began")]
    site.demand("ana", 0)
    site.wait(30)
    assert site.told() == [("ana", "began"), ("ana", "ended")]


@pytest.mark.parametrize("layout", [racks(1, 3), racks(2, 2)])
def test_a_root_that_dies_as_it_sends_leaves_no_notice_to_repeat(layout):
    site = Site(layout=layout)
    site.demand("ana", 4)
    site.periods_until(lambda: site.mails())
    site.members.kill(site.manager("/"))
    site.wait(40)
    assert site.told() == [("ana", "began")]


def test_one_machine_remembers_across_a_restart_and_a_clock_that_steps_back():
    site = Site(layout=racks(1, 1))
    site.demand("ana", 4)
    site.periods_until(lambda: site.mails())
    site.members.wall_offset_s -= 3600
    site.members.start("r1n1")
    site.wait(30)
    site.demand("ana", 0)
    site.wait(60)
    assert site.told() == [("ana", "began"), ("ana", "ended")]


def test_pauses_end_no_episode_and_brief_bursts_begin_none(site):
    for _ in range(8):
        site.demand("ana", 0)
        site.demand("cy", 4)
        site.wait(2)
        site.demand("cy", 0)
        site.wait(3)
        site.demand("ana", 4)
        site.wait(5)
    assert site.told() == [("ana", "began")]


def test_load_that_keeps_coming_back_becomes_one_episode():
    site = Site(layout=racks(1, 1))
    for _ in range(8):
        site.demand("ana", 4)
        site.wait(20)
        site.demand("ana", 0)
        site.wait(30)
    assert [state for _, state in site.told()] == ["began", "ended", "began", "ended", "began"]


def test_a_parents_max_is_told_to_each_user_whom_it_slows():
    site = Site('[classes.bio]\nmax = 4\n[classes."bio/{user}"]\n')
    site.demand("bio/ana", 4)
    site.demand("bio/bo", 0.05)
    site.wait(20)
    site.demand("bio/cy", 4)
    site.wait(20)
    assert site.told() == [("ana", "began"), ("cy", "began")]
    assert "all of bio may use at most 4.00 CPUs" in site.mails()[1].text


def test_an_exception_that_lists_users_tells_them_and_not_its_name():
    site = Site(f'{CAPPED}[classes.students]\nmatch.groups = ["students"]\n')
    site.users["students"] = {"ana": 1.0, "bo": 0.5}
    site.demand("students", 4)
    site.wait(15)
    assert site.told() == [("ana", "began"), ("bo", "began")]
    site.kill_for_memory("r1n1", "students", count=1, command="secret")
    site.wait(10)
    assert sorted(each.user for each in site.mails()[2:]) == ["ana", "bo"]
    assert not any("secret" in each.text for each in site.mails())


def test_an_ordinary_class_tells_its_busy_users_each_of_their_own_commands():
    site = Site("[classes.batch]\nmax = 2\n")
    site.users["batch"] = {"ana": 1.0, "bo": 0.5, "cy": 0.001, "container": 1.0}
    site.demand("batch", 4)
    site.wait(15)
    assert [(each.user, each.commands[0][0]) for each in site.mails()] == [
        ("ana", "ana-sim"),
        ("bo", "bo-sim"),
    ]
    site.demand("batch", 0)
    site.wait(15)
    assert site.told()[2:] == [("ana", "ended"), ("bo", "ended")]


def test_work_that_is_nobodys_is_told_only_to_the_command():
    site = Site("[classes.pods]\nmax = 2\n")
    site.demand("pods", 4)
    site.wait(15)
    assert [(channel, each.user) for channel, _, each in site.sent] == [("command", "")]


def test_past_use_is_told_with_when_it_ends():
    site = Site('half_life = "10m"\n[classes."{user}"]\n', racks(1, 2))
    site.demand("ana", 8)
    site.wait(120)
    assert not site.sent
    site.demand("bo", 8)
    site.wait(20)
    (notice,) = site.mails()
    assert (notice.user, notice.reason) == ("ana", "past_use")
    assert notice.ends_in_s > 60
    assert "This ends in about" in notice.text


def test_an_allowance_is_told_only_once_it_is_spent():
    site = Site(CAPPED + 'max_over = "3m"\n', racks(1, 1))
    site.demand("ana", 8)
    site.wait(55)
    assert not site.sent
    site.wait(30)
    assert "used up its allowance, an average of 2.00 CPUs over 3m" in site.mails()[0].text


def test_kills_are_told_at_once_and_their_repeats_are_summed_up():
    site = Site(layout=racks(1, 2))
    site.kill_for_memory(site.seatless()[0], command="secret")
    site.wait(3)
    (notice,) = site.mails()
    assert (notice.user, notice.reason) == ("ana", "memory")
    assert "a process (secret)" in notice.text
    for _ in range(50):
        site.kill_for_memory("r1n1")
        site.kill_for_memory("r1n2")
        site.wait(2)
    site.wait(70)
    site.members.start(site.manager("/"))
    site.wait(500)
    assert len(site.mails()) == 1
    site.wait(150)
    assert site.told() == [("ana", "began"), ("ana", "ended")]
    assert "100 more processes" in site.mails()[1].text
    assert len(site.events("killed")) <= 6
    assert "secret" not in str(site.ask("r1n1", GetEvents()))


def test_a_kill_in_a_shared_class_is_told_to_whoever_lost_the_process():
    site = Site("[classes.batch]\n", racks(1, 1))
    site.users["batch"] = {"ana": 1.0, "bo": 1.0}
    site.demand("batch", 1)
    site.kill_for_memory("r1n1", "batch", uid=UIDS["bo"], command="big")
    site.wait(620)
    assert site.told() == [("bo", "began")]
    site.kill_for_memory("r1n1", "batch", command="whose")
    site.wait(3)
    assert sorted(site.told()[1:]) == [("ana", "began"), ("bo", "began")]
    assert not any("whose" in each.text for each in site.mails())


def test_nothing_is_sent_in_observe(site):
    site.publish("r1n1", "mode", 1, 'mode = "observe"')
    site.wait(2)
    site.demand("cy", 4)
    site.kill_for_memory("r1n1")
    site.wait(40)
    assert site.told() == [("ana", "began")]


def test_nothing_is_sent_without_the_table():
    site = Site(notices="")
    site.demand("ana", 4)
    site.kill_for_memory("r1n1")
    site.wait(130)
    assert not site.sent


def test_each_machine_writes_once_and_a_node_with_a_mailer_mails():
    site = Site()
    site.machines, site.mailers = {"r1n1": "one", "r1n2": "one"}, {"r2n2"}
    site.demand("ana", 4)
    site.wait(15)
    assert len([each for each in site.sent if each[0] == "terminal"]) == 3
    assert {node for channel, node, _ in site.sent if channel != "terminal"} == {"r2n2"}


def test_another_node_mails_if_the_first_doesnt_take_the_notice():
    site = Site()

    def answer(node, query):
        is_refused = node == "r1n1" and query.topic != "processes" and query.text
        return ErrorReply("out of descriptors") if is_refused else site.answer(node, query)

    site.members.answer_query = answer
    site.demand("ana", 4)
    site.wait(20)
    assert [node for channel, node, _ in site.sent if channel == "mail"] == ["r1n2"]


def lose_mail(site, *, is_taken):
    """Makes the first node that is offered a mail silent about it. Returns it in a list."""
    silent = []

    def answer(node, query):
        if '"channel":"mail"' not in query.text or silent not in ([], [node]):
            return site.answer(node, query)
        silent[:] = [node]
        if is_taken:
            site.answer(node, query)
        return Unanswered()

    site.members.answer_query = answer
    site.demand("ana", 4)
    site.periods_until(lambda: silent)
    return silent


@pytest.mark.parametrize("is_taken", [True, False])
@pytest.mark.parametrize("fault", ["none", "root dies", "all restart"])
def test_a_mail_that_isnt_confirmed_is_sent_once(fault, is_taken):
    site = Site()
    root = site.manager("/")
    site.mailers.remove(root)
    silent = lose_mail(site, is_taken=is_taken)
    for name in {"none": [], "root dies": [root], "all restart": site.hosts}[fault]:
        site.members.kill(name)
    for name in site.hosts if fault == "all restart" else ():
        site.members.start(name)
    site.wait(20)
    site.members.answer_query = site.answer
    site.wait(20)
    assert [node for channel, node, _ in site.sent if channel == "mail"] == silent
    assert sorted(channel for channel, _, _ in site.sent) == ["command", "mail", *["terminal"] * 4]
    assert "ana-sim" in site.mails()[0].text
    assert len(site.events("notice")) == 1


def test_another_node_mails_once_the_first_has_long_been_silent_and_the_end_waits(monkeypatch):
    monkeypatch.setattr("rackbank.hierarchy.notices.notifier.SENDER_WAIT_S", 40)
    site = Site(layout=racks(1, 2))
    lose_mail(site, is_taken=False)
    site.demand("ana", 0)
    site.wait(30)
    assert {each.state for _, _, each in site.sent} == {"began"}
    assert not site.mails()
    site.periods_until(lambda: site.mails())
    site.members.answer_query = site.answer
    site.wait(10)
    assert site.told() == [("ana", "began"), ("ana", "ended")]
    assert len(site.events("undelivered")) == 1


def test_a_notice_that_was_taken_isnt_handed_on_when_its_sender_dies(site, monkeypatch):
    monkeypatch.setattr("rackbank.hierarchy.notices.notifier.SENDER_WAIT_S", 0)
    for name in {site.manager("/"), "r1n1"}:
        site.members.kill(name)
    site.wait(30)
    assert site.told() == [("ana", "began")]


def test_failures_reach_the_events_without_a_flood():
    site = Site()
    for _ in range(30):
        site.members.deliver(site.members.agents["r2n2"], events.DeliveryFailed("mail", "it hung"))
        site.wait(PERIOD)
    site.wait(60)
    assert [each["text"] for each in site.events("undelivered")] == [
        "r2n2 couldn't deliver a notice by mail: it hung",
        "r2n2 couldn't deliver 29 notices by mail: it hung",
    ]


def test_an_open_episode_outlasts_any_number_of_later_events(site, monkeypatch):
    monkeypatch.setattr("rackbank.hierarchy.event_log.EVENTS_MAX", 2)
    for name in ("bo", "cy", "dee"):
        site.demand(name, 4)
        site.wait(15)
        site.demand(name, 0)
        site.wait(15)
    site.members.kill(site.manager("/"))
    site.wait(30)
    assert site.told().count(("ana", "began")) == 1
