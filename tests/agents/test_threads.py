"""Waiting time from sampled threads, on a fake /proc."""

from pytest import approx  # noqa: PT013

from rackbank.agents.cgroups import meters
from rackbank.agents.cgroups.meters import SAMPLED_THREADS_MAX, WaitingSampler


def set_thread(proc, tid, ran_s=0, waited_s=0, state="S"):
    task = proc / f"{tid}/task/{tid}"
    task.mkdir(parents=True, exist_ok=True)
    (task / "stat").write_text(f"{tid} (a) R b) {state} 1")
    (proc / f"{tid}/schedstat").write_text(f"{ran_s * 1e9:.0f} {waited_s * 1e9:.0f} 1\n")


def test_waiting_is_what_the_threads_waited(tmp_path):
    sampler = WaitingSampler(str(tmp_path))
    set_thread(tmp_path, 1), set_thread(tmp_path, 2)
    assert sampler.waiting([1, 2], 1) == 0
    set_thread(tmp_path, 1, ran_s=0.3, waited_s=0.2)
    assert sampler.waiting([1, 2, 404], 1) == approx(0.2)


def test_a_thread_that_never_gets_to_run_is_waiting(tmp_path):
    sampler = WaitingSampler(str(tmp_path))
    set_thread(tmp_path, 1)
    sampler.waiting([1], 1)
    set_thread(tmp_path, 1, state="R")
    assert sampler.waiting([1], 1) == 1


def test_a_bounded_sample_finds_the_one_busy_thread_and_stays_with_it(tmp_path, monkeypatch):
    sampler, tids, reads = WaitingSampler(str(tmp_path)), list(range(1, 301)), []
    read = meters.read
    monkeypatch.setattr(meters, "read", lambda path: reads.append(path) or read(path))
    for tid in tids:
        set_thread(tmp_path, tid)
    for second in range(1, 15):
        set_thread(tmp_path, 250, ran_s=0.6 * second, waited_s=0.4 * second)
        reads.clear()
        waiting = sampler.waiting(tids, 1)
        assert len(reads) <= 2 * SAMPLED_THREADS_MAX
    assert waiting == approx(0.4)
