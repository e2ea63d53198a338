"""Nothing stays capped or stopped after a real agent has ended. systemd's part is in the guest."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from rackbank.agents.adoption.release import NodeRelease
from rackbank.agents.cleanup import GRACE_S_MIN, CleanupProcess
from rackbank.agents.dev.loads import SPIN, scratch_cluster
from rackbank.agents.dev.plan import make_plan
from tests.adoption.existing import SLEEP, trial_in
from tests.real import COMMAND, eventually, is_running

POLICY = '[classes.web]\nshare = 1\nmax = 0.05\nmatch.units = ["web"]\n'


class CappedWork:
    """One agent, whose `max` binds an adopted unit with a quota of its own, and work of `exec`."""

    def __init__(self, trial, *flags):
        self.trial, self.machine, self.flags = trial, trial.machine(), flags
        self.unit = self.machine.cgroup("web.service")
        self.unit.set_quota(0.9, 50_000)
        trial.init(POLICY, "--period=0.25", "--mode=banking")
        self.start()

    def start(self):
        self.trial.start("n1", self.machine, f"--cgroup={self.machine.path}", *self.flags)
        self.agent = self.trial.agents["n1"]

    def load(self):
        self.machine.start("web.service")
        enter = [*COMMAND, "exec", f"--cluster={self.trial.folder}", "--class=web", "--", *SPIN]
        self.machine.processes.append(subprocess.Popen(enter))
        (home,) = (name for name in self.machine.root.children() if name.startswith("rackbank-"))
        self.own = self.machine.root.child(f"{home}/work/class-web")
        pid_file = self.trial.state("n1") / "cleanup.pid"
        eventually(lambda: self.is_capped() and pid_file.exists() and pid_file.read_text())

    def is_capped(self):
        return self.unit.quota() < 0.9 and self.own.quota() is not None

    def is_free(self):
        return (self.unit.quota(), self.own.quota()) == (0.9, None)

    def shells(self):
        """A shell leads a session. Its children have the same arguments until they `exec`."""
        lock, found = str(self.trial.state("n1") / "cleanup.lock"), []
        for each in psutil.process_iter(["cmdline"]):
            with contextlib.suppress(ProcessLookupError):
                if lock in (each.info["cmdline"] or ()) and os.getsid(each.pid) == each.pid:
                    found.append(each)
        return found


@pytest.fixture
def work(tmp_path, monkeypatch, request):
    monkeypatch.delenv("INVOCATION_ID", raising=False)
    if getattr(request, "param", None) == "in a unit":
        monkeypatch.setenv("INVOCATION_ID", "1")
    with trial_in(tmp_path) as trial:
        yield CappedWork(trial)


@pytest.mark.cgroups
@pytest.mark.slow
def test_caps_hold_across_restarts_and_go_after_the_last_kill(work):
    work.load()
    (shell,) = work.shells()
    for number in (signal.SIGINT, signal.SIGKILL):
        work.agent.send_signal(number)
        work.agent.wait()
        assert work.is_capped()
        work.start()
        time.sleep(GRACE_S_MIN)  # Or this grace could end during the next restart.
    assert work.shells() == [shell]
    assert work.is_capped()
    work.agent.kill()
    eventually(work.is_free)
    eventually(lambda: not work.shells())


@pytest.mark.cgroups
@pytest.mark.slow
def test_a_cleanup_process_that_was_killed_is_replaced(work):
    work.load()
    (shell,) = work.shells()
    os.killpg(shell.pid, signal.SIGKILL)
    eventually(lambda: work.shells() not in ([], [shell]))
    work.agent.terminate()
    eventually(work.is_free)


@pytest.mark.cgroups
@pytest.mark.slow
def test_an_upgraded_agent_cleans_up_with_its_own_python(tmp_path, work, monkeypatch):
    work.load()
    work.agent.kill()
    work.agent.wait()
    (release := tmp_path / "new-release").symlink_to(sys.prefix)
    python = str(release / Path(sys.executable).relative_to(sys.prefix))
    monkeypatch.setattr("tests.adoption.existing.COMMAND", [python, "-m", "rackbank"])
    work.start()
    eventually(lambda: [python in each.info["cmdline"] for each in work.shells()] == [True])
    eventually((work.trial.state("n1") / "cleanup.pid").read_text)  # It needs the agent until then.
    assert work.is_capped()
    work.agent.kill()
    eventually(work.is_free)


@pytest.mark.cgroups
@pytest.mark.slow
@pytest.mark.parametrize("work", ["in a unit"], indirect=True)
def test_an_agent_whose_children_die_with_it_leaves_no_cap_at_its_exit(work):
    work.load()
    work.agent.terminate()
    work.agent.wait()
    assert work.is_free()
    assert not work.shells()


@pytest.mark.cgroups
@pytest.mark.slow
@pytest.mark.parametrize("mode", ["banking", "observe"])
def test_the_quota_of_the_cpus_flag_goes_with_its_agent_and_comes_back(tmp_path, monkeypatch, mode):
    monkeypatch.setenv("INVOCATION_ID", "1")  # In a unit, there is no grace to wait for.
    with trial_in(tmp_path) as trial:
        work = CappedWork(trial, "--cpus=0.5")
        work.load()
        if mode == "observe":
            trial.run("mode", mode)
            originals = trial.state("n1") / "originals.json"
            eventually(lambda: work.is_free() and not originals.exists())
        node = work.own.parent()
        assert node.quota() == 0.5
        work.agent.terminate()
        work.agent.wait()
        assert node.quota() is None
        work.start()
        eventually(lambda: node.quota() == 0.5)


@pytest.mark.cgroups
@pytest.mark.slow
def test_the_quota_of_the_cpus_flag_goes_even_if_the_work_was_never_measured(tmp_path, monkeypatch):
    monkeypatch.setenv("INVOCATION_ID", "1")
    with trial_in(tmp_path) as trial:
        machine = trial.machine()
        flags = f"--cgroup={machine.path}", "--cpus=0.5"
        trial.init(POLICY, "--period=60", "--mode=observe")
        trial.start("n1", machine, *flags)
        enter = [*COMMAND, "exec", f"--cluster={trial.folder}", "--class=web", "--", *SLEEP]
        machine.processes.append(sleeper := subprocess.Popen(enter))
        eventually(lambda: psutil.Process(sleeper.pid).cmdline() == [*SLEEP])
        (home,) = machine.root.children()
        node = machine.root.child(f"{home}/work")

        def quotas_around_a_stop():
            before = node.quota()
            trial.agents["n1"].terminate()
            trial.agents["n1"].wait()
            return before, node.quota()

        assert quotas_around_a_stop() == (0.5, None)
        trial.start("n1", machine, *flags)  # This agent finds the work when it starts.
        assert quotas_around_a_stop() == (0.5, None)


@pytest.mark.cgroups
@pytest.mark.slow
def test_observing_ends_the_cleanup_process(work):
    work.load()
    work.trial.run("mode", "observe")
    eventually(lambda: not work.shells())
    assert work.is_free()


@pytest.mark.cgroups
def test_an_idle_agent_starts_no_cleanup_process(tmp_path):
    with trial_in(tmp_path) as trial:
        trial.init(POLICY, "--period=0.25", "--mode=banking")
        trial.start("n1", trial.machine())
        eventually(trial.cluster.shares)
        time.sleep(0.5)
        assert not psutil.Process(trial.agents["n1"].pid).children()
        assert not (trial.state("n1") / "cleanup.pid").exists()


@pytest.mark.slow
def test_processes_that_a_killed_agent_had_stopped_are_continued():
    plan = make_plan(1, 1, 1, signals=True, pressure=False)
    with scratch_cluster(plan, POLICY, 0.25) as (dev, loads):
        loads.start("web", "r1n1")
        loads.wait_until_running()
        agent = psutil.Process(dev.pid("r1n1"))
        (shell,) = eventually(agent.children)
        (load,) = (each for each in psutil.Process().children() if each.cmdline() == [*SPIN])

        def is_left_stopped():
            agent.resume()
            time.sleep(0.1)
            agent.suspend()
            time.sleep(0.05)
            return load.status() == psutil.STATUS_STOPPED

        eventually(is_left_stopped)
        agent.kill()
        eventually(lambda: load.status() == psutil.STATUS_RUNNING)
        eventually(lambda: not is_running(shell.pid))


@pytest.mark.parametrize(
    ("limits_node", "has_work", "is_undone"),
    [(True, True, True), (True, False, False), (False, True, False)],
)
def test_an_observing_agent_cleans_up_only_after_the_cpus_flag(
    tmp_path, monkeypatch, limits_node, has_work, is_undone
):
    undone = []
    monkeypatch.setattr(NodeRelease, "leave_plain", lambda *_: undone.append(True))
    cleanup = CleanupProcess(tmp_path, tmp_path, 0.5, in_pod=False, limits_node=limits_node)
    cleanup.on_work(has_work)
    cleanup.on_enforce(None)
    cleanup.close()
    assert bool(undone) == is_undone
