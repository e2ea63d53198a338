from collections import Counter

from rackbank.hierarchy.event_log import EVENTS_MAX, MEMORY_EVENTS_MAX, EventLog
from rackbank.hierarchy.events import OverMemoryLimit
from rackbank.hierarchy.memory_events import WINDOW_S, OverMemoryRecorder
from rackbank.hierarchy.settings import MemberClock


def test_a_user_who_is_always_over_is_listed_once_an_hour():
    log = EventLog("n1", clock := MemberClock())
    recorder = OverMemoryRecorder("n1", clock, log)
    for now in range(0, int(2 * WINDOW_S), 10):
        clock.now = clock.wall_now = now
        recorder.on_over(OverMemoryLimit("bo", 2**31, 2**30))
    text = "bo holds 2G on n1, over its node_memory_max of 1G, which isn't enforced there"
    assert [each.text for each in log.entries] == [text] * 2


def test_kills_push_no_other_event_out():
    log = EventLog("n1", MemberClock(wall_now=1.0))
    log.record("dead", "n2", "n2 stopped answering")
    for number in range(EVENTS_MAX):
        log.record("killed", f"u{number}", "")
    assert Counter(each.kind for each in log.entries) == {"dead": 1, "killed": MEMORY_EVENTS_MAX}
