"""The cases, in the order in which they run. Those that use the same agents are kept together.

Sizes follow the number of CPUs. The docstrings give them for 32, which makes two nodes of 16.
"""

import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from tests.guest.existing_work import ssh_command
from tests.guest.many_cores.machine import LOAD, Threads, set_online
from tests.guest.system import POLICY, eventually, run

HOG_PROCESSES, SLOWDOWN_MAX = 200, 1.5


def use_two_nodes(rig):
    """Returns the CPUs of each."""
    half = rig.cpus // 2
    rig.use_agents({"a": [f"--pin=0-{half - 1}"], "b": [f"--pin={half}-{rig.cpus - 1}"]})
    return half


def busy(**counts):
    return {name: Threads(count) for name, count in counts.items()}


def every_class(count):
    return dict.fromkeys(POLICY, Threads(count))


def case_even(rig, cleanup):
    """16 threads of each class on each node."""
    cpus = use_two_nodes(rig)
    rig.start_work(cleanup, a=every_class(cpus), b=every_class(cpus))
    rig.judge("even", cpus)


def case_one_sided(rig, cleanup):
    """The smallest class is on one node only, where plain weights would give it half its due."""
    cpus = use_two_nodes(rig)
    rig.start_work(cleanup, a=busy(web=cpus, batch=cpus), b=every_class(cpus))
    rig.judge("one_sided", cpus)


def case_few_and_many(rig, cleanup):
    """The largest class has 12 threads on each node, against 256 and 1,024."""
    cpus = use_two_nodes(rig)
    both = busy(web=cpus * 3 // 4, batch=16 * cpus)
    rig.start_work(cleanup, a=both, b=both | busy(research=64 * cpus))
    rig.judge("few_and_many", cpus)


def case_three_threads(rig, cleanup):
    """A class is due three CPUs, and has only three threads, which must never wait."""
    cpus = use_two_nodes(rig)
    both = busy(web=cpus, batch=cpus)
    rig.start_work(cleanup, a=both, b=both | busy(research=round(POLICY["research"] * rig.cpus)))
    rig.judge("three_threads", cpus)


def case_one_thread(rig, cleanup):
    """The largest class has one thread, and the others divide what it leaves."""
    cpus = use_two_nodes(rig)
    rig.start_work(cleanup, a=busy(web=1, batch=cpus), b=busy(batch=cpus, research=cpus))
    rig.judge("one_thread", cpus)


def case_sleepy(rig, cleanup):
    """The largest class has 32 threads on each node, which sleep for half of the time."""
    cpus = use_two_nodes(rig)
    both = {"web": Threads(2 * cpus, "sleepy", work_ms=50, cycle_ms=100)} | busy(batch=cpus)
    rig.start_work(cleanup, a=both, b=both | busy(research=cpus))
    rig.judge("sleepy", cpus)


def case_light_service(rig, cleanup):
    """32 threads wake together and use little, so they wait for each other but want no more."""
    cpus = use_two_nodes(rig)
    service = {"web": Threads(2 * cpus, "bursts", work_ms=2, cycle_ms=100)}
    rig.start_work(cleanup, a=service | busy(batch=cpus, research=cpus), b=busy(batch=cpus))
    rig.judge("light_service", cpus)


def case_max(rig, cleanup):
    """The largest class is held to 8 CPUs."""
    cpus = use_two_nodes(rig)
    rig.agents.cluster.set_keys("web", {"max": cpus / 2})
    cleanup.callback(rig.agents.cluster.set_keys, "web", {"max": None})
    rig.start_work(cleanup, a=busy(web=cpus, batch=cpus), b=every_class(cpus))
    rig.judge("max", cpus)


def case_cpus_flag(rig, cleanup):
    """One node has `--cpus 8` and no `--pin`, so each of its 24 threads could find a free CPU."""
    cpus = rig.cpus // 4
    rig.use_agents({"a": [f"--cpus={cpus}"]})
    rig.start_work(cleanup, a=every_class(cpus))
    rig.judge("cpus_flag", cpus)


def case_hotplug(rig, cleanup):
    """One agent is held to two CPUs, and has no `--pin`. A quarter of the CPUs go and return."""
    rig.use_agents({"a": []}, prefix=("taskset", "--cpu-list", "0,1"))
    rig.start_work(cleanup, a=every_class(rig.cpus))
    going = range(rig.cpus * 3 // 4, rig.cpus)
    cleanup.callback(set_online, going, True)
    set_online(going, False)
    rig.judge("hotplug, off line", rig.cpus - len(going))
    set_online(going, True)
    rig.judge("hotplug, on line again", rig.cpus)


def case_new_login(rig, cleanup):
    """Users log in for the first time, and work for 0.3 s: alone, then beside 200 processes."""

    def seconds_of(users):
        logins = [ssh_command(cleanup, user) for user in users]
        done = [run(*each, f"{LOAD} once 1 300000 300000", seconds=600) for each in logins]
        return [float(each.stdout.split()[-1]) for each in done]

    def hogs_usage():
        rows = rig.agents.cluster.shares()["classes"]
        return sum(row["usage"] for row in rows if row["name"] == "hog")

    rig.use_agents({"logins": []})
    cleanup.callback(rig.stop_agents)
    os.chdir(tempfile.mkdtemp())
    Path("policy.toml").write_text('[classes."{user}"]\nmatch = { users = ["*"] }')
    rig.agents.cluster.apply("policy.toml")
    idle_s = statistics.median(seconds_of(["ana", "bo", "cy"]))

    script = f"for n in $(seq {HOG_PROCESSES}); do {LOAD} busy 1 & done; wait"
    hog = subprocess.Popen([*ssh_command(cleanup, "hog"), script], stdout=subprocess.PIPE)
    cleanup.enter_context(hog)
    cleanup.callback(run, "loginctl", "kill-user", "--signal=KILL", "hog")
    assert all(hog.stdout.readline() for _ in range(HOG_PROCESSES))
    eventually(lambda: hogs_usage() > 0.8 * rig.cpus)
    time.sleep(4 * rig.period_s)
    slowdowns = [each / idle_s for each in seconds_of(["dee", "eli", "fay", "gus", "hal"])]
    figures = ", ".join(f"{each:.2f}" for each in slowdowns)
    faults = ["slow"] if max(slowdowns) > SLOWDOWN_MAX else []
    rig.report(f"new_login: {figures} times {idle_s:.2f} s", [], faults)
