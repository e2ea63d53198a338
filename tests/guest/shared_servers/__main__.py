"""Two shared servers, whose users are made after the policy. `run` starts this in both guests."""

import os
import socket
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

from tests.guest.cable import connect, serve
from tests.guest.installing import OPERATOR, pack_cluster
from tests.guest.shared_servers.server import ADDRESSES, Server
from tests.guest.system import PERIOD_S, as_json, eventually, rackbank, step

POLICY = """
[classes.bio]
share = 3

[classes.chem]
share = 2

[classes."{group}/{user}"]
match = { groups = ["bio", "chem"] }
node_memory_max = "MEMORY"

[notices]
terminal = true
"""
ANA, BO, CY, DEE, ELI = "ana", "bo", "DOM\\cy", "dee", "eli"
LABS = {ANA: "bio", BO: "bio", CY: "bio", DEE: "chem", ELI: "chem"}
BUSY_PROCESSES = {ANA: (20, 20), BO: (0, 1), CY: (3, 0), DEE: (1, 8), ELI: (2, 2)}
"""On n1 and n2. The labs' shares follow their sizes, so each user is due a fifth."""
TOLERANCE = 0.05
SETTLING_PERIODS, WINDOW_PERIODS = 15, 15


def spin(processes):
    return f'for n in $(seq {processes}); do sh -c "while :; do :; done" & done; wait'


def hold(megabytes):
    """Holds memory until a line is typed."""
    return f'python3 -Sc \'held = b"x" * ({megabytes} << 20); print("holding"); input()\''


def write_policy(memory):
    Path("policy.toml").write_text(POLICY.replace("MEMORY", memory))


def cpus_by_user(servers):
    before = [each.cpu_seconds(LABS) for each in servers]
    time.sleep(WINDOW_PERIODS * PERIOD_S)
    used = Counter()
    for server, (started_at, earlier) in zip(servers, before, strict=True):
        now, seconds = server.cpu_seconds(LABS)
        used.update({user: (seconds[user] - earlier[user]) / (now - started_at) for user in LABS})
    return used


def worst_error(servers):
    used = cpus_by_user(servers)
    of_due = {user: cpus / used.total() * len(used) for user, cpus in used.items()}
    figures = ", ".join(f"{user} {part:.1%}" for user, part in of_due.items())
    print(f"    of their due: {figures}; {used.total():.2f} CPUs in all")
    return max(abs(part - 1) for part in of_due.values())


def check_shares(servers):
    step("five new users log in, while the cluster only observes")
    for uid, (user, lab) in enumerate(LABS.items(), 2000):
        for server in servers:
            server.add_user(user, uid, lab)
    logins = [
        (server, server.log_in(user, f"read line; {spin(processes)}"))
        for user, counts in BUSY_PROCESSES.items()
        for server, processes in zip(servers, counts, strict=True)
        if processes
    ]
    step("they start work")  # Not sooner, since emulated logins are slow enough on an idle CPU.
    for server, login in logins:
        server.type_line(login)
    assert worst_error(servers) > 0.3

    step("mode banking")
    rackbank("mode", "banking", OPERATOR)
    time.sleep(SETTLING_PERIODS * PERIOD_S)
    assert worst_error(servers) < TOLERANCE
    users = {each["name"]: each for each in as_json("top", "--by=user")["users"]}
    assert users[CY]["class"] == "bio/DOM%5Ccy", users
    assert {(each["command"], each["node"]) for each in users[BO]["commands"][:1]} == {("sh", "n2")}


def check_memory(server):
    def limit_mb(user):
        return int(server.slice_file(user, "memory.max").replace("max", "0")) >> 20

    step("a user passes the limit, and loses only that process")
    holder = server.log_in(DEE, f"{hold(150)}; echo released; read line")
    eventually(lambda: "holding" in server.terminal(holder))
    assert limit_mb(ANA) == 250
    logins = server.open_logins()
    hog = server.log_in(ANA, f"{hold(400)}; echo status $?; read line")
    eventually(lambda: "status 137" in server.terminal(hog))
    eventually(lambda: "memory" in server.terminal(hog))
    print("   ", server.terminal(hog).replace("\n", "\n    "))
    kills = {user: server.slice_file(user, "memory.events") or "oom_kill 0\n" for user in LABS}
    assert [user for user, events in kills.items() if "oom_kill 0\n" not in events] == [ANA], kills
    assert "oom_kill 1\n" in kills[ANA], kills

    step("a limit below what a user holds kills nothing, and tightens as that falls")
    write_policy("100M")
    rackbank("policy", "apply", "policy.toml", OPERATOR)
    eventually(lambda: limit_mb(ANA) == 100)
    time.sleep(5 * PERIOD_S)
    assert limit_mb(DEE) > 150
    assert "released" not in server.terminal(holder)
    server.type_line(holder)
    eventually(lambda: limit_mb(DEE) == 100)
    assert "oom_kill 0\n" in server.slice_file(DEE, "memory.events")
    assert server.open_logins() == logins | {hog}


def check(servers):
    write_policy("250M")
    rackbank("init", OPERATOR, "--policy=policy.toml", "--seed=n1", f"--period={PERIOD_S}")
    for server in servers:
        server.install(pack_cluster())
    eventually(lambda: "2 of 2 members alive" in rackbank("status", expect=None).stdout)
    check_shares(servers)
    check_memory(servers[1])

    step("uninstall")
    for server in servers:
        logins = server.open_logins()
        server.uninstall()
        assert server.open_logins() == logins
    assert worst_error(servers) > 0.3


def main():
    if not Path("/share/start").exists():
        sys.exit("this changes the whole system; start it with tests/guest/shared_servers/run")
    os.chdir(tempfile.mkdtemp())
    if socket.gethostname() == "n2":
        serve(Server())
    servers = [Server(), connect(ADDRESSES["n2"])]
    try:
        check(servers)
    except Exception:
        sys.exit("\n".join([traceback.format_exc(), *(each.agent_log() for each in servers)]))
    print("ok")


main()
