"""Notices and `top --by user` under the shipped unit, with real logins and a made-up sendmail."""

import json
import subprocess
from pathlib import Path

from tests.guest.existing_work import ssh_command
from tests.guest.installing import AGENT, OPERATOR, init, install_agent
from tests.guest.system import eventually, journal, rackbank, run, step, write_file

SPOOL = Path("/var/spool/fake")
POLICY = """
[classes."{user}"]
match = { users = ["*"] }
max = 0.3

[notices]
terminal = true
mail = "{user}@example.org"
command = ["/usr/local/bin/tell", "$HOME %h"]
after = "5s"
"""
# As with Postfix, the mail is written by a setgid program, to a spool that the unit can't write.
SENDMAIL = f"""#!/bin/sh
echo "group $(/usr/local/bin/setgid-id -gn): $*" >>{SPOOL}/mail
cat >>{SPOOL}/mail
test ! -e {SPOOL}/broken
"""
TELL = f"""#!/bin/sh
echo "$(id -un) $1" >{SPOOL}/how
cat >>{SPOOL}/lines
"""


def install_programs(cleanup):
    run("install", "-d", "-m1777", SPOOL)
    cleanup.callback(run, "rm", "-r", SPOOL)
    run("install", "-m2755", "-gmail", "/usr/bin/id", "/usr/local/bin/setgid-id")
    run("install", "/bin/sh", "/usr/local/bin/crunch")
    cleanup.callback(run, "rm", "/usr/local/bin/setgid-id", "/usr/local/bin/crunch")
    for path, text in (("/usr/sbin/sendmail", SENDMAIL), ("/usr/local/bin/tell", TELL)):
        write_file(cleanup, path, text)
        Path(path).chmod(0o755)


def open_terminal(cleanup, ssh, name, mesg):
    """Returns the file that has all that the terminal shows."""
    screen = Path(f"{name}.screen")
    command = [ssh[0], "-tt", *ssh[1:], f"mesg {mesg}; echo ready; exec sleep 3000"]
    with screen.open("w") as output:
        cleanup.callback(subprocess.Popen(command, stdout=output).kill)
    eventually(lambda: "ready" in screen.read_text())
    return screen


def spooled(name):
    return (SPOOL / name).read_text() if (SPOOL / name).exists() else ""


def commands_seen_by(ssh):
    users = json.loads(run(*ssh, "rackbank top --by user --json").stdout)["users"]
    (ana,) = (each for each in users if each["name"] == "ana")
    assert ana["class"] == "ana", ana
    assert ana["usage"] > 0.1, ana
    return {each["command"] for each in ana["commands"]}


def check_notices(cleanup):
    install_programs(cleanup)
    init(cleanup)
    install_agent()
    Path("policy.toml").write_text(POLICY)
    rackbank("policy", "apply", "policy.toml", OPERATOR)
    ana, bo = ssh_command(cleanup, "ana"), ssh_command(cleanup, "bo")
    cleanup.callback(run, "loginctl", "kill-user", "--signal=KILL", "ana", "bo", expect=None)
    screen, quiet = (
        open_terminal(cleanup, ana, "ana", "y"),
        open_terminal(cleanup, ana, "quiet", "n"),
    )
    others = open_terminal(cleanup, bo, "bo", "y")

    step("a user who is held back is told on her terminal, by mail and by the command")
    hog = subprocess.Popen([*ana, "echo $$ >pid; exec crunch -c 'while :; do :; done'"])
    cleanup.callback(hog.kill)
    # Not sooner: under emulation, logging in takes enough CPU to begin an episode of its own.
    eventually(Path("/home/ana/pid").exists)
    rackbank("mode", "banking", OPERATOR)
    eventually(lambda: "crunch" in screen.read_text())
    eventually(lambda: "crunch" in spooled("mail") and "crunch" in spooled("lines"))
    assert "group mail: -i -- ana@example.org" in spooled("mail")
    assert spooled("how") == "nobody $HOME %h\n"

    step("a restart repeats nothing, and a mailer's failure is an event")
    run("systemctl", "restart", AGENT)
    (SPOOL / "broken").touch()
    assert "crunch" in commands_seen_by(bo)

    step("hidepid withholds another user's commands")
    run("mount", "-o", "remount,hidepid=invisible", "/proc")
    cleanup.callback(run, "mount", "-o", "remount,hidepid=off", "/proc")
    assert commands_seen_by(bo) == {None}
    assert "crunch" in commands_seen_by(ana)

    step("she is told of the end")
    run("kill", Path("/home/ana/pid").read_text().strip())
    eventually(lambda: "no longer" in screen.read_text(), 300)
    eventually(lambda: spooled("lines").count('"user": "ana"') > 1)
    told = [
        each for each in map(json.loads, spooled("lines").splitlines()) if each["user"] == "ana"
    ]
    assert [each["state"] for each in told] == ["began", "ended"]
    assert screen.read_text().count("Message from rackbank") == 2
    assert "class ana" not in quiet.read_text() + others.read_text()
    eventually(lambda: "sendmail exited with status 1" in rackbank("events").stdout)
    assert "notice_failed" in journal(AGENT)
