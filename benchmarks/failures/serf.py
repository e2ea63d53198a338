"""How soon a kill -9 shows in the list of members: rackbank and Serf by turns, five agents each.

Both run with their defaults, in a network namespace that has only a loopback interface.
"""

import contextlib
import json
import random
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable

from benchmarks.failures.figures import spread
from rackbank.agents.cluster_folder import EXAMPLE_POLICY
from rackbank.agents.dev.loads import scratch_cluster
from rackbank.agents.dev.plan import make_plan
from rackbank.clients import Cluster

AGENTS = 5


def compare(trials: int) -> None:
    if not shutil.which("serf"):
        sys.exit("this needs serf, which Debian packages")
    inside = 'ip link set lo up && exec "$@"'
    command = [sys.executable, "-m", __name__, str(max(3, trials // 5))]
    subprocess.run(["unshare", "--net", "sh", "-c", inside, "-", *command], check=True)


class Serf:
    """A cluster of Serf agents, to compare with."""

    def __init__(self, cleanup: contextlib.ExitStack) -> None:
        self.agents: dict[int, subprocess.Popen[bytes]] = {}
        cleanup.callback(lambda: [agent.kill() for agent in self.agents.values()])
        for number in range(1, AGENTS + 1):
            self.start(number)

    def start(self, number: int) -> None:
        flags = [f"-node=n{number}", f"-bind=127.0.0.{number}", f"-rpc-addr=127.0.0.{number}:7373"]
        flags += ["-retry-join=127.0.0.1", "-retry-interval=1s"] * (number > 1)
        self.agents[number] = subprocess.Popen(["serf", "agent", *flags], stdout=subprocess.DEVNULL)

    def states(self) -> dict[str, str]:
        command = ["serf", "members", "-format=json", "-rpc-addr=127.0.0.1:7373"]
        done = subprocess.run(command, capture_output=True, check=False)
        members = [] if done.returncode else json.loads(done.stdout)["members"]
        return {member["name"]: member["status"] for member in members}


def seconds_until(condition: Callable[[], bool]) -> float:
    began = time.monotonic()
    while not condition():
        assert time.monotonic() - began < 60, "it never came true"
        time.sleep(0.03)
    return time.monotonic() - began


def main(trials: int) -> None:
    taken: dict[str, list[float]] = {"Serf": [], "rackbank, a node": [], "rackbank, the root": []}
    plan = make_plan(1, AGENTS, None, signals=False, pressure=True)
    with contextlib.ExitStack() as cleanup, scratch_cluster(plan, EXAMPLE_POLICY) as (dev, _):
        serf, cluster = Serf(cleanup), Cluster(dev.folder)

        def states() -> dict[str, str]:
            return {member["name"]: member["state"] for member in cluster.status()["members"]}

        def await_calm() -> None:
            seconds_until(lambda: [*serf.states().values(), *states().values()] == ["alive"] * 10)
            time.sleep(2 + random.random())

        for _ in range(trials):
            await_calm()
            serf.agents[number := random.randint(2, AGENTS)].kill()
            taken["Serf"].append(seconds_until(lambda n=number: serf.states()[f"n{n}"] == "failed"))
            serf.agents[number].wait()
            serf.start(number)
            for label in list(taken)[1:]:
                await_calm()
                root = cluster.status()["managers"][0]["member"]
                name = root if "root" in label else random.choice([*states().keys() - {root}])
                dev.signal([name], signal.SIGKILL)
                taken[label].append(seconds_until(lambda n=name: states().get(n) == "dead"))
                dev.start(name)
    for label, seconds in taken.items():
        print(f"{label}: {spread(seconds, 's')}, best {min(seconds):.2f}, of {len(seconds)}")


if __name__ == "__main__":
    main(int(sys.argv[1]))
