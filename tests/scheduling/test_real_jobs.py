"""The job commands, on real agents. The tests that break nothing share one cluster."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from rackbank.clients import BadInput, Jobs, Output, Request
from tests.real import COMMAND, as_json, eventually, is_running, rackbank

pytestmark = pytest.mark.usefixtures("shared_cluster")
HOG = "hog = bytearray(300 << 20); import time; time.sleep(5)"


def run(*arguments, **options):
    return rackbank("run", "--class", "batch", *arguments, **options)


def submit(*arguments):
    return rackbank("submit", "--class", "batch", *arguments).stdout.strip()


def printed(job):
    return b"".join(each.data for each in Jobs().logs(job) if isinstance(each, Output)).decode()


def test_each_task_runs_once_and_knows_who_it_is(tmp_path):
    # They wait for every node, or all could be over before the last one's runner has started.
    script = ': >"$RACKBANK_NODE"; until set -- *; [ $# = 4 ]; do sleep 0.05; done; '
    script += 'echo "$RACKBANK_TASK $RACKBANK_NODE $RACKBANK_JOB"; echo warning >&2'
    done = run("--tasks=200", "--time-limit=20", "--chdir", tmp_path, "--", "sh", "-c", script)
    tasks, nodes, jobs = zip(*map(str.split, done.stdout.splitlines()), strict=True)
    assert sorted(map(int, tasks)) == list(range(200))
    assert set(nodes) == {"r1n1", "r1n2", "r2n1", "r2n2"}
    assert done.stderr == "warning\n" * 200
    (job,) = as_json("jobs", jobs[0])["jobs"]
    assert (job["state"], job["succeeded"], len(job["holders"])) == ("succeeded", 200, 3)
    assert rackbank("logs", jobs[0], "--task", 7, "--tag").stdout.startswith("7: 7 r")


def test_arguments_environment_and_directory_arrive_as_given(tmp_path):
    arguments = [b"$HOME", b"a b", b"", b"*", b"; touch x", b"--class", b"\xff\xfe", b"'\"\n"]
    done = subprocess.run(
        [*COMMAND, "run", "--class=web", "printf", r"%s\0", *arguments], capture_output=True
    )
    assert done.stdout.split(b"\0")[:-1] == arguments
    script = 'echo "$PWD $GREETING $(umask)"; cat'
    options = {"cwd": tmp_path, "env": os.environ | {"GREETING": "hé"}, "umask": 0o027}
    assert run("sh", "-c", script, **options).stdout == f"{tmp_path} hé 0027\n"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--class=bach", "true"], 'no class "bach"; did you mean "batch"?'),
        (["no-such-program"], '"no-such-program" is not a program here'),
        (["/etc/passwd"], "is not a program here"),
        (["--chdir=/no/such", "true"], "is not a directory here"),
        (["--cpus=64", "true"], "no node can ever hold 64 CPUs"),
        (["--memory=9P", "true"], "no node can ever hold"),
        (["--memory=512", "true"], "give 16M or more"),
        (["--memory=lots", "true"], "is not a size"),
        (["--tasks=5", "--together", "true"], "can never run together"),
        (["--label=gpu", "true"], "no node is labelled gpu"),
        (["--only=r9n1", "true"], 'the cluster has no "r9n1"'),
        (["--only=", "true"], "names no place"),
        (["--time-limit=0", "true"], "the time limit"),
    ],
)
def test_a_bad_request_is_refused_with_its_reason(arguments, words):
    before = {job["id"] for job in Jobs().latest()}
    assert words in run(*arguments, expect=2).stderr
    assert {job["id"] for job in Jobs().latest()} == before


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["sh", "-c", "exit 3"], "exited with 3"),
        (["sh", "-c", "kill -SEGV $$"], "was ended by signal 11"),
        (["--time-limit=0.2", "sleep", "60"], "reached its time limit"),
        (["--memory=64M", sys.executable, "-c", HOG], "ran out of memory"),
        (["--unchecked", "no-such-program"], "couldn't start: no-such-program: not found"),
    ],
)
def test_a_failure_says_how_the_task_ended(arguments, words):
    assert words in run(*arguments, expect=1).stderr


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (b"#!/bin/sh\r\ntrue\r\n", "it has Windows' line ends"),
        (b"#! /no/such/python -u\n", "its interpreter /no/such/python is not found"),
        (b"true\n", "a script needs a #! line"),
    ],
)
def test_a_script_that_cant_start_says_why(text, words, tmp_path):
    (script := tmp_path / "fit").write_bytes(text)
    script.chmod(0o755)
    assert words in run(script, expect=1).stderr


def test_a_task_is_retried_and_wait_exits_as_run_would(tmp_path):
    script = f'mkdir "{tmp_path}/$RACKBANK_TASK" && exit 1; test "$RACKBANK_TASK" != 2'
    job = submit("--tasks=4", "--retries=1", "sh", "-c", script)
    assert "1 of 4 tasks failed; task 2 on r" in rackbank("wait", job, expect=1).stderr
    lines = map(json.loads, rackbank("logs", job, "--json").stdout.splitlines())
    results = [(e["task"], e["counts"]) for e in lines if e["kind"] == "result"]
    assert sorted(results) == [(task, counts) for task in range(4) for counts in (False, True)]


def test_python_takes_lengths_of_time_as_the_flags_do():
    job = Jobs().submit("batch", ["sleep", "600"], time_limit="1.5s")["id"]
    with pytest.raises(TimeoutError):
        Jobs().wait(job, "0.01")
    with pytest.raises(BadInput, match="not a length of time"):
        Jobs().wait(job, "soon")
    assert Jobs().wait(job, "1m")["state"] == "failed"
    assert [each.outcome for each in Jobs().logs(job)] == ["timed_out"]


def test_usage_is_reported():
    script = "import time\nhog = bytearray(80 << 20)\nwhile time.process_time() < 0.3: pass"
    job = Jobs().wait(Jobs().submit("web", [sys.executable, "-c", script])["id"])
    assert 0.3 <= job["cpu_s"] < 1
    assert 80 << 20 < job["peak_bytes"] < 120 << 20


def test_what_a_task_leaves_behind_ends_with_it():
    pid = int(run("sh", "-c", "(setsid sleep 600 & echo $!)").stdout)
    assert not is_running(pid)


def test_cancel_ends_every_process_even_those_that_resist():
    script = "trap '' TERM; (setsid sleep 600 & echo $!); echo $$; sleep 600"
    job = submit("--tasks=9", "sh", "-c", script)
    eventually(lambda: len(printed(job).split()) == 8)
    rackbank("cancel", job)
    assert not any(is_running(int(pid)) for pid in printed(job).split())
    assert "was cancelled" in rackbank("wait", job, expect=1).stderr


def test_an_interrupt_cancels_and_a_terminal_shows_a_bar():
    reader, terminal = pty.openpty()
    command = [*COMMAND, "run", "--class=web", "--tasks=50", "sleep", "0.5"]
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, stderr=terminal, env=environment) as process:
        os.close(terminal)
        shown = b""
        while b"/50, 4 running" not in shown:
            shown += os.read(reader, 1000)
        process.send_signal(signal.SIGINT)
    os.close(reader)
    assert process.returncode == 130
    assert Jobs().latest()[-1]["state"] == "cancelled"


def test_logs_are_followed_and_a_waiting_job_says_why(tmp_path):
    script = f"echo begun; until test -e '{tmp_path}/go'; do sleep 0.1; done; echo ended"
    first = submit("--tasks=4", "--together", "--time-limit=40", "sh", "-c", script)
    with subprocess.Popen([*COMMAND, "logs", "-f", first], stdout=subprocess.PIPE) as follower:
        assert [follower.stdout.readline() for _ in range(4)] == [b"begun\n"] * 4
        second = submit("true")
        eventually(lambda: "others are ahead" in rackbank("jobs").stdout)
        assert "still waiting" in rackbank("wait", second, "--timeout=0.1", expect=1).stderr
        (tmp_path / "go").touch()
        assert follower.stdout.read() == b"ended\n" * 4
    rackbank("wait", second)


def test_a_gang_knows_its_nodes():
    done = run("--tasks=2", "--together", "printenv", "RACKBANK_NODES")
    (nodes,) = set(done.stdout.split())
    assert sorted(nodes.split(",")) in (["r1n1", "r1n2"], ["r2n1", "r2n2"])


def test_much_output_arrives_whole_up_to_its_limit_and_keeps_its_end():
    done = run("sh", "-c", "yes 1234567 | head -c 70M; echo last words")
    assert done.stdout.startswith("1234567\n" * (8 << 20))
    assert done.stdout.endswith("last words\n")
    assert len(done.stdout) < 65 << 20
    assert "output beyond 64M is dropped" in done.stderr


@pytest.mark.cgroups
def test_a_task_runs_in_its_class_and_inherits_nothing_of_the_agent():
    script = "cat /proc/self/cgroup; ls /proc/$$/fd; grep SigIgn /proc/self/status"
    done = run("sh", "-c", script, prefix=["env", "--default-signal"])
    assert "/work/class-batch/lease-" in done.stdout
    *_, zero, one, two, _, ignored = done.stdout.split()
    assert (zero, one, two) == ("0", "1", "2")
    assert int(ignored, 16) % 2**31 == 0  # The C library keeps the signals beyond for itself.


@pytest.mark.cgroups
def test_a_runner_that_is_killed_takes_its_task_along_and_the_task_runs_again(tmp_path):
    job = submit("sh", "-c", f"echo $$; mkdir '{tmp_path}/once' 2>/dev/null && sleep 600; true")
    pid = int(eventually(lambda: (tmp_path / "once").exists() and printed(job)))
    psutil.Process(pid).parent().kill()
    rackbank("wait", job)
    assert not is_running(pid)


def test_run_shows_the_last_output_after_a_hangup_and_cancels_if_it_can_not_print():
    script = "trap 'echo bye; exit' TERM; echo hi; sleep 30 & wait"
    command = [*COMMAND, "run", "--class=web", "sh", "-c", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"hi\n"
        process.send_signal(signal.SIGHUP)
        assert process.stdout.read() == b"bye\n"
    with Path("/dev/full").open("w") as full:
        assert subprocess.run(command, stdout=full).returncode != 0
    assert [job["state"] for job in Jobs().latest()[-2:]] == ["cancelled"] * 2
    run("echo", "unheard", prefix=["sh", "-c", 'exec "$@" >&-', "-"])


def test_a_waiting_job_that_is_cancelled_with_a_running_one_never_starts():
    first = submit("--tasks=4", "--together", "sleep", "30")
    eventually(lambda: Jobs().status(first)["running"])
    ended = as_json("cancel", first, submit("true"))["jobs"]
    assert [job["state"] for job in ended] == ["cancelled"] * 2


def test_unknown_jobs():
    assert "there is no job" in rackbank("logs", "0123456789", expect=2).stderr
    assert "is not a job's id" in rackbank("cancel", "../x", expect=2).stderr
    with pytest.raises(BadInput, match="as a list"):
        Jobs().submit("web", "echo hi")


@pytest.mark.parametrize(
    ("name", "output"),
    [("request_master", "9592 primes below 100,000\n"), ("offer_framework", "/r1: exited with 0")],
)
def test_the_examples(name, output):
    example = Path(__file__).parents[2] / "examples" / f"{name}.py"
    done = subprocess.run([sys.executable, example], capture_output=True, text=True, timeout=100)
    assert done.stdout.startswith(output), done.stderr


def test_a_sweep_is_retried_from_anywhere_with_its_numbers_lines_and_environment(tmp_path):
    script = 'test -e "$1" && echo "$RACKBANK_TASK $1 $SEED"'
    (tmp_path / "a b").touch()
    flags = "--class=batch", "--each=-", "--time-limit=1-00:00:00", "sh", "-c", script, "-", "{}"
    options = {"input": "a b\r\n\r\n$(c)\r\nd\r\n", "cwd": tmp_path}
    job = rackbank("submit", *flags, env=os.environ | {"SEED": "7"}, **options).stdout.strip()
    after = submit("--after", job, "echo", "{}")
    assert f"didn't run, as job {job} failed" in rackbank("wait", after, expect=1).stderr
    assert f"Command: sh -c '{script}' - '{{}}'\n" in rackbank("jobs", job).stdout
    failed = as_json("jobs", job, "--failed")["failed"]
    assert [(each["task"], each["line"]) for each in failed] == [(1, "$(c)"), (2, "d")]
    (tmp_path / "d").touch()
    second = Jobs().wait(rackbank("retry", job).stdout.strip())
    assert (second["tasks"], second["failed_tasks"]) == (2, [1])
    assert printed(second["id"]) == "2 d 7\n"
    (tmp_path / "$(c)").touch()
    third, after = Jobs().retry(second["id"])["id"], Jobs().retry(after)
    assert after["warnings"] == []
    assert Jobs().wait(after["id"])["state"] == "succeeded"
    assert (printed(third), printed(after["id"])) == ("1 $(c) 7\n", "{}\n")
    assert "nothing to retry" in rackbank("retry", third, expect=1).stderr


def test_a_retry_needs_its_erased_variables_and_reads_a_mended_input(tmp_path):
    (file := tmp_path / "input").write_text("bad\n")
    flags = "--class=batch", f"--input={file}", "sh", "-c", 'grep "$WORD" "$RACKBANK_INPUT"'
    with_word = os.environ | {"WORD": "mended"}
    job = rackbank("submit", *flags, env=with_word).stdout.strip()
    assert Jobs().wait(job)["state"] == "failed"
    file.write_text("mended\nother\n")
    assert "in WORD, which" in rackbank("retry", job, expect=2).stderr
    second = Jobs().wait(rackbank("retry", job, env=with_word).stdout.strip())
    assert printed(second["id"]) == "mended\n"


@pytest.mark.skipif(sys.platform != "linux", reason="the agent reads them from /proc")
def test_a_task_has_the_limits_niceness_groups_signals_and_locale_of_its_submitters_shell():
    setup = "ulimit -Sn 321; ulimit -t 900; ulimit -s 4096; trap '' HUP; unset LANG LC_ALL LC_CTYPE"
    groups = ["setpriv", "--groups=4321,4322"] if os.geteuid() == 0 else []
    prefix = [*groups, "nice", "-n", "7", "sh", "-c", f'{setup}; exec "$@"', "-"]
    script = "cat /proc/self/limits; nice; id -G; echo $LC_CTYPE; grep SigBlk /proc/self/status"
    script = f"kill -HUP $$; ({script}) | grep -v 'realtime priority'"
    local = subprocess.check_output([*prefix, "sh", "-c", script], text=True)
    assert " 321 " in local
    assert run("sh", "-c", script, prefix=prefix).stdout == local


def test_leases_are_listed_and_a_job_that_waits_for_them_says_so():
    with Request("web", 4) as request:
        for _ in range(4):
            request.take(30)
        job = submit("true")
        eventually(lambda: 'leases in class "web"' in Jobs().status(job)["reason"])
        row = re.compile(r"web +4 +0 .* r1n\[1-2\],r2n\[1-2\]")
        eventually(lambda: row.search(rackbank("jobs").stdout))
        assert as_json("jobs", "--user=nobody") == {"jobs": [], "leases": []}
    Jobs().wait(job)
